"""ONNX operators, from opset 18, as differentiable torch functions of their inputs and attributes.

The table holds those that gradients commonly pass through, and the cheap ones that compute shapes. A function may fail
or be wrong for unusual attributes: each node is compared with onnxruntime, which runs it if they differ.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional


def compute_pads(sizes: Sequence[int], kernel: Sequence[int], attributes: Mapping[str, Any]) -> list[int]:
    """The begin pads and then the end pads of a convolution or pool."""
    if not (auto_pad := attributes.get("auto_pad", "")).startswith("SAME"):
        return list(attributes.get("pads", [0] * 2 * len(kernel)))
    strides, dilations = (attributes.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    totals = [
        max((-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    begins = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
    return begins + [total - begin for total, begin in zip(totals, begins, strict=True)]


def pad_spatially(x: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any], value: float = 0.0) -> Tensor:
    return functional.pad(x, _to_torch_pads(compute_pads(x.shape[2:], kernel, attributes)), value=value)


def _to_torch_pads(pads: Sequence[int]) -> list[int]:
    return [pad for pair in zip(pads[len(pads) // 2 - 1 :: -1], pads[::-1], strict=False) for pad in pair]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    options = attributes.get("strides", 1), 0, attributes.get("dilations", 1), attributes.get("group", 1)
    return getattr(torch, f"conv{x.ndim - 2}d")(pad_spatially(x, weight.shape[2:], attributes), weight, bias, *options)


def _pool_max(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **attributes: Any) -> Tensor:
    options = attributes.get("strides", 1), 0, attributes.get("dilations", 1), bool(ceil_mode)
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(pad_spatially(x, kernel_shape, attributes, -math.inf), kernel_shape, *options)


def _pool_mean(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **attributes: Any) -> Tensor:
    def pool(values: Tensor) -> Tensor:
        padded, function = (
            pad_spatially(values, kernel_shape, attributes),
            getattr(functional, f"avg_pool{x.ndim - 2}d"),
        )
        return function(padded, kernel_shape, attributes.get("strides", 1), 0, bool(ceil_mode))

    return pool(x) if attributes.get("count_include_pad") else pool(x) / pool(torch.ones_like(x[:1, :1]))


def _multiply_general(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    y = (
        attributes.get("alpha", 1.0)
        * (a.T if attributes.get("transA") else a)
        @ (b.T if attributes.get("transB") else b)
    )
    return y if c is None else y + attributes.get("beta", 1.0) * c


def _pad(x: Tensor, pads: Tensor, value: Tensor | None = None, mode: str = "constant") -> Tensor:
    amounts = _to_torch_pads(pads.tolist())
    if mode == "constant":
        return functional.pad(x, amounts, value=0 if value is None else value.item())
    return functional.pad(
        x, amounts[: 2 * max(x.ndim - 2, 1)], {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    )


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = (index if axes is None else int(axes[index])) % x.ndim
        kept = range(x.shape[axis])[start : end : 1 if steps is None else int(steps[index])]
        is_forward = kept.step > 0 and len(kept)
        x = x[(slice(None),) * axis + (slice(kept.start, kept.stop, kept.step) if is_forward else list(kept),)]
    return x


def _split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, num_outputs: int = 0) -> tuple[Tensor, ...]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return functools.reduce(torch.unsqueeze, sorted((axes.flatten() % (x.ndim + axes.numel())).tolist()), x)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())])


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Tensor | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if axes is None or not axes.numel():
        return x if noop_with_empty_axes else function(x, dim=list(range(x.ndim)), keepdim=bool(keepdims))
    return function(x, dim=axes.tolist(), keepdim=bool(keepdims))


def _resize(
    x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None, **attributes: Any
) -> Tensor:
    size = (torch.tensor(x.shape) * cast(Tensor, scales).cpu()).long() if sizes is None else sizes
    transformation = attributes.get("coordinate_transformation_mode", "half_pixel")
    if (mode := attributes.get("mode", "nearest")) == "nearest":
        mode = "nearest" if transformation == "asymmetric" else "nearest-exact"
        return functional.interpolate(x, size[2:].tolist(), mode=mode)
    mode = ("", "bi", "tri")[x.ndim - 3] + mode
    return functional.interpolate(x, size[2:].tolist(), mode=mode, align_corners=transformation == "align_corners")


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    return x.to(torch.from_numpy(np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(to))).dtype)


def _normalize_layer(x: Tensor, scale: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[attributes.get("axis", -1) :], scale, bias, attributes.get("epsilon", 1e-5))


def _normalize_batch(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attributes: Any
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=attributes.get("epsilon", 1e-5))


def _run_recurrence(
    gate_order: Sequence[int],
    x: Tensor,
    input_weights: Tensor,
    state_weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    *initial_states: Tensor | None,
    hidden_size: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """An LSTM or a GRU. `gate_order` lists ONNX's gates in torch's order."""
    if lengths is not None:
        raise NotImplementedError("sequence lengths")
    is_lstm, direction_count = len(gate_order) == 4, len(input_weights)
    biases = x.new_zeros(direction_count, 2 * input_weights.shape[1]) if biases is None else biases
    parameters = [
        part.unflatten(0, (len(gate_order), -1))[gate_order].flatten(0, 1)
        for weights in zip(input_weights, state_weights, *biases.chunk(2, 1), strict=True)
        for part in weights
    ]
    zeros = x.new_zeros(direction_count, x.shape[1], hidden_size)
    hidden, cell = (zeros if state is None else state for state in (*initial_states, None, None)[:2])
    options = parameters, True, 1, 0.0, False, direction_count == 2, False
    y, *states = torch.lstm(x, (hidden, cell), *options) if is_lstm else torch.gru(x, hidden, *options)
    return y.unflatten(2, (direction_count, -1)).transpose(1, 2), *states


_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh Add Sub Mul Where"
_REDUCTIONS = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "L2": torch.linalg.vector_norm,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in [*_SAME_NAME.split(), "MatMul", "IsNaN", "Less", "Greater"]},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Not")},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "AveragePool": _pool_mean,
    "BatchNormalization": _normalize_batch,
    "Cast": _cast,
    "CastLike": lambda x, other: x.to(other.dtype),
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _convolve,
    "CumSum": lambda x, axis, exclusive=0, reverse=0: x.cumsum(int(axis), dtype=x.dtype),
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices.long(),)],
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": lambda x, indices, batch_dims=0: x[indices.unbind(-1)],
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _multiply_general,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "GRU": partial(_run_recurrence, [1, 0, 2]),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.group_norm(
        x, len(scale), scale, bias, epsilon
    ),
    "LayerNormalization": _normalize_layer,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LSTM": partial(_run_recurrence, [0, 2, 3, 1]),
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _pool_max,
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Pad": _pad,
    "Pow": lambda x, exponent: x.pow(exponent.item() if not exponent.ndim else exponent).to(x.dtype),
    "PRelu": lambda x, slope: x.where(x > 0, x * slope),
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": lambda x, indices, updates, reduction="none": x.index_put(indices.unbind(-1), updates),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Sum": lambda *parts: functools.reduce(torch.add, parts),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
