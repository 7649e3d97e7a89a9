"""Untrained built-in architectures for `zoo:NAME`, each with its paper's hyperparameters."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from onnxpress.compressor.models import architectures

MAX_DEPTH = 2000  # About twice the deepest network in the highway paper.


@dataclass(frozen=True)
class Architecture:
    """A model factory and its data conventions.

    Attributes:
        preprocessing: The input shape and pixel normalization, as fields of `Preprocessing`.
        training_defaults: The defaults of `train` and `ticket`, by option name.
    """

    build: Callable[[], nn.Module]
    preprocessing: Mapping[str, Any]
    training_defaults: Mapping[str, Any] = field(default_factory=dict)


_MNIST = {"shape": (1, 28, 28)}
_CIFAR = {"shape": (3, 32, 32), "mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.262)}

_ADAM_TICKET = {"optimizer": "adam", "batch_size": 60, "schedule": "constant", "warmup": "0", "weight_decay": 0.0}
_ADAM_TICKET |= {"rewind": "0", "scope": "layer", "output_rate": 0.5}
_SGD_TICKET = {"optimizer": "sgd", "schedule": "step", "weight_decay": 1e-4, "augment": "shift-flip"}
_SGD_TICKET |= {"rewind": "0", "output_rate": 0.0}
_VGG = _SGD_TICKET | {"steps": 112_480, "batch_size": 64, "lr": 0.1, "warmup": "8.89%", "milestones": (0.5, 0.75)}
_RESNET = _SGD_TICKET | {
    "steps": 30_000,
    "batch_size": 128,
    "lr": 0.03,
    "warmup": "66.67%",
    "milestones": (2 / 3, 5 / 6),
}


def _make_conv_entry(depth: int, steps: int, lr: float, conv_rate: float) -> Architecture:
    defaults = _ADAM_TICKET | {"steps": steps, "lr": lr, "conv_rate": conv_rate}
    return Architecture(partial(architectures.build_conv, depth), _CIFAR, defaults)


def _make_highway_cifar_entry(widths: tuple[int, ...], counts: tuple[int, ...]) -> Architecture:
    return Architecture(partial(architectures.build_highway_cifar, widths, counts), _CIFAR, {"augment": "shift-flip"})


ZOO = {
    "digits-cnn": Architecture(architectures.build_digits_cnn, {"shape": (1, 8, 8)}),
    "lenet-300-100": Architecture(
        architectures.build_lenet_300_100, _MNIST, _ADAM_TICKET | {"steps": 50_000, "lr": 1.2e-3}
    ),
    "conv-2": _make_conv_entry(2, 20_000, 2e-4, conv_rate=0.5),
    "conv-4": _make_conv_entry(4, 25_000, 3e-4, conv_rate=0.5),
    "conv-6": _make_conv_entry(6, 30_000, 3e-4, conv_rate=0.75),
    "resnet-20": Architecture(architectures.build_resnet_20, _CIFAR, _RESNET),
    "vgg-16": Architecture(partial(architectures.build_vgg, (2, 2, 3, 3, 3)), _CIFAR, _VGG),
    "vgg-19": Architecture(partial(architectures.build_vgg, (2, 2, 4, 4, 4)), _CIFAR, _VGG),
    "highway-conv-16": Architecture(partial(architectures.build_highway_conv, 16), _MNIST, {"augment": "shift"}),
    "highway-conv-32": Architecture(partial(architectures.build_highway_conv, 32), _MNIST, {"augment": "shift"}),
    "highway-cifar-11": _make_highway_cifar_entry((16, 24, 96), (3, 2, 1)),
    "highway-cifar-19": _make_highway_cifar_entry((32, 80, 128), (4, 5, 5)),
    "highway-cifar-32": _make_highway_cifar_entry((32, 48, 64), (8, 11, 8)),
}


def get_architecture(name: str) -> Architecture:
    """One of `ZOO`, or `highway-N` or `plain-N` for a depth N."""
    if match := re.fullmatch(r"(highway|plain)-([1-9]\d{0,8})", name):
        if int(match[2]) > MAX_DEPTH:
            raise ValueError(f"zoo:{name} is deeper than the limit of {MAX_DEPTH:,} layers")
        build = architectures.build_highway if match[1] == "highway" else architectures.build_plain
        return Architecture(partial(build, int(match[2])), _MNIST)
    if name not in ZOO:
        raise ValueError(f"there is no zoo:{name}; the zoo has {', '.join(ZOO)}, highway-N and plain-N")
    return ZOO[name]
