"""Hashes, sizes and accuracy of seeded outputs, to show whether a change to the code changes any file.

Record them before the change and compare after it, on one machine: another CPU writes other bytes.

python benchmarks/fingerprints.py -o BEFORE.json
python benchmarks/fingerprints.py -o AFTER.json --against BEFORE.json
"""

import contextlib
import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from sklearn.datasets import load_digits
from torch import nn

import onnxpress

TOLERANCE = 1.02  # A changed file may be this much larger or less accurate.
CALIBRATION_COUNT = 1200
Case = Callable[[Path], onnxpress.Result]


def build_highway() -> nn.Module:
    gated = [onnxpress.Highway(64) for _ in range(4)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), *gated, nn.Linear(64, 10))


def save_text_model(directory: Path) -> dict[str, Path]:
    """Save a random two-layer BERT classifier, and return the paths of its calibration and evaluation texts."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(500))]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    config = transformers.BertConfig(vocab_size=505, max_position_embeddings=32, initializer_range=0.1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab={token: i for i, token in enumerate(vocabulary)}).save_pretrained(directory)
    generator = np.random.default_rng(0)
    paths = {"data": directory / "calibration.txt", "eval_data": directory / "evaluation.txt"}
    for path in paths.values():
        texts = (" ".join(generator.choice(vocabulary[5:], generator.integers(3, 9))) for _ in range(600))
        path.write_text("\n".join(texts))
    return paths


def prepare_cases(directory: Path) -> dict[str, Case]:
    """Train the models. Each case writes one file, and none reads a clock."""
    torch.manual_seed(0)
    digits = load_digits()
    x, y = (digits.images[:, None] / 16).astype(np.float32), digits.target
    data = {"data": (x[:CALIBRATION_COUNT], y[:CALIBRATION_COUNT])}
    splits = data | {"eval_data": (x[CALIBRATION_COUNT:], y[CALIBRATION_COUNT:])}
    cnn = onnxpress.train("zoo:digits-cnn", directory / "cnn", steps=200, **data).path
    narrow = onnxpress.ticket("zoo:digits-cnn", directory / "narrow", steps=200, method="early-bird", **data).path
    highway = onnxpress.train(build_highway(), directory / "highway", steps=300, **data).model
    ticket = onnxpress.ticket(build_highway(), directory / "ticket", steps=200, sparsity=0.7, rate=0.5, **data).model
    texts = save_text_model(Path("bert"))
    compress = partial(partial, onnxpress.compress)
    return {
        "grid": compress(cnn, size="60KB", method="grid", **splits),
        "auto": compress(cnn, size="40KB", **splits),
        "codebook": compress(cnn, size="50KB", method="pq", **splits),
        "fixed-rate codebook": compress(highway, method="pq", block=4, objective="outputs", distil=1, **splits),
        "palette": compress(highway, method="palette", codewords=16, **splits),
        "portable": compress(cnn, size="70KB", target="portable", activations="int8", **splits),
        "gpu": compress(cnn, size="70KB", target="gpu", **splits),
        "no data": compress(cnn),
        "early-bird": compress(narrow, size="30KB", **splits),
        "ticket": compress(ticket, size="25KB", **splits),
        "lossless ticket": partial(onnxpress.export, ticket, **data),
        "highway": compress(highway, size="30KB", **splits),
        "text": compress("hf:bert", size="110KB", activations="int8", **texts),
        "portable text": compress("hf:bert", size="110KB", target="portable", **texts),
        "codebook text": compress("hf:bert", size="100KB", method="pq", **texts),
        "near-lossless": compress(cnn, **splits),
        "near-lossless highway": compress(highway, **splits),
        "near-lossless text": compress("hf:bert", **texts),
        "int8": compress(cnn, method="int8", **splits),
        "max-drop": compress(cnn, max_drop=1, **splits),
    }


def take_fingerprint(result: onnxpress.Result) -> dict:
    outputs = result.accuracy.outputs.values() if result.accuracy else ()
    return {
        "sha256": hashlib.sha256(result.path.read_bytes()).hexdigest()[:16],
        "bytes": result.bytes,
        "kl": sum(metrics["kl"].value for metrics in outputs),
    }


def compare_fingerprints(before: dict, after: dict) -> str:
    if before["sha256"] == after["sha256"]:
        return "identical"
    is_acceptable = all(after[key] <= TOLERANCE * before[key] for key in ("bytes", "kl"))
    changes = f"{before['bytes']:,} to {after['bytes']:,} bytes, KL {before['kl']:.5f} to {after['kl']:.5f}"
    return f"{'changed' if is_acceptable else 'MISSED'}: {changes}"


@click.command(help=__doc__)
@click.option("-o", "output", type=Path, required=True, help="The JSON file to write.")
@click.option("--against", type=Path, help="An earlier output to compare with.")
@click.option("--only", default="", help="A regular expression for the case names.")
def main(output: Path, against: Path | None, only: str) -> None:
    baseline, fingerprints, verdicts = json.loads(against.read_text()) if against else {}, {}, []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, write_file in prepare_cases(Path(directory)).items():
            if re.search(only, name):
                fingerprints[name] = take_fingerprint(write_file(Path(directory, "model.onnx")))
                verdicts.append(compare_fingerprints(baseline[name], fingerprints[name]) if against else "")
                print(f"{name:24}", verdicts[-1] or fingerprints[name], flush=True)
    output.write_text(json.dumps(fingerprints, indent=1))
    sys.exit(any(verdict.startswith("MISSED") for verdict in verdicts))


if __name__ == "__main__":
    main()
