"""The networks of the lottery ticket and highway papers, and the demo's."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from onnxpress.compressor.models.highway import Highway, HighwayConv2d


def build_lenet_300_100() -> nn.Module:
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
    layers.update(fc1=nn.Linear(784, 300), relu1=nn.ReLU(), fc2=nn.Linear(300, 100), relu2=nn.ReLU())
    layers.update(fc3=nn.Linear(100, 10))
    return _initialize_glorot(nn.Sequential(layers))


def build_digits_cnn() -> nn.Module:
    """Four convolutions, for 8 x 8 digits."""
    layers = OrderedDict[str, nn.Module]()
    for i, (in_width, out_width, stride) in enumerate([(1, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)], start=1):
        layers[f"conv{i}"] = nn.Conv2d(in_width, out_width, 3, stride, padding=1, bias=False)
        layers[f"bn{i}"] = nn.BatchNorm2d(out_width)
        layers[f"relu{i}"] = nn.ReLU()
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(128, 10))
    return nn.Sequential(layers)


def build_conv(depth: int) -> nn.Module:
    """Conv-2, Conv-4 or Conv-6: pairs of convolutions, each followed by a pool, then three linear layers."""
    layers: list[nn.Module] = []
    in_width, side = 3, 32
    for width in (64, 128, 256)[: depth // 2]:
        layers += [_make_conv3x3(in_width, width), nn.ReLU(), _make_conv3x3(width, width), nn.ReLU(), nn.MaxPool2d(2)]
        in_width, side = width, side // 2
    head = [nn.Flatten(), nn.Linear(in_width * side**2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return _initialize_glorot(nn.Sequential(*layers, *head, nn.Linear(256, 10)))


def build_vgg(stages: Sequence[int]) -> nn.Module:
    """With BatchNorm and one linear layer. `stages` counts the convolutions at each of the five widths."""
    layers: list[nn.Module] = []
    in_width = 3
    for count, width in zip(stages, (64, 128, 256, 512, 512), strict=True):
        for _ in range(count):
            layers += [_make_conv3x3(in_width, width, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            in_width = width
        layers.append(nn.MaxPool2d(2))
    return _initialize_glorot(nn.Sequential(*layers[:-1], *_make_pooled_head(in_width)))


class _ResidualBlock(nn.Module):
    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        stride = width // in_width
        self.conv1 = nn.Conv2d(in_width, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _make_conv3x3(width, width, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        projection = [nn.Conv2d(in_width, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.shortcut(x)).relu_()


def build_resnet_20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    stem = [_make_conv3x3(3, 16, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return _initialize_glorot(
        nn.Sequential(*stem, *map(_ResidualBlock, widths, widths[1:], strict=False), *_make_pooled_head(64))
    )


def build_highway(depth: int) -> nn.Module:
    """For MNIST: one plain layer and `depth - 1` highway layers of 50 units, whose gates start about 1 / depth open."""
    gated = [Highway(50, -math.log(depth)) for _ in range(depth - 1)]
    return nn.Sequential(nn.Flatten(), _initialize_he(nn.Linear(784, 50)), nn.ReLU(), *gated, nn.Linear(50, 10))


def build_plain(depth: int) -> nn.Module:
    """The plain counterpart of `build_highway`: at 71 units, a plain layer has the same parameter count."""
    layers = [
        m for in_width in [784] + [71] * (depth - 1) for m in (_initialize_he(nn.Linear(in_width, 71)), nn.ReLU())
    ]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(71, 10))


def build_highway_conv(width: int) -> nn.Module:
    """For MNIST: a plain convolution and eight highway ones."""
    layers: list[nn.Module] = [_initialize_he(nn.Conv2d(1, width, 5, padding=2)), nn.ReLU()]
    for count in (3, 3, 2):
        layers += [nn.MaxPool2d(2), *(_make_highway_conv(width, -1.0) for _ in range(count))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(9 * width, 10))


def build_highway_cifar(widths: Sequence[int], counts: Sequence[int]) -> nn.Module:
    """Three stages of a plain convolution and some highway ones, then a 1 x 1 convolution and a linear layer."""
    layers: list[nn.Module] = []
    for in_width, width, count in zip((3, *widths), widths, counts, strict=False):
        layers += [nn.MaxPool2d(2), nn.Dropout(0.2)] if layers else []
        layers += [
            _initialize_he(_make_conv3x3(in_width, width)),
            nn.ReLU(),
            *(_make_highway_conv(width, -2.0) for _ in range(count)),
        ]
    return nn.Sequential(*layers, _initialize_he(nn.Conv2d(widths[-1], 100, 1)), nn.ReLU(), *_make_pooled_head(100))


def _make_conv3x3(in_width: int, out_width: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_width, out_width, 3, padding=1, bias=bias)


def _make_highway_conv(width: int, gate_bias: float) -> nn.Module:
    layer = HighwayConv2d(width, gate_bias=gate_bias)
    _initialize_he(layer.transform)
    return layer


def _make_pooled_head(in_width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_width, 10)]


def _initialize_he(layer: nn.Module) -> nn.Module:
    nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def _initialize_glorot(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model
