"""Three ways to write a highway layer, timed in onnxruntime. `compressor/models/highway.py` draws its rule from this.

python benchmarks/highway_forms.py
"""

import tempfile
from pathlib import Path

import torch
from harness import print_table
from onnxruntime_int8 import export_with_torch
from torch import Tensor, nn

from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_random_inputs

FORMS = ("h*t + x*(1-t)", "x + t*(h-x)", "one product, then Split")
SHAPES = [(50,), (256,), (1024,), (16, 28, 28), (32, 14, 14), (128, 8, 8)]
LAYERS, BATCHES = 8, (1, 64)


class Layer(nn.Module):
    def __init__(self, shape: tuple[int, ...], form: str) -> None:
        super().__init__()
        self.form, outputs = form, [2 * shape[0]] if form == FORMS[2] else [shape[0]] * 2
        dense = len(shape) == 1
        self.parts = nn.ModuleList(
            nn.Linear(shape[0], n) if dense else nn.Conv2d(shape[0], n, 3, 1, 1) for n in outputs
        )

    def forward(self, x: Tensor) -> Tensor:
        h, t = self.parts[0](x).chunk(2, 1) if self.form == FORMS[2] else (part(x) for part in self.parts)
        h, t = h.relu(), torch.sigmoid(t)
        return h * t + x * (1 - t) if self.form == FORMS[0] else x + t * (h - x)


def main() -> None:
    rows = []
    for shape in SHAPES:
        sessions = []
        for form in FORMS:
            with tempfile.TemporaryDirectory() as directory:
                export_with_torch(
                    nn.Sequential(*(Layer(shape, form) for _ in range(LAYERS))), shape, Path(directory, "m.onnx")
                )
                sessions.append(Session(Path(directory, "m.onnx")))
        for batch in BATCHES:
            latencies = time_sessions([(session, make_random_inputs(session, batch, 0)) for session in sessions], 0.4)
            rows.append([" x ".join(map(str, shape)), batch, *(f"{1000 * x.p50_ms:,.0f}" for x in latencies)])
    print_table([f"{LAYERS} layers of", "Batch", *(f"`{form}`, µs" for form in FORMS)], rows)


if __name__ == "__main__":
    main()
