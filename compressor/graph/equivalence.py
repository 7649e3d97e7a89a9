"""Compares the outputs of two PyTorch functions, and detects a model that is no pure function of its inputs."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.runtime.messages import format_names
from onnxpress.runtime.validation import CheckFailed

TorchFunction = Callable[..., Sequence[Tensor]]
_REPEAT_TOLERANCE = 1e-5  # Relative. Threads may sum in another order.


def try_call(function: TorchFunction, inputs: Inputs) -> Sequence[Tensor] | None:
    """The outputs, or None if `function` rejects `inputs`."""
    with contextlib.suppress(Exception), torch.no_grad():  # A model's own code can raise anything.
        return function(*(x.clone() for x in inputs))
    return None


def runs_without_nan(function: TorchFunction, inputs: Inputs) -> bool:
    outputs = try_call(function, inputs)
    return outputs is not None and not any(y.isnan().any() for y in outputs)


def are_outputs_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether the shapes are equal, and each relative L2 error is within `tolerance`. Non-finite values count as 0."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return False
    pairs = ([y.double().nan_to_num(0.0, 0.0, 0.0) for y in pair] for pair in zip(actual, expected, strict=True))
    return all((output - reference).norm() <= tolerance * reference.norm() + 1e-7 for output, reference in pairs)


@torch.no_grad()
def check_stateless(model: nn.Module, inputs: Inputs, random_operators: Sequence[str]) -> None:
    """Check that `model` gives the same outputs on `inputs` whatever ran before. A file has no state and no seed."""

    def call_twice(*inputs: Tensor) -> list[Tensor]:
        model(*(x.clone() for x in inputs))
        return [y.clone() for y in model(*(x.clone() for x in inputs))]

    expected = call_twice(*inputs)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try_call(model, tuple(x / 2 if x.is_floating_point() else x.flip(-1) for x in inputs))
    changed = [name.removeprefix("model.") for name, x in model.named_buffers() if not x.equal(buffers.get(name, x))]
    if are_outputs_close(model(*(x.clone() for x in inputs)), expected, _REPEAT_TOLERANCE):
        return
    if random_operators:
        cause = f"it calls the random operator {format_names(random_operators)}; pass the noise in as an input"
    else:
        state = f"the buffer {format_names(changed)}" if changed else "an attribute or a random generator"
        cause = f"forward updates {state}; pass that state in as an input, and return the new one"
    raise CheckFailed(f"the model's outputs differ between two calls on one input, because {cause}")
