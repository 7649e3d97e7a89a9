"""Autocast and memory format for training, where the hardware and the model benefit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from onnxpress.compressor.graph.model_graph import Inputs

_MIN_BFLOAT16_MACS = 4e6  # Below this many MACs per layer and batch, converting to bfloat16 costs more than it saves.
_LAYER_FUNCTIONS = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


@dataclass(frozen=True)
class PrecisionPolicy:
    """The precision and memory format of a model in training."""

    device_type: str
    bfloat16: bool
    channels_last: bool

    @classmethod
    def choose(cls, model: nn.Module, run_example: Callable[[], Any], device: str, precision: str) -> PrecisionPolicy:
        """Decide by a fixed rule, from the layers that `run_example` calls on one batch."""
        model.eval()
        with torch.no_grad(), _MacCounter() as counter:
            run_example()
        device_type = torch.device(device).type
        is_large = sum(counter.mac_counts) >= _MIN_BFLOAT16_MACS * max(len(counter.mac_counts), 1)
        bfloat16 = precision == "bfloat16" or (precision == "auto" and is_large and _has_bfloat16(device_type))
        return cls(device_type, bfloat16, counter.has_conv2d)

    def apply_memory_format(self, model: nn.Module) -> None:
        """Convert the model's kernels to channels-last, if chosen. Activations follow their format."""
        for parameter in model.parameters():
            if self.channels_last and parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)

    def call_model(
        self, forward: Callable[..., Any], model: nn.Module, inputs: Inputs, in_float32: bool = False
    ) -> Any:
        """Run `forward` under this policy, and return its output in float32."""
        with _ViewAsReshape() if self.channels_last else contextlib.nullcontext():
            if in_float32 or not self.bfloat16:
                return forward(model, inputs)
            with torch.autocast(self.device_type, torch.bfloat16):
                output = forward(model, inputs)
        return tree_map_only(Tensor, lambda y: y.float() if y.dtype == torch.bfloat16 else y, output)


def _has_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class _MacCounter(TorchFunctionMode):
    """Counts each layer's MACs."""

    def __init__(self) -> None:
        self.mac_counts: list[int] = []
        self.has_conv2d = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").split(".")[0]
        if name in _LAYER_FUNCTIONS and len(args) > 1:
            self.mac_counts.append(result.numel() * args[1][0].numel())
            self.has_conv2d |= name == "conv2d"
        return result


class _ViewAsReshape(TorchFunctionMode):
    """Lets a model's `x.view(len(x), -1)` work on channels-last values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            function = Tensor.reshape
        return function(*args, **kwargs or {})
