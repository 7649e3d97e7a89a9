"""Load time and memory beside float32, on the oldest and newest onnxruntime and on onnxruntime-web.

    python benchmarks/loading.py [FILE.onnx FLOAT32.onnx MAX_MEMORY_RATIO]... [--growth] [--old-python P]

It installs the runtimes into a temporary directory, and needs npm and Linux. Each figure is from the fastest of three
processes on one thread, and includes the interpreter. `--growth` adds random networks of 10 and 100 million weights.
"""

import json
import tempfile
from pathlib import Path

import click
import torch
from compatibility import count_unfolded_nodes, install_runtimes, run_command
from harness import print_table, report_targets

import onnxpress
from onnxpress.runtime.inference.session import Session

ROUND_COUNT = 3
MAX_LOAD_TIME_RATIO = 1.5  # For the first file, which is meant to be ResNet-50 at 5 MB.
# Both scripts load a file, run it once on ones, and print CPU seconds to load, resident bytes and peak bytes.
PYTHON = """
import json, re, sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
options.optimized_model_filepath = "".join(sys.argv[3:])
start_time = time.process_time()
session = onnxruntime.InferenceSession(sys.argv[1], options)
seconds = time.process_time() - start_time
session.run(None, {name: numpy.ones(shape, dtype) for name, dtype, shape in json.loads(sys.argv[2])})
status = open("/proc/self/status").read()
print(json.dumps([seconds, *(1024 * int(re.search(key + r":\\s*(\\d+)", status)[1]) for key in ("VmRSS", "VmHWM"))]))
"""
NODE = """
const ort = require("onnxruntime-web"), fs = require("fs");
ort.env.wasm.numThreads = 1;
const start = performance.now();
ort.InferenceSession.create(fs.readFileSync(process.argv[1])).then(async (session) => {
  const seconds = (performance.now() - start) / 1000;
  const inputs = JSON.parse(process.argv[2]).map(([name, dtype, shape]) => [
    name, new ort.Tensor(dtype, Array(shape.reduce((a, b) => a * b, 1)).fill(1), shape),
  ]);
  await session.run(Object.fromEntries(inputs));
  const status = fs.readFileSync("/proc/self/status", "utf8");
  const bytes = ["VmRSS", "VmHWM"].map((key) => 1024 * status.match(key + ":\\\\s*(\\\\d+)")[1]);
  console.log(JSON.stringify([seconds, ...bytes]));
});
"""


def describe_inputs(file: Path) -> str:
    specs = Session(file).inputs
    return json.dumps([(x.name, x.dtype, [n or (16 if i else 1) for i, n in enumerate(x.shape)]) for x in specs])


def measure_files(command: list, files: list[Path], directory: Path) -> list[list[float]]:
    """Each file's seconds, resident bytes and peak bytes, from interleaved rounds."""
    commands = [[*command, file.resolve(), describe_inputs(file)] for file in files]
    rounds = [[json.loads(run_command(x, directory)) for x in commands] for _ in range(ROUND_COUNT)]
    return [min(results) for results in zip(*rounds, strict=True)]


def format_cells(cost: list[float]) -> list[str]:
    return [f"{cost[0]:.2f}", *(f"{byte_count / 1e6:.0f}" for byte_count in cost[1:])]


def compress_random_network(layer_count: int, directory: Path) -> Path:
    """Layers of a million weights, at 3 bits each, on int8 kernels."""
    torch.manual_seed(0)
    layers = [x for _ in range(layer_count) for x in (torch.nn.Linear(1000, 1000), torch.nn.LayerNorm(1000))]
    for linear in layers[::2]:
        linear.weight.data = torch.eye(1000) + 0.003 * torch.randn(1000, 1000)
    path, size = directory / f"{layer_count}.onnx", layer_count * 375_000
    onnxpress.compress(torch.nn.Sequential(*layers), path, data=torch.randn(128, 1000), size=size, activations="int8")
    return path


@click.command(help=__doc__)
@click.argument("arguments", nargs=-1)
@click.option("--growth", is_flag=True)
@click.option("--old-python", default="python3.12", help="One that onnxruntime 1.19 has a build for.")
def main(arguments: tuple[str, ...], growth: bool, old_python: str) -> None:
    jobs = [(Path(x), Path(y), float(z)) for x, y, z in zip(*[iter(arguments)] * 3, strict=True)]
    rows, targets = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        oldest, newest = install_runtimes(root, old_python)
        runtimes = {"newest": [newest, "-c", PYTHON], "1.19": [oldest, "-c", PYTHON], "web": ["node", "-e", NODE]}
        for file, reference, max_memory_ratio in jobs:
            for name, command in runtimes.items():
                ours, plain = measure_files(command, [file, reference], root)
                rows.append([file.name, name, *format_cells(ours), *format_cells(plain)])
                if name != "web":
                    run_command([*command, file.resolve(), describe_inputs(file), "loaded.onnx"], root)
                    targets[f"{file.name} on {name}: decoders folded"] = not count_unfolded_nodes(root / "loaded.onnx")
                if name == "newest":
                    time_ratio, *memory_ratios = (x / y for x, y in zip(ours, plain, strict=True))
                    label = f"{file.name}: at most {max_memory_ratio} of float32's memory ({max(memory_ratios):.2f})"
                    targets[label] = max(memory_ratios) <= max_memory_ratio
                    if file == jobs[0][0]:
                        label = f"{file.name}: at most {MAX_LOAD_TIME_RATIO}x float32's load time ({time_ratio:.2f}x)"
                        targets[label] = time_ratio <= MAX_LOAD_TIME_RATIO
        if growth:
            files = [compress_random_network(layer_count, root) for layer_count in (10, 100)]
            small, large = measure_files(runtimes["newest"], files, root)
            rows += [[f"{n}M weights", "newest", *format_cells(x), "", "", ""] for n, x in ((10, small), (100, large))]
            targets["ten times the weights: at most ten times the load time"] = large[0] <= 10 * small[0]
            targets["ten times the weights: at most ten times the peak memory"] = large[2] <= 10 * small[2]
    costs = ["Load, s", "Resident, MB", "Peak, MB"]
    print_table(["File", "Runtime", *costs, *(f"float32: {x}" for x in costs)], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
