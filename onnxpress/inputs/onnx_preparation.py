"""Prepares an existing `.onnx` file for compression. onnxruntime, on that file, stands for the model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from onnxpress.compressor.data.input_options import InputOptions, OutputKindOption
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.graph.equivalence import try_call
from onnxpress.compressor.graph.flat_model import CallOptions, FlatModel
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, get_axis_sizes, resize_inputs
from onnxpress.compressor.models.binding import BoundModel
from onnxpress.compressor.models.input_formats import INSPECTED_SAMPLE_COUNT, run_on_spread_samples
from onnxpress.compressor.models.loading import LoadedModel
from onnxpress.compressor.models.output_description import describe_outputs
from onnxpress.compressor.models.preparation import DEFAULT_SCALING_NOTE, PreparedModel
from onnxpress.exporters.frontends.onnx_model.conversion import convert_graph, find_weight_names
from onnxpress.exporters.frontends.onnx_model.fixed_noise import with_fixed_noise
from onnxpress.exporters.frontends.onnx_model.interpreter import to_numpy
from onnxpress.exporters.frontends.onnx_model.loading import OnnxSource, load_source
from onnxpress.inputs.session_data import bind_data, run_call
from onnxpress.runtime.data.calls import convert_to_calls, has_independent_rows
from onnxpress.runtime.data.dataset import Batch, Dataset, make_array_dataset
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.metrics.kind_inference import recognize_conventional_kind
from onnxpress.runtime.random_inputs import make_inputs_of_shapes, resolve_input_shapes
from onnxpress.runtime.tensor_spec import BATCH, AxisKind, TensorSpec, find_batch_axes

_TRIAL_LENGTHS = (None, *range(32, 641, 32), 16000)  # For the dynamic axes, if there is no data.
_RANDOM_SAMPLE_COUNT = 16
_SHAPE_TRIAL_COUNT = 6  # The samples that show whether an output's size depends on their values.


class _SessionModule(nn.Module):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        outputs = self._session(list(map(to_numpy, inputs)))
        return {spec.name: torch.tensor(y) for spec, y in zip(self._session.outputs, outputs, strict=True)}


@dataclass(frozen=True, kw_only=True)
class PreparedFile(PreparedModel):
    """Its `graph` is converted from `source`, not traced."""

    source: OnnxSource

    fuses_attention: bool

    @cached_property
    def graph(self) -> ModelGraph:
        inputs, is_per_call = self.example_inputs, self.dataset.is_per_call
        fx_graph, tensors = convert_graph(self.source.model, inputs, is_per_call, self.fuses_attention)
        return ModelGraph(
            fx_graph,
            tensors,
            inputs,
            self.model.input_names,
            tuple(value.name for value in self.source.model.graph.output),
            self.dynamic_axes,
            ("the file's random operators gave fixed noise while it was measured",) * self.source.is_random,
            output_axes=self._classify_output_axes(),
            parameter_names=find_weight_names(fx_graph, tensors, self.has_data),
            is_per_call=is_per_call,
        )

    def _classify_output_axes(self) -> tuple[tuple[AxisKind, ...], ...]:
        """By trial, since a file's declared sizes are often missing or wrong."""
        example, batch_size = self.example_inputs, len(self.example_inputs[0])
        outputs = self.model(*example)
        kinds: list[list[AxisKind]] = [["static"] * y.ndim for y in outputs]

        def mark_changes(kind: AxisKind, before: Sequence[Tensor] | None, inputs: Inputs) -> None:
            for axes, y, z in zip(kinds, before or (), try_call(self.model, inputs) or (), strict=False):
                axes[:] = [kind if m != n else old for old, m, n in zip(axes, y.shape, z.shape, strict=False)]

        for name, size in sorted(get_axis_sizes(example, self.dynamic_axes).items(), key=lambda x: x[0] == BATCH):
            mark_changes(
                "batch" if name == BATCH else "dynamic",
                outputs,
                resize_inputs(example, self.dynamic_axes, {name: 2 * size}),
            )
        trials = []  # Pairs of inputs with equal shapes.
        for index in range(min(_SHAPE_TRIAL_COUNT, self.dataset.sample_count)):
            inputs = tuple(map(torch.tensor, self.dataset.read(np.full(batch_size, index)).inputs))
            other = self.dataset.read(np.array([self.dataset.sample_count - 1 - index])).inputs[0]
            trials.append((inputs, (torch.tensor(np.resize(other, inputs[0].shape)), *inputs[1:])))
            mark_changes("dynamic", outputs, inputs)
        for inputs, others in trials:
            mark_changes("data", try_call(self.model, inputs), others)
        return tuple(map(tuple, kinds))


def is_onnx_file(model: object) -> bool:
    return isinstance(model, str | Path) and Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def prepare_file(
    path: Path,
    data: DataSource | None,
    options: InputOptions,
    outputs: Sequence[str],
    output_kind: OutputKindOption | None,
    fuses_attention: bool,
    directory: Path,
) -> PreparedFile:
    """`directory` is for temporary files."""
    session = Session(path, spin="never")  # It also rejects external data outside the file's directory.
    source = load_source(path, outputs)
    if source.is_random or outputs:
        session = Session(with_fixed_noise(source.serialized).write_temporary(directory / "source.onnx"), spin="never")
    if other := next((x for x in [*session.inputs, *session.outputs] if x.dtype not in np.sctypeDict), None):
        raise ValueError(f"{path} has {other}, but every input and output must be a tensor of numbers")
    if not session.inputs:
        raise ValueError(f"{path} has no input")
    metadata = Metadata.from_properties(session.metadata)
    if data is None:
        dataset = _make_runnable_dataset(session, options)
    else:
        dataset, metadata = bind_data(session, session.inputs, data, options, metadata)
    batch_size = session.fixed_batch_size or 2
    if not (
        dataset.is_per_call
        or session.fixed_batch_size
        or has_independent_rows(convert_to_calls(dataset), partial(run_call, session))
    ):
        dataset = convert_to_calls(dataset)
    elif dataset.shapes and batch_size > 2:
        raise ValueError(f"{path} takes batches of {batch_size}, so the data's samples must have one shape")
    batch_size = 1 if dataset.is_per_call else batch_size

    loaded = LoadedModel(_SessionModule(session), classes=metadata.classes)
    model = FlatModel(loaded.module, [None] * len(session.inputs), options=CallOptions(is_per_call=dataset.is_per_call))
    model.input_names = tuple(spec.name for spec in session.inputs)
    example = tuple(torch.tensor(x)[torch.arange(batch_size) % len(x)] for x in dataset.read_typical_batch().inputs)
    specs = _name_axes(session.inputs, dataset, example)
    sample_outputs, labels = run_on_spread_samples(model, dataset, batch_size, INSPECTED_SAMPLE_COUNT)
    bound = BoundModel(model, dataset, specs, metadata.preprocessing, example, sample_outputs, labels)
    loaded = replace(loaded, output_kind=recognize_conventional_kind(sample_outputs))
    description = describe_outputs(loaded, bound, output_kind, options.read_class_names(), is_labelled=False)
    notes = [*dataset.notes, *(description.notes if data is not None else ())]
    if metadata.preprocessing and not (metadata.version or options.mean or options.std):
        notes.append(DEFAULT_SCALING_NOTE)
    return PreparedFile(
        model=model,
        keyword_names=model.input_names,
        specs=specs,
        example_inputs=example,
        dataset=description.dataset,
        has_data=data is not None,
        preprocessing=metadata.preprocessing,
        classes=description.classes,
        inferred_kinds=description.kinds | ({} if output_kind else dict(metadata.outputs)),
        notes=tuple(notes),
        tokenizer=metadata.tokenizer,
        processor=metadata.processor,
        source=source,
        fuses_attention=fuses_attention,
    )


def _name_axes(specs: Sequence[TensorSpec], dataset: Dataset, example: Inputs) -> list[TensorSpec]:
    """The specs of the dataset's inputs. A declared name is shared only between axes that do have equal sizes."""
    offset, named = int(dataset.is_per_call), []
    sizes_by_name: dict[str, bytes] = {}
    for index, (spec, x, batch_axis) in enumerate(zip(specs, example, find_batch_axes(specs), strict=True)):
        names = {}
        for axis in (axis + offset for axis, size in enumerate(spec.shape) if size is None):
            sizes = np.array(dataset.shapes[index][:, axis - 1] if dataset.shapes and axis else x.shape[axis]).tobytes()
            name = BATCH if not axis or axis - offset == batch_axis else spec.axis_names.get(axis - offset, "")
            names[axis] = (
                name if name and sizes_by_name.setdefault(name, sizes) == sizes else f"{spec.name}_{axis - offset}"
            )
        shape = tuple(None if axis in names else size for axis, size in enumerate(x.shape))
        named.append(TensorSpec(spec.name, spec.dtype, shape, names))
    return named


def _make_runnable_dataset(session: Session, options: InputOptions) -> Dataset:
    """Calls with random inputs, or else with ones, at the first size that the file accepts."""
    shapes = dict(zip((spec.name for spec in session.inputs), options.get_shapes(), strict=False))
    is_dynamic = any(None in spec.shape for spec in session.inputs)
    failures = []
    for length, is_random in itertools.product(_TRIAL_LENGTHS if is_dynamic else [None], (True, False)):
        try:
            resolved = resolve_input_shapes(session, None, length, shapes)
            calls = [make_inputs_of_shapes(session, resolved, seed) for seed in range(_RANDOM_SAMPLE_COUNT)]
            calls = calls if is_random else [list(map(np.ones_like, inputs)) for inputs in calls]
            if not any(np.isnan(y).any() for inputs in calls for y in session(inputs)):
                arrays = Batch(tuple(map(np.stack, zip(*calls, strict=True))))
                return replace(make_array_dataset(tuple(resolved), arrays), is_per_call=True)
        except ValueError as error:
            failures.append(summarize_error(error))
    cause = failures[0] if failures else "it gives NaN"
    raise ValueError(f"the model runs on no generated input ({cause}); give --data or --input-shape")
