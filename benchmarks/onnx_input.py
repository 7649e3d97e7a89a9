"""Two models as third-party `.onnx` files, beside the same models through `timm:` and `hf:`.

IMAGENET holds calibration/ and validation/, and SST2 train.tsv and dev.tsv.

python benchmarks/onnx_input.py IMAGENET SST2 -o DIR [--only minilm]
"""

from pathlib import Path
from typing import NamedTuple

import click
import timm
import transformers
from harness import print_table, report_targets
from huggingface_hub import hf_hub_download
from imagenet import compress_cached
from onnxruntime_int8 import export_with_torch, write_int8_peers

from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.metrics.evaluation import measure_accuracy

RESNET, MINILM = "resnet50.tv_in1k", "sentence-transformers/all-MiniLM-L6-v2"
MAX_RATIO = 1.05


class Case(NamedTuple):
    """`file_options` tell what the library's model declares for itself."""

    file: Path
    file_options: str
    library_arguments: str
    goal: str
    calibration: Path
    validation: Path


def prepare_resnet(imagenet: Path, directory: Path) -> Case:
    if not (file := directory / "resnet50-float32.onnx").exists():
        export_with_torch(timm.create_model(RESNET, pretrained=True), (3, 224, 224), file)
    options = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --output-kind scores"
    return Case(file, options, f"timm:{RESNET}", "--size 5MB", imagenet / "calibration", imagenet / "validation")


def prepare_minilm(sst2: Path, directory: Path) -> Case:
    """The file has no pooling, so the library's model is saved without it too."""
    for loader in (transformers.AutoModel, transformers.AutoTokenizer):
        loader.from_pretrained(MINILM).save_pretrained(directory / "minilm")
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    arguments = f"hf:{directory / 'minilm'} --outputs last_hidden_state"
    return Case(file, f"--tokenizer {MINILM}", arguments, "", sst2 / "train.tsv", sst2 / "dev.tsv")


def run_case(name: str, case: Case, directory: Path) -> dict[str, bool]:
    arguments = {"library": case.library_arguments.split(), "file": [case.file, *case.file_options.split()]}
    paths = {source: directory / f"{name}-from-{source}.onnx" for source in arguments}
    for source, path in paths.items():
        compress_cached(path, *arguments[source], *case.goal.split(), "--data", case.calibration)
    described, reference = Session(paths["library"]), Session(case.file)
    dataset = open_data_for_session(described, case.validation)
    peers = write_int8_peers(case.file, paths["library"], case.calibration)
    files = {"float32": case.file, **peers, **{f"onnxpress, from the {source}": x for source, x in paths.items()}}
    (kind,) = Metadata.from_properties(described.metadata).outputs.values()
    sample, rows = dataset.read_typical_batch().inputs, []
    latencies = time_sessions([(Session(path, spin="within_calls"), sample) for path in files.values()], 4)
    for path, latency in zip(files.values(), latencies, strict=True):
        kinds = {reference.outputs[0].name: kind, described.outputs[0].name: kind}
        (metrics,) = measure_accuracy(Session(path), dataset, kinds, reference).outputs.values()
        gap = metrics["kl"].value if "kl" in metrics else 1 - metrics["cosine"].value
        rows.append((path.stat().st_size / 1e6, latency.p50_ms, gap))
    headers = ["MB", "Latency, ms", "KL or 1 - cosine"]
    print_table([name, *headers], [[label, *(f"{x:.4g}" for x in row)] for label, row in zip(files, rows, strict=True)])
    pairs = zip(headers, rows[-2], rows[-1], strict=True)
    return {f"{name}: {header} within 5%": actual <= MAX_RATIO * expected for header, expected, actual in pairs}


@click.command(help=__doc__)
@click.argument("imagenet", type=Path)
@click.argument("sst2", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", type=click.Choice(["resnet50", "minilm"]), help="Only this model.")
def main(imagenet: Path, sst2: Path, directory: Path, only: str | None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    targets = {}
    for name, prepare, data in (("resnet50", prepare_resnet, imagenet), ("minilm", prepare_minilm, sst2)):
        targets |= run_case(name, prepare(data, directory), directory) if only in (None, name) else {}
    report_targets(targets)


if __name__ == "__main__":
    main()
