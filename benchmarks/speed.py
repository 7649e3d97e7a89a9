"""`--speedup` and transformers, beside onnxruntime's int8 and Torch-Pruning.

IMAGENET holds the directories calibration and validation, and SST2 the files train.tsv and dev.tsv. Files that are
already in DIRECTORY are measured again, not made again.

python benchmarks/speed.py IMAGENET SST2 -o DIRECTORY [--only distilbert-fast]
"""

import operator
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import click
import timm
import torch
import torch_pruning
from harness import format_interval, print_table, report_targets
from imagenet import compress_cached
from onnxruntime_int8 import export_with_torch, quantize_dynamic_int8, quantize_static_int8

import onnxpress
from onnxpress.compressor.models.loading import load_model
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.session import Session

DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "hf:google/vit-base-patch16-224"


@dataclass(frozen=True)
class Case:
    """A model, the options for it, and its targets: times the peer's speed, and points lost."""

    model: str
    options: str
    speed: float
    drop: float


# A target's --speedup depends on the CPU. These are for one core without VNNI, where float32 is closer to int8.
CASES = {
    "distilbert-fast": Case(DISTILBERT, "--speedup 5.7", 3.0, 1.5),
    "vit-fast": Case(VIT, "--speedup 3.5", 2.3, 2.0),
    "resnet50-fast": Case("timm:resnet50.tv_in1k", "--speedup 3.15", 1.6, 2.5),
    "distilbert": Case(DISTILBERT, "", 1.0, 1.2),
    "minilm": Case("hf:sentence-transformers/all-MiniLM-L6-v2", "", 1.0, 0.0),
    "vit": Case(VIT, "", 1.0, 1.2),
}


def write_technical_prose(path: Path) -> Path:
    """Sentences from Python's language reference, which has little in common with film reviews."""
    sentences = re.findall(r"[A-Z][a-z][^.:*=]{40,300}\.", " ".join(" ".join(topics.values()).split()))
    path.write_text("\n".join(list(dict.fromkeys(sentences))[:1000]))
    return path


def measure_latencies(
    files: list[Path], inputs: tuple, batch: int = 1, threads: int = 2, length: int = 0
) -> list[float]:
    inputs = [x.take([0] * batch, 0) for x in inputs]
    inputs = [x.take(range(length), 1, mode="wrap") for x in inputs] if length else inputs
    seconds = 4 if (batch, threads, length) == (1, 2, 0) else 1
    runs = [(Session(file, threads=threads, spin="within_calls"), inputs) for file in files]
    return [latency.p50_ms for latency in time_sessions(runs, seconds)]


def write_magnitude_pruned(name: str, ratio: float, path: Path, compressed: Path, data: Path) -> None:
    """Torch-Pruning's magnitude pruning of each block's inner channels, then onnxruntime's int8."""
    model = timm.create_model(name, pretrained=True).eval()
    kept = [
        part for key, part in model.named_modules() if key in ("conv1", "fc") or key.endswith(("conv3", "downsample.0"))
    ]
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(
        model, torch.zeros(1, 3, 224, 224), importance, pruning_ratio=ratio, ignored_layers=kept, round_to=16
    ).step()
    export_with_torch(model, (3, 224, 224), path.with_suffix(".float32"))
    quantize_static_int8(path.with_suffix(".float32"), path, compressed, data)


def run_case(name: str, case: Case, data: Path, validation: Path, directory: Path) -> dict[str, bool]:
    stem = directory / name.removesuffix("-fast")
    compressed = directory / f"{name}.onnx"
    lossless, plain, peer, pruned = (Path(f"{stem}-{kind}.onnx") for kind in ("lossless", "float32", "int8", "pruned"))
    result, seconds, _ = compress_cached(compressed, case.model, "--data", data, *case.options.split())
    sample = open_data_for_session(Session(compressed), validation).read_typical_batch().inputs
    if not peer.exists():
        onnxpress.export(case.model, lossless)
        model = load_model(case.model).module
        if case.model.startswith("hf:"):
            quantize_dynamic_int8(
                model, dict(zip((spec.name for spec in Session(compressed).inputs), sample, strict=True)), plain, peer
            )
        else:
            export_with_torch(model, sample[0].shape[1:], plain)
            quantize_static_int8(plain, peer, compressed, data)
    files = {"float32": plain, "onnxruntime int8": peer, f"onnxpress {case.options}".strip(): compressed}
    if case.model.startswith("timm:"):
        for ratio in (0.25, 0.2, 0.15, 0.1, 0.05):  # Less pruning favours the peer's accuracy.
            write_magnitude_pruned(case.model.removeprefix("timm:"), ratio, pruned, compressed, data)
            if operator.le(*measure_latencies([compressed, pruned], sample)):
                break
        files[f"Torch-Pruning of {ratio:.0%}, then int8"] = pruned

    settings = {"Latency, ms": {}, "Batch 8": {"batch": 8}, "One thread": {"threads": 1}}
    if sample[0].ndim == 2:
        settings |= {f"{length} tokens": {"length": length} for length in (16, 128)}
    times = [measure_latencies([*files.values()], sample, **setting) for setting in settings.values()]
    rows, drops = [], {}
    for (label, file), *row in zip(files.items(), *times, strict=True):
        cell = ""
        if file == compressed or (file != plain and case.model != VIT):  # Each pass of ViT takes minutes.
            (metrics,) = onnxpress.evaluate(file, validation, against=lossless).outputs.values()
            drops[file] = metrics.get("drop") or metrics["cosine"]
            cell = format_interval(drops[file], 1 if "drop" in metrics else 4)
        rows.append([label, f"{file.stat().st_size / 1e6:.2f}", *(f"{ms:.3g}" for ms in row), cell])
    print_table([name, "MB", *settings, "Points lost" if case.drop else "Cosine"], rows)
    print(f"Made in {seconds:.0f} s. Latency is for {sample[0].shape[1:]}.", *result["notes"], sep="\n")

    speed, drop = times[0][1] / times[0][2], round(drops[compressed].value, 6)
    targets = {f"{case.speed}x the speed of the peer's int8 ({speed:.2f}x)": speed >= case.speed}
    targets |= (
        {f"at most {case.drop} points lost": drop <= case.drop} if case.drop else {"a cosine of 0.99": drop >= 0.99}
    )
    if case.options:
        targets["made in 30 minutes"] = seconds <= 1800
    else:
        targets["5x smaller"] = plain.stat().st_size >= 5 * compressed.stat().st_size
    if pruned in drops:
        targets["no slower than Torch-Pruning, and more accurate"] = (
            times[0][2] <= 1.03 * times[0][3] and drop < drops[pruned].value
        )
    return {f"{name}: {target}": met for target, met in targets.items()}


@click.command(help=__doc__)
@click.argument("imagenet", type=Path)
@click.argument("sst2", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", type=click.Choice(list(CASES)), multiple=True)
def main(imagenet: Path, sst2: Path, directory: Path, only: tuple[str, ...]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    targets = {}
    for name in only or CASES:
        data = (
            sst2 / "train.tsv",
            write_technical_prose(directory / "prose.txt") if name == "minilm" else sst2 / "dev.tsv",
        )
        if name.startswith(("resnet", "vit")):
            data = imagenet / "calibration", imagenet / "validation"
        targets |= run_case(name, CASES[name], *data, directory)
    report_targets(targets)


if __name__ == "__main__":
    main()
