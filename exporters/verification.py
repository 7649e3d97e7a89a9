"""The checks that a file must pass before it is written to its output path."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.activation_observer import run_fake_quantized
from onnxpress.compressor.graph.equivalence import TorchFunction
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.validation import CheckFailed

FLOAT32_TOLERANCE = 2e-3  # Relative. It covers the different summation orders of onnxruntime and PyTorch.
_FLOAT16_TOLERANCE = 0.02  # The relative error of float outputs.
_FLOAT16_MISMATCH_TOLERANCE = 0.1  # The fraction of integer outputs that may change.
_MIN_MASK_MAGNITUDE = 1e8  # No real activation is this large: such a value stands for infinity in a mask.
_MISMATCH_TOLERANCE = 0.01  # Integer outputs flip where float scores nearly tie.


def check_format(path: Path, source: Path | None = None) -> None:
    """Run the full ONNX checker, unless the `source` file fails it too, as many that onnxruntime runs do."""
    if (error := _find_format_error(path)) and not (source and _find_format_error(source)):
        raise CheckFailed(f"the file fails the ONNX check: {error}") from error


def _find_format_error(path: Path) -> Exception | None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return error
    return None


def check_portable(path: Path) -> None:
    if domains := [opset.domain for opset in onnx.load(path, load_external_data=False).opset_import if opset.domain]:
        raise CheckFailed(f"the model needs operators from {', '.join(domains)}, so its file cannot be portable")


def check_folded(path: Path, reference: Path) -> None:
    """Check that onnxruntime folds every decoder. Constant nodes that `reference` also has are the model's own."""
    unfolded_count = load_optimized_graph(path).unfolded_node_count
    if unfolded_count and unfolded_count > load_optimized_graph(reference).unfolded_node_count:
        raise CheckFailed(f"onnxruntime leaves {unfolded_count} decoder nodes unfolded; try --activations float")


def simulate_int8(graph: ModelGraph, tensors: CompressedWeights, plan: Int8Plan) -> TorchFunction:
    """Run `graph` as int8 kernels do: with uint8 activations, and biases rounded to their accumulator's unit."""
    biases = {}
    for layer in find_layers(graph)[0]:
        if layer.name in plan.layers and layer.bias and (scales := tensors[layer.name].scales):
            unit = plan.activation_params[layer.input_node].scale * scales.decode()
            biases[layer.bias] = (graph.tensors[layer.bias] / unit).round() * unit
    return partial(run_fake_quantized, graph.with_tensors(biases), plan.activation_params)


def simulate_float16(graph: ModelGraph) -> TorchFunction:
    """Run `graph` with every value rounded to float16, as on a GPU. The CPU provider would compute in float32."""

    def round_to_float16(node: fx.Node, values: Values) -> None:
        if node in graph.shapes:
            value = values[node]
            masked = value.isfinite() & (
                value.abs() > _MIN_MASK_MAGNITUDE
            )  # The file holds float16's largest for these.
            values[node] = value.where(~masked, value.sign() * torch.finfo(torch.float16).max).half().float()

    rounded_tensors = {name: t.half().float() for name, t in graph.tensors.items() if _is_matrix(t)}
    return partial(graph.with_tensors(rounded_tensors), hook=round_to_float16)


def check_float16(graph: ModelGraph, inputs: Sequence[np.ndarray]) -> None:
    """Check that float16 neither overflows nor changes the outputs beyond the tolerance."""
    batch_size = graph.limit_batch_size(len(inputs[0]))
    batch = [x.take(range(batch_size), 0, mode="wrap") for x in inputs]
    for name, actual, reference in zip(
        graph.output_names, _run_in_torch(simulate_float16(graph), batch), _run_in_torch(graph, batch), strict=True
    ):
        if not (error := compute_relative_error(actual, reference)) <= (
            _FLOAT16_TOLERANCE if reference.dtype.kind == "f" else _FLOAT16_MISMATCH_TOLERANCE
        ):
            problem = f"changes by {error:.0%}" if np.isfinite(error) else "overflows"
            raise CheckFailed(f"in float16, the model's {name} {problem}; use --target portable --activations float")


def _is_matrix(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == torch.float32 and tensor.ndim > 1 and not _is_mask(tensor)


def _is_mask(tensor: Tensor) -> bool:
    return bool((tensor.abs() > _MIN_MASK_MAGNITUDE).any())


def check_outputs(
    session: Session,
    batches: Sequence[Sequence[np.ndarray]],
    model: TorchFunction,
    simulation: TorchFunction | None = None,
    mask_index: int | None = None,
    data_sized_outputs: Collection[str] = (),
) -> None:
    """Check that the file matches `model` in PyTorch on each of `batches`.

    Args:
        simulation: `model` with the file's reduced-precision activations. The tolerance grows with its error.
        mask_index: The input that is an attention mask. Outputs at masked positions are arbitrary, and not compared.
        data_sized_outputs: Those whose sizes depend on values, which a `simulation` cannot match exactly.
    """
    runners: list[Callable] = [
        session,
        *(partial(_run_in_torch, function) for function in (model, simulation) if function),
    ]
    runs = [[_zero_masked(run(batch), batch, mask_index) for batch in batches] for run in runners]
    for index, spec in enumerate(session.outputs):
        if simulation and spec.name in data_sized_outputs:
            continue
        actual, expected, simulated = ([outputs[index] for outputs in run] for run in (runs[0], runs[1], runs[-1]))
        shapes = [f"on input of shape {batch[0].shape}" for batch in batches]
        for shape, y, reference in zip(shapes, actual, expected, strict=True):
            if y.shape != reference.shape:
                raise CheckFailed(f"{shape}, {spec.name} is {y.shape} in onnxruntime and {reference.shape} in PyTorch")
        all_actual, all_expected, all_simulated = map(_concatenate_flat, (actual, expected, simulated))
        if np.isnan(all_expected).any():
            raise ValueError(f"the model gives NaN in {spec.name}")
        is_float = all_expected.dtype.kind == "f"
        if simulation and not is_float:
            continue  # Too few values to distinguish ties from faults; the accuracy metrics cover them.
        if simulation or not is_float:  # Rounding is noise, which only all the batches together estimate.
            noise = compute_relative_error(all_simulated, all_expected)
            tolerance = FLOAT32_TOLERANCE + 4 * noise if is_float else _MISMATCH_TOLERANCE
            errors = {"on the sample inputs": compute_relative_error(all_actual, all_expected)}
        else:
            tolerance, scale = FLOAT32_TOLERANCE, _compute_rms(all_expected)
            errors = dict(
                zip(
                    shapes,
                    map(partial(compute_relative_error, min_rms=scale), actual, expected, strict=True),
                    strict=True,
                )
            )
        for inputs, error in errors.items():
            if not error <= tolerance:
                raise CheckFailed(f"{inputs}, {spec.name} differs by {error:.2%} between onnxruntime and PyTorch")


def _zero_masked(outputs: list[np.ndarray], inputs: Sequence[np.ndarray], mask_index: int | None) -> list[np.ndarray]:
    if mask_index is None:
        return outputs
    mask = inputs[mask_index] != 0
    return [np.where(mask.T, y.T, 0).T if y.ndim > 2 and y.shape[:2] == mask.shape else y for y in outputs]


def _concatenate_flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _compute_rms(values: np.ndarray) -> float:
    """Of the finite values."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))


def _run_in_torch(model: TorchFunction, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    with torch.no_grad():
        return [output.cpu().numpy() for output in model(*map(torch.tensor, inputs))]


def compute_relative_error(actual: np.ndarray, reference: np.ndarray, min_rms: float = 0.0) -> float:
    """The RMS error over the reference's RMS; for integer outputs, the fraction of values that differ."""
    differs = actual != reference
    if reference.dtype.kind != "f" or not differs.any():
        return float(differs.sum()) / max(differs.size, 1)
    size = max(_compute_rms(reference), min_rms) * math.sqrt(reference.size)
    return float(np.linalg.norm(actual[differs].astype(np.float64) - reference[differs]) / max(size, 1e-6))
