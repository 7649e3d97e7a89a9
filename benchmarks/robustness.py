"""Default files on inputs of twice the amplitude, on a rare class, and the time and memory of wide layers.

python benchmarks/robustness.py [--only amplitude|recall|width]
"""

import resource
import tempfile
from pathlib import Path

import click
import torch
from harness import print_table, report_targets, run_in_parallel
from torch import Tensor, nn

import onnxpress
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.tolerances import compute_loss

MEMORY_LIMIT = 6 * 10**9
SEED_COUNT = 5
WIDE_LAYERS = [(8192, 10), (81920, 10), (100352, 10), (16384, 4096)]


def build_cnn(convolution: type[nn.Module], pool: type[nn.Module], channel_count: int, width: int) -> nn.Module:
    widths = [channel_count, width, width, width]
    layers = [x for i in range(3) for x in (convolution(widths[i], widths[i + 1], 3, 1, 1), nn.ReLU())]
    return nn.Sequential(*layers, pool(2), nn.Flatten(), nn.LazyLinear(4))


def build_mlp(input_width: int, width: int, output_width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, output_width)
    )


MODELS = {
    "MLP": (lambda: build_mlp(32, 512, 4), (32,)),
    "1-D CNN": (lambda: build_cnn(nn.Conv1d, nn.AdaptiveAvgPool1d, 4, 96), (4, 64)),
    "2-D CNN": (lambda: build_cnn(nn.Conv2d, nn.AdaptiveAvgPool2d, 3, 64), (3, 12, 12)),
}


def train_model(model: nn.Module, x: Tensor, y: Tensor, step_count: int, batch_size: int) -> nn.Module:
    model(x[:2])
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    loss_function = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    for _ in range(step_count):
        batch = torch.randint(len(x), (batch_size,))
        optimizer.zero_grad()
        loss_function(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def measure_amplitude(name: str, is_classifier: bool) -> list[float]:
    """The size ratio, the int8 layer count, and the losses at the data's amplitude and at twice that."""
    torch.manual_seed(0)
    build_model, shape = MODELS[name]
    x = torch.randn(3000, *shape) + torch.randn(3000, shape[0], *[1] * (len(shape) - 1))
    features = x.reshape(len(x), shape[0], -1).mean(2)
    y = (features @ torch.randn(shape[0], 4) / shape[0] ** 0.5).tanh()
    y = y.argmax(1) if is_classifier else y
    model = train_model(build_model(), x[:2000], y[:2000], 200, 64)
    with tempfile.TemporaryDirectory() as directory:
        result = onnxpress.compress(model, Path(directory, "small.onnx"), data=(x[:2000], y[:2000]))
        reference = onnxpress.export(model, Path(directory, "lossless.onnx"), data=x).path
        losses = [compute_loss(onnxpress.evaluate(result.path, gain * x[2000:], against=reference)) for gain in (1, 2)]
    return [result.original_bytes / result.bytes, sum(layer.arithmetic == "int8" for layer in result.layers), *losses]


def benchmark_amplitude() -> dict[str, bool]:
    calls = {f"{name}, {task}": ((name, task == "classes"), {}) for name in MODELS for task in ("values", "classes")}
    results = run_in_parallel(measure_amplitude, calls)
    rows = [
        [name, f"{ratio:.1f}x", count, f"{once:.2f}", f"{twice:.2f}"]
        for name, (ratio, count, once, twice) in results.items()
    ]
    print_table(["Model", "Smaller", "int8 layers", "Loss", "Loss at twice the amplitude"], rows)
    return {f"{name}: within three times the bound": result[3] <= 3 for name, result in results.items()}


def measure_recall(seed: int) -> tuple[float, list[tuple[float, float]]]:
    """The size ratio, and each class's recall in float32 and in the file. 0.2% of the samples are positive."""
    torch.manual_seed(seed)
    direction = nn.functional.normalize(torch.randn(30), dim=0)
    x = torch.randn(400_000, 30)
    y = (x @ direction + 0.25 * torch.randn(len(x)) > 2.9).long()
    model = train_model(build_mlp(30, 256, 2), x[:100_000], y[:100_000], 600, 512)
    with tempfile.TemporaryDirectory() as directory:
        result = onnxpress.compress(model, Path(directory, "small.onnx"), data=(x[:5000], y[:5000]))
        recalls = []
        for label in (0, 1):
            samples = x[100_000:][y[100_000:] == label][:20_000]
            outputs = model(samples).numpy(), Session(result.path)([samples.numpy()])[0]
            recalls.append(tuple(100 * (output.argmax(1) == label).mean() for output in outputs))
    return result.original_bytes / result.bytes, recalls


def benchmark_recall() -> dict[str, bool]:
    results = run_in_parallel(measure_recall, {seed: ((seed,), {}) for seed in range(SEED_COUNT)})
    rows = [[seed, f"{ratio:.1f}x", *(f"{x:.1f}" for x in recalls[1])] for seed, (ratio, recalls) in results.items()]
    print_table(["Seed", "Smaller", "Recall of positives in float32", "In the file"], rows)
    return {
        f"seed {seed}: 85% of each class's recall": all(after >= 0.85 * before for before, after in recalls)
        for seed, (_, recalls) in results.items()
    }


def measure_width(shape: tuple[int, int]) -> tuple[float, float, float]:
    """The size ratio, the seconds and the peak bytes. An allocation past the limit fails."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, resource.RLIM_INFINITY))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        result = onnxpress.compress(nn.Linear(*shape), Path(directory, "small.onnx"), data=torch.randn(256, shape[0]))
    return (
        result.original_bytes / result.bytes,
        result.seconds,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )


def benchmark_width() -> dict[str, bool]:
    results = [run_in_parallel(measure_width, {"": ((shape,), {})})[""] for shape in WIDE_LAYERS]
    rows = [
        [f"`Linear{shape}`", f"{ratio:.1f}x", f"{seconds:.0f}", f"{peak / 1e9:.1f}"]
        for shape, (ratio, seconds, peak) in zip(WIDE_LAYERS, results, strict=True)
    ]
    print_table(["Layer", "Smaller", "Seconds on one core", "Peak, GB"], rows)
    growth = results[1][1] / results[0][1]
    return {
        "all are compressed": all(ratio > 3 for ratio, _, _ in results),
        f"10x the fan-in in 15x the time ({growth:.1f}x)": growth <= 15,
    }


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["amplitude", "recall", "width"]))
def main(only: str | None) -> None:
    parts = [
        part()
        for part in (benchmark_amplitude, benchmark_recall, benchmark_width)
        if part.__name__.endswith(only or "")
    ]
    report_targets({name: met for part in parts for name, met in part.items()})


if __name__ == "__main__":
    main()
