"""The commands' seconds, from a shell and from a Python that has run them once, on a small and a large model.

install.py times `demo`, and serving.py `serve`.

python benchmarks/commands.py MNIST.npz IMAGES
"""

import contextlib
import io
import shutil
import tempfile
import time
from pathlib import Path

import click
from harness import print_table, report_targets
from imagenet import run_onnxpress

from onnxpress.cli.commands import main as cli

SMALL, LARGE = "zoo:highway-4", "timm:resnet50.a1_in1k"
# For each command: its arguments for the small model, and for the large one if it is timed on that.
COMMANDS = {
    "train": (f"{SMALL} --data {{digits}} --steps 500 -o run", None),
    "ticket": (f"{SMALL} --data {{digits}} --steps 500 --method one-shot -o ticket", None),
    "plot": ("ticket -o plot.png", None),
    "gates": ("run --data {digits} -o gates.png", None),
    "export": ("run -o lossless.onnx", f"{LARGE} -o large-lossless.onnx"),
    "compress": ("run --data {digits} -o small.onnx", f"{LARGE} -o large.onnx"),
    "sweep": ("run --data {digits} --sizes 25KB,30KB,40KB -o sizes", None),
    "inspect": ("small.onnx", "large.onnx"),
    "unpack": ("small.onnx -o plain.onnx", "large.onnx -o plain.onnx"),
    "eval": ("small.onnx --data {digits}", "large.onnx --data {images} --against large-lossless.onnx"),
    "bench": ("small.onnx", "large.onnx"),
}
MAX_SMALL_SECONDS = 30


def time_shell_and_python(arguments: list[str], warm: bool) -> tuple[float, float]:
    def remove_run() -> None:
        if arguments[0] in ("train", "ticket"):
            shutil.rmtree(arguments[-1], ignore_errors=True)

    for _ in range(1 if warm else 2):
        remove_run()
        start_time = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            cli(arguments, standalone_mode=False)
        in_process = time.perf_counter() - start_time
    remove_run()
    return run_onnxpress(*arguments)[1], in_process


@click.command(help=__doc__)
@click.argument("digits", type=Path)
@click.argument("images", type=Path)
def main(digits: Path, images: Path) -> None:
    data, rows, targets = {"digits": digits.resolve(), "images": images.resolve()}, [], {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for command, lines in COMMANDS.items():
            calls = [[command, *(argument.format(**data) for argument in line.split())] for line in lines if line]
            seconds = [x for i, arguments in enumerate(calls) for x in time_shell_and_python(arguments, warm=i > 0)]
            rows.append([f"`{command}`", *(f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in seconds), "", ""][:5])
            targets[f"{command} on the small model in {MAX_SMALL_SECONDS} s"] = seconds[0] <= MAX_SMALL_SECONDS
    print_table(["Command", "Small, shell", "Small, Python", "Large, shell", "Large, Python"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
