"""Models that onnxpress was not built around, each with data of its kind."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from torch import nn

IMAGES, SENTENCES = "images", "sentences"
Model = nn.Module | str


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Module:
            return nn.Sequential(
                *(
                    part
                    for n in (inputs, width)
                    for part in (nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
                )
            )

        self.down = nn.ModuleList([stage(3, 16), stage(16, 32), stage(32, 64)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)])
        self.merge, self.head = nn.ModuleList([stage(64, 32), stage(32, 16)]), nn.Conv2d(16, 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [x := self.down[0](x)]
        skips += [x := stage(nn.functional.max_pool2d(x, 2)) for stage in self.down[1:]]
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


class Detector(nn.Module):
    """RetinaNet's pyramid and heads on a pretrained ResNet-18, without the choice of boxes."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3, 4)
        )
        self.pyramid = torchvision.ops.FeaturePyramidNetwork([128, 256, 512], 64)
        self.heads = torchvision.models.detection.retinanet.RetinaNetHead(64, 3, 5)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.heads(list(self.pyramid(dict(zip("abc", self.backbone(images), strict=True))).values()))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(40, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 128, batch_first=True, bidirectional=True)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.project(frames))[0].mean(1))


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kinds, self.body = nn.Embedding(500, 32), nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.LayerNorm(256))
        self.price, self.bucket = nn.Linear(256, 1), nn.Linear(256, 7)

    def forward(self, indices: torch.Tensor, kind: torch.Tensor) -> dict[str, torch.Tensor]:
        y = self.body(torch.cat([indices, self.kinds(kind)], 1))
        return {"price": 1e4 + 300 * self.price(y), "bucket": self.bucket(y)}


def build_audio_model() -> nn.Module:
    shapes = [(1, 32, 80, 16), (32, 64, 3, 1), (64, 128, 3, 1), (128, 128, 3, 1)]
    stages = (part for s in shapes for part in (nn.Conv1d(*s), nn.BatchNorm1d(s[1]), nn.ReLU(), nn.MaxPool1d(2)))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 35))


def build_regressor() -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(10), nn.Linear(10, 256), nn.ELU(), nn.Linear(256, 256), nn.ELU(), nn.Linear(256, 1)
    )


def build_mixer() -> nn.Module:
    model = timm.models.MlpMixer(100, 64, patch_size=8, num_blocks=3, embed_dim=128)
    model.read_head.reset_parameters()  # It starts at zero.
    return model


def build_encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)


def make_random_walks(*shape: int) -> Callable[[Path], torch.Tensor]:
    """Random walks along each axis, which have the slow changes of real signals."""

    def data(directory: Path) -> torch.Tensor:
        x = torch.randn(256, *shape)
        for axis in range(1, x.ndim):
            x = x.cumsum(axis) / x.shape[axis] ** 0.5
        return x

    return data


def write_diabetes_table(directory: Path) -> Path:
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, scaled=False)
    np.savetxt(directory / "table.csv", np.c_[x, y], "%g", ";", header=";".join([*"abcdefghij", "Target"]), comments="")
    return directory / "table.csv"


def make_small_case(name: str, side: int = 96) -> tuple[Callable[[], Model], Callable[[Path], torch.Tensor]]:
    return lambda: timm.create_model(name, num_classes=100), make_random_walks(3, side, side)


def make_cast_factory(dtype: torch.dtype) -> Callable[[], Model]:
    return lambda: timm.create_model("resnet18.a1_in1k", pretrained=True).to(dtype)


# A model given as a spec is pretrained, and so are the ResNet-18s. The others have random weights.
MODELS: dict[str, tuple[Callable[[], Model] | str, Callable[[Path], object] | str]] = {
    "ResNet-18, a float16 checkpoint": (make_cast_factory(torch.float16), IMAGES),
    "ResNet-18, a bfloat16 checkpoint": (make_cast_factory(torch.bfloat16), IMAGES),
    "DINOv2, small": ("hf:facebook/dinov2-small", IMAGES),
    "MobileNetV3": ("timm:mobilenetv3_small_100.lamb_in1k", IMAGES),
    "BERT, named entities": ("hf:dslim/bert-base-NER", SENTENCES),
    "MiniLM, a cross-encoder": ("hf:cross-encoder/ms-marco-MiniLM-L6-v2", SENTENCES),
    "E5, small": ("hf:intfloat/e5-small-v2", SENTENCES),
    "DistilBERT, question answering": ("hf:distilbert/distilbert-base-cased-distilled-squad", SENTENCES),
    "RetinaNet's backbone and heads": (Detector, make_random_walks(3, 96, 96)),
    "EfficientNet-B0": make_small_case("efficientnet_b0"),
    "MobileNetV2": make_small_case("mobilenetv2_050"),
    "RegNetY": make_small_case("regnety_002"),
    "ConvNeXt": make_small_case("convnext_atto"),
    "DeiT": (lambda: timm.create_model("deit_tiny_patch16_224", img_size=96, depth=4), make_random_walks(3, 96, 96)),
    "Swin": (
        lambda: timm.models.SwinTransformer(56, embed_dim=32, depths=(2, 2), num_heads=(2, 4)),
        make_random_walks(3, 56, 56),
    ),
    "MLP-Mixer": (build_mixer, make_random_walks(3, 64, 64)),
    "DenseNet": (lambda: torchvision.models.DenseNet(16, (3, 3, 3), 32, num_classes=100), make_random_walks(3, 64, 64)),
    "ShuffleNetV2": (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=100), make_random_walks(3, 96, 96)),
    "SqueezeNet": (lambda: torchvision.models.squeezenet1_1(num_classes=100), make_random_walks(3, 96, 96)),
    "U-Net": (UNet, make_random_walks(3, 48, 48)),
    "1-D audio convolutions": (build_audio_model, make_random_walks(1, 4000)),
    "LSTM": (Recurrent, make_random_walks(20, 40)),
    "`nn.TransformerEncoder`": (build_encoder, make_random_walks(20, 128)),
    "A tabular regressor": (build_regressor, write_diabetes_table),
    "Two inputs, a dict of outputs": (
        TwoHeads,
        lambda _: {"numbers": torch.randn(999, 32), "kind": torch.randint(500, (999,))},
    ),
}
