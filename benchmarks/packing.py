"""The packer against the entropy, on ResNet-50's weights from 1 to 4 bits, and on the int8 layers of any given files.

python benchmarks/packing.py [FILE.onnx...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import timm
from harness import print_table, report_targets

from onnxpress.exporters.encoding.code_pool import ChunkedCodes, PoolingBuilder
from onnxpress.exporters.encoding.entropy_encoder import compute_total_entropy
from onnxpress.runtime.inference.session import Session


def count_entropy_bytes(layers: list[np.ndarray]) -> float:
    return sum(compute_total_entropy(np.bincount(codes.ravel().view(np.uint8))) for codes in layers) / 8


def count_packed_bytes(layers: list[np.ndarray]) -> int:
    """Codes, tables and decoder nodes, as the file holds them."""
    builder = PoolingBuilder()
    for codes in layers:
        builder.add_to_pool("codes", ChunkedCodes.from_array(codes))
    builder.add_pools(memory_cost_weight=1.0)
    return builder.count_bytes(name_length=3)


def quantize_to_entropy(weights: list[np.ndarray], bits: float) -> list[np.ndarray]:
    """Round-to-nearest, with each channel's scale in proportion to its size, at this mean entropy."""
    units = [w / np.sqrt(np.square(w).mean(1, keepdims=True)).clip(1e-12) for w in weights]
    low, high = 0.05, 5.0
    for _ in range(10):
        scale = (low * high) ** 0.5
        layers = [(w / scale).round().clip(-63, 63).astype(np.int8) for w in units]
        low, high = (
            (scale, high) if 8 * count_entropy_bytes(layers) > bits * sum(w.size for w in weights) else (low, scale)
        )
    return layers


def read_int8_codes(file: str) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as directory:
        Session(file, optimized_path=Path(directory, "loaded.onnx"))
        stored = map(onnx.numpy_helper.to_array, onnx.load(Path(directory, "loaded.onnx")).graph.initializer)
    return [codes for codes in stored if codes.dtype == np.int8 and codes.ndim > 1]


def main() -> None:
    model = timm.create_model("resnet50.tv_in1k", pretrained=True)
    weights = [p.detach().flatten(1).numpy() for p in model.parameters() if p.ndim > 1]
    cases = {f"round-to-nearest, {bits} bits": quantize_to_entropy(weights, bits) for bits in (1, 1.5, 2, 3, 4)}
    cases |= {Path(file).name: read_int8_codes(file) for file in sys.argv[1:]}
    rows, targets = [], {}
    for name, layers in cases.items():
        ideal, packed = count_entropy_bytes(layers), count_packed_bytes(layers)
        bits = 8 * ideal / sum(codes.size for codes in layers)
        rows.append([name, f"{bits:.2f}", f"{ideal / 1e6:.2f}", f"{packed / 1e6:.2f}", f"{packed / ideal - 1:+.1%}"])
        targets[f"{name}: within 5% of the entropy"] = packed <= 1.05 * ideal
    print_table(["Codes", "Entropy, bits", "Entropy, MB", "Packed, MB", "Difference"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
