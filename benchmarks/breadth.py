"""`export` and default `compress` over many architectures, each checked against PyTorch on samples of its own.

IMAGES is a directory of images, and SENTENCES a table of text.

python benchmarks/breadth.py IMAGES SENTENCES -o DIRECTORY [--only U-Net]
"""

import json
import re
import traceback
from pathlib import Path

import click
import numpy as np
import torch
from breadth_models import MODELS
from harness import print_table, report_targets, run_in_parallel

import onnxpress
from onnxpress.compressor.graph.flat_model import flatten_outputs
from onnxpress.compressor.models.loading import load_model
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.data.images import list_image_suffixes
from onnxpress.runtime.data.tables import Table
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.output_kinds import STATISTICS
from onnxpress.runtime.metrics.tolerances import compute_loss
from onnxpress.runtime.random_inputs import make_random_inputs

IMAGE_COUNT, SENTENCE_COUNT = 64, 600
MAX_LOSS = 3  # In units of near-lossless, on the tenth of the samples that is held out.


def calibrate_batch_norm(model: torch.nn.Module, x: torch.Tensor) -> None:
    """Give an untrained model's BatchNorm the statistics of its data, as training would."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            norm.momentum = None
    with torch.no_grad():
        model.train()(x[:64])


def measure_export_error(model: torch.nn.Module | str, path: Path, data: object) -> float:
    """The worst output's relative error in a stock call of the model, on three samples."""
    module, session = load_model(model).module.float().eval(), Session(path)
    inputs = open_data_for_session(session, data).read_head(3).inputs
    with torch.no_grad():
        expected = flatten_outputs(
            module(**{spec.name: torch.tensor(x) for spec, x in zip(session.inputs, inputs, strict=True)})
        )
    pairs = zip(session(inputs), expected, strict=True)
    return max(float(np.linalg.norm(actual - y.numpy()) / y.norm()) for actual, (_, y) in pairs)


def get_file_stem(name: str, directory: Path) -> Path:
    return directory / re.sub(r"\W+", "-", name)


def measure_speedup(name: str, directory: Path) -> str:
    """Timed once all trials are over, at batch 1 and 16 tokens."""
    files = [get_file_stem(name, directory).with_suffix(suffix) for suffix in (".lossless.onnx", ".onnx")]
    if not files[1].exists():
        return ""
    sessions = [Session(file, spin="within_calls") for file in files]
    before, after = time_sessions([(session, make_random_inputs(session, 1, 16)) for session in sessions], 0.5)
    return f"{after.estimate_speedup_over(before).value:.1f}x"


def run_trial(name: str, directory: Path) -> tuple[list[str], bool, bool]:
    """A row, whether the model was compressed, and whether anything is wrong. A finished trial is not repeated."""
    stem = get_file_stem(name, directory)
    if (record := stem.with_suffix(".json")).exists():
        return json.loads(record.read_text())
    torch.manual_seed(0)
    model, data = MODELS[name]
    model = model if isinstance(model, str) else model()
    data = data(directory) if callable(data) else next(directory.glob(f"{data}*"))
    if isinstance(data, torch.Tensor):
        calibrate_batch_norm(model, data)
    try:
        lossless = onnxpress.export(model, stem.with_suffix(".lossless.onnx"), data=data)
        result = onnxpress.compress(model, stem.with_suffix(".onnx"), data=data)
    except Exception:
        print(name, traceback.format_exc(), flush=True)
        return [name, "failed", "", "", "", ""], False, False
    metrics = max(
        result.accuracy.outputs.values(),
        key=lambda output_metrics: compute_loss(onnxpress.Accuracy(0, {"": output_metrics})),
    )
    key = next(key for key in ("kl", "cosine", "relative_error") if key in metrics)
    lossless_error = measure_export_error(model, lossless.path, data)
    row = [name, f"{lossless.bytes / 1e6:.2f}", f"{lossless_error:.0e}", f"{lossless.bytes / result.bytes:.1f}x"]
    row += [f"{STATISTICS[key].label}: {metrics[key].value:{STATISTICS[key].format_spec}}", f"{result.seconds:.0f}"]
    outcome = (
        row,
        result.bytes < 0.95 * lossless.bytes,
        not lossless_error < 1e-3 or compute_loss(result.accuracy) > MAX_LOSS,
    )
    record.write_text(json.dumps(outcome))
    print(*outcome, result.notes, flush=True)
    return outcome


@click.command(help=__doc__)
@click.argument("images", type=Path)
@click.argument("sentences", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", default="", help="A pattern for the names.")
def main(images: Path, sentences: Path, directory: Path, only: str) -> None:
    if not (directory / "images").exists():
        (directory / "images").mkdir(parents=True)
        files = FileListing.scan(images, list_image_suffixes()).files
        for file in files[:: len(files) // IMAGE_COUNT][:IMAGE_COUNT]:
            (directory / "images" / file.name).symlink_to(file.resolve())
        (directory / "sentences.txt").write_text(
            "\n".join(Table.open(sentences).get_text_columns()[0][:SENTENCE_COUNT])
        )
    outcomes = run_in_parallel(
        run_trial, {name: ((name, directory), {}) for name in MODELS if re.search(only, name)}
    ).values()
    headers = ["Model", "float32, MB", "Export's error", "Smaller", "Worst output", "Seconds on one core", "Faster"]
    print_table(headers, [[*row, measure_speedup(row[0], directory)] for row, _, _ in outcomes])
    count = sum(compressed for _, compressed, _ in outcomes)
    report_targets(
        {
            f"all but 2 are compressed ({count} of {len(outcomes)})": count >= len(outcomes) - 2,
            "none is wrong": not any(wrong for _, _, wrong in outcomes),
        }
    )


if __name__ == "__main__":
    main()
