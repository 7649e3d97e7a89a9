"""Highway layers (Srivastava, Greff and Schmidhuber, 2015): ``y = H(x) * T(x) + x * C(x)``."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

Resize = Literal["plain", "pad", "subsample"]
Activation = Callable[[Tensor], Tensor]
# The crossover between the two gating formulas, measured by `benchmarks/highway_forms.py`.
_WIDE_WEIGHT_COUNT = 100_000
_RESIZE_CHOICES = (
    "resize='plain' (a plain layer first), resize='pad' (zeros, to widen) or resize='subsample' (to narrow)"
)


class _HighwayBase(nn.Module):
    """The base of the dense and convolutional highway layers.

    The gate bias is a constant added to the learned bias, so no initializer can overwrite it, and weight decay pulls
    the gate toward it instead of toward zero.
    """

    axis: int
    size_argument: str

    def __init__(
        self,
        layer: Callable[..., nn.Module],
        sizes: tuple[int, int],
        gate_bias: float,
        activation: Activation,
        learn_carry: bool,
        resize: Resize | None,
        plain_layer: Callable[..., nn.Module],
    ) -> None:
        super().__init__()
        self.inputs, self.width = sizes
        allowed = {None: self.inputs == self.width, "plain": True}
        allowed |= {"pad": self.inputs <= self.width, "subsample": self.inputs >= self.width}
        if min(sizes) < 1 or not allowed.get(resize):
            raise ValueError(
                f"resize={resize!r} cannot take a width of {self.inputs} to {self.width}; use {_RESIZE_CHOICES}"
            )
        self.gate_bias = float(gate_bias)
        self.activation = activation
        self.plain = plain_layer(*sizes) if resize == "plain" else None
        self.plain_activation = copy.deepcopy(activation) if self.plain else None
        sizes = (self.width, self.width) if self.plain else sizes
        self.transform, self.gate = layer(*sizes), layer(*sizes)
        self.carry = layer(*sizes) if learn_carry else None
        self._is_narrow = self.transform.get_parameter("weight").numel() < _WIDE_WEIGHT_COUNT

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[self.axis] != self.inputs:
            raise ValueError(
                f"this highway layer takes a width of {self.inputs} and got {x.shape[self.axis]}; "
                f"give it {self.size_argument}={x.shape[self.axis]} and {_RESIZE_CHOICES}"
            )
        if self.plain and self.plain_activation:
            x = self.plain_activation(self.plain(x))
        h = self.activation(self.transform(x))
        t = torch.sigmoid(self.gate(x) + self.gate_bias)
        carried = self._resize_carry(x)
        if self.carry:
            return h * t + carried * torch.sigmoid(self.carry(x) - self.gate_bias)
        return carried + t * (h - carried) if self._is_narrow else h * t + carried * (1 - t)

    def extra_repr(self) -> str:
        return f"gate_bias={self.gate_bias}"

    def _resize_carry(self, x: Tensor) -> Tensor:
        input_width = x.shape[self.axis]
        if input_width < self.width:
            return nn.functional.pad(x, (0, 0) * (-self.axis - 1) + (0, self.width - input_width))
        if input_width > self.width:
            return x.index_select(self.axis, torch.arange(self.width, device=x.device) * input_width // self.width)
        return x


class Highway(_HighwayBase):
    """A dense highway layer, on the last axis.

    Args:
        gate_bias: Negative, so that the layer starts by carrying its input. Deeper networks need lower values.
        activation: H's nonlinearity, as a function or a module.
        learn_carry: Learn the carry gate C separately, instead of ``1 - T``.
        in_width, resize: For an input of another width. `plain` puts a plain layer first. `pad` and `subsample`
            let H and T change the width, and carry the input with zeros added, or at evenly spaced indices.
    """

    axis, size_argument = -1, "in_width"

    def __init__(
        self,
        width: int,
        gate_bias: float = -2.0,
        *,
        activation: Activation = torch.relu,
        learn_carry: bool = False,
        in_width: int | None = None,
        resize: Resize | None = None,
    ) -> None:
        super().__init__(nn.Linear, (in_width or width, width), gate_bias, activation, learn_carry, resize, nn.Linear)


class HighwayConv2d(_HighwayBase):
    """A convolutional highway layer. Padding keeps the image's size; see `Highway` for the other arguments.

    Args:
        stride: Above 1, the carried input is subsampled to match, or the plain layer takes the stride.
    """

    axis, size_argument = -3, "in_channels"

    def __init__(
        self,
        channels: int,
        kernel_size: int = 3,
        gate_bias: float = -2.0,
        *,
        stride: int = 1,
        activation: Activation = torch.relu,
        learn_carry: bool = False,
        in_channels: int | None = None,
        resize: Resize | None = None,
    ) -> None:
        if kernel_size < 1 or not kernel_size % 2:
            raise ValueError(f"kernel_size must be odd, for the carried input to line up; got {kernel_size}")
        strided = partial(nn.Conv2d, kernel_size=kernel_size, stride=stride, padding=kernel_size // 2)
        layer_stride = 1 if resize == "plain" else stride
        sizes = (in_channels or channels, channels)
        super().__init__(
            partial(strided, stride=layer_stride), sizes, gate_bias, activation, learn_carry, resize, strided
        )
        self.stride = layer_stride

    def _resize_carry(self, x: Tensor) -> Tensor:
        return super()._resize_carry(x if self.stride == 1 else x[..., :: self.stride, :: self.stride])
