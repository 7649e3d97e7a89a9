"""Install the last commit into an empty venv, from a wheel and from a git URL, and time `demo` and `--help`.

python benchmarks/install.py
"""

import statistics
import subprocess
import tempfile
import time
import venv
from pathlib import Path

from harness import print_table, report_targets

URL = f"git+{Path(__file__).resolve().parents[1].as_uri()}"


def time_command(command: list[object], directory: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    rows, targets = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        venv.create(directory / "venv", with_pip=True)
        pip, command = [directory / "venv/bin/pip", "--quiet"], directory / "venv/bin/onnxpress"
        time_command([*pip, "wheel", "--no-deps", URL], directory)
        for name, source in {"wheel": next(directory.glob("*.whl")), "git URL": URL}.items():
            time_command([*pip, "install", source], directory)
            demo = time_command([command, "demo", "-o", name], directory)
            usage = statistics.median(time_command([command, "--help"], directory) for _ in range(9))
            time_command([*pip, "uninstall", "--yes", "onnxpress"], directory)
            rows.append([name, f"{demo:.0f}", f"{usage:.2f}"])
            targets |= {f"{name}: demo in 60 s": demo <= 60, f"{name}: --help in 0.3 s": usage < 0.3}
    print_table(["Installed from", "demo, s", "--help, s"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
