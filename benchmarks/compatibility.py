"""Run lone copies of files on the oldest and newest onnxruntime, on onnxruntime-web, and without VNNI.

    python benchmarks/compatibility.py FILE.onnx... [--data D]

It installs the runtimes into a temporary directory, and needs npm and valgrind. Valgrind's simulated CPU has no VNNI.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import onnx
from harness import print_table, report_targets

from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_random_inputs

BATCHES = [1, 2, 5]
# Both scripts read model.onnx and its one float input from x.bin, and write the first output at each batch size.
PYTHON = """
import json, sys, numpy, onnxruntime
shape, batches = json.loads(sys.argv[1])
options = onnxruntime.SessionOptions()
options.optimized_model_filepath, options.log_severity_level = "loaded.onnx", 3
session = onnxruntime.InferenceSession("model.onnx", options)
x = numpy.fromfile("x.bin", "float32").reshape(shape)
for n in batches:
    session.run(None, {session.get_inputs()[0].name: x[:n]})[0].tofile(f"y{n}.bin")
print(onnxruntime.__version__)
"""
NODE = """
const ort = require("onnxruntime-web"), fs = require("fs");
const [shape, batches] = JSON.parse(process.argv[1]);
ort.env.wasm.numThreads = 1;
ort.InferenceSession.create(fs.readFileSync("model.onnx")).then(async (session) => {
  const x = new Float32Array(new Uint8Array(fs.readFileSync("x.bin")).buffer);
  for (const n of batches) {
    const input = new ort.Tensor("float32", x.slice(0, (n * x.length) / shape[0]), [n, ...shape.slice(1)]);
    const outputs = await session.run({ [session.inputNames[0]]: input });
    fs.writeFileSync(`y${n}.bin`, outputs[session.outputNames[0]].data);
  }
  console.log(ort.env.versions.web);
});
"""


def run_command(command: list[object], directory: Path) -> str:
    return subprocess.run(list(map(str, command)), cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def create_environment(requirement: str, directory: Path, python: str = sys.executable) -> Path:
    run_command([python, "-m", "venv", directory], directory.parent)
    run_command([directory / "bin/pip", "install", "--quiet", requirement], directory)
    return directory / "bin/python"


def install_runtimes(root: Path, old_python: str) -> tuple[Path, Path]:
    """Install onnxruntime-web into `root`, and return the interpreters with the oldest and the newest onnxruntime."""
    run_command(["npm", "install", "--silent", "--prefix", root, "onnxruntime-web"], root)
    oldest = create_environment("onnxruntime==1.19.*", root / "old", old_python)
    return oldest, create_environment("onnxruntime", root / "new")


def count_unfolded_nodes(path: Path) -> int:
    graph = onnx.load(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    return sum(set(node.input) <= constants for node in graph.node)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=Path)
@click.option("--data", help="Real inputs. By default they are noise.")
@click.option("--old-python", default="python3.12", help="One that onnxruntime 1.19 has a build for.")
def main(files: tuple[Path, ...], data: str | None, old_python: str) -> None:
    rows, targets = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        oldest, newest = install_runtimes(root, old_python)
        runtimes = {
            "oldest": [oldest, "-c", PYTHON],
            "newest": [newest, "-c", PYTHON],
            "web": ["node", "-e", NODE],
            "no VNNI": ["valgrind", "--quiet", "--tool=none", newest, "-c", PYTHON],
        }
        for file in files:
            onnx.checker.check_model(file, full_check=True)
            session = Session(file)
            (x,) = (
                open_data_for_session(session, data).read_head(5).inputs if data else make_random_inputs(session, 5, 64)
            )
            for name, command in runtimes.items():
                directory = Path(tempfile.mkdtemp(dir=root))
                shutil.copy(file, directory / "model.onnx")
                x.tofile(directory / "x.bin")
                version = run_command([*command, json.dumps([x.shape, BATCHES])], directory).strip()
                pairs = [
                    (np.fromfile(directory / f"y{n}.bin", "float32"), session([x[:n]])[0].ravel()) for n in BATCHES
                ]
                error = max(np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs)
                unfolded_count = count_unfolded_nodes(directory / "loaded.onnx") if name != "web" else "not seen"
                rows.append([file.name, f"{name} ({version})", f"{error:.3%}", unfolded_count])
                # WebAssembly's kernels break some ties the other way, which 8-bit activations then amplify.
                allowed = 0.03 if name == "web" else 0.01
                targets[f"{file.name} on {name}: within {allowed:.0%}"] = error <= allowed
                if name != "web":
                    targets[f"{file.name} on {name}: decoders folded"] = not unfolded_count
    print_table(["File", "Runtime", "Outputs differ by", "Unfolded nodes"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
