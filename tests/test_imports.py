import ast
import graphlib
import re
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import onnxpress

ROOT = Path(__file__).parents[1]
PACKAGES = ("runtime", "compressor", "exporters")  # Each may import only those before it.
FORBIDDEN_LIBRARIES = {"runtime": {"torch"}, "compressor": {"onnx", "onnxruntime", "onnx_ir"}, "exporters": set()}
SOURCE_FILES = [path for name in (*PACKAGES, "onnxpress") for path in (ROOT / name).rglob("*.py")]


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("onnxpress",) * (parts[0] in PACKAGES) + parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in SOURCE_FILES}


def list_imports(module):
    """The modules that `module` imports anywhere, including inside functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("package", PACKAGES)
def test_package_imports_only_lower_packages(package):
    allowed = tuple(f"onnxpress.{name}." for name in PACKAGES[: PACKAGES.index(package) + 1])
    imports = {name for module in MODULES if module.startswith(allowed[-1]) for name in list_imports(module)}
    own = {name for name in imports if name.split(".")[0] in ("onnxpress", *PACKAGES)}
    assert own
    assert [name for name in own if not name.startswith(allowed)] == []
    assert not {name.split(".")[0] for name in imports} & FORBIDDEN_LIBRARIES[package]


def get_subpackage(module):
    return ".".join(module.split(".")[: 3 if module.removeprefix("onnxpress.").startswith(PACKAGES) else 2])


@pytest.mark.parametrize("get_group", [str, get_subpackage], ids=["modules", "subpackages"])
def test_imports_have_no_cycle(get_group):
    dependencies = defaultdict(set)
    for module in MODULES:
        imported = {get_group(name) for name in list_imports(module) if name in MODULES}
        dependencies[get_group(module)] |= imported - {get_group(module)}
    order = list(graphlib.TopologicalSorter(dependencies).static_order())  # Raises CycleError.
    assert order.index("onnxpress.runtime.metadata") < order.index("onnxpress.__main__")


def test_user_modules_may_share_the_names_of_the_subpackages(tmp_path):
    for name in PACKAGES:
        (tmp_path / f"{name}.py").write_text("WIDTH = 4")
    script = "import onnxpress, runtime, compressor, exporters; onnxpress.evaluate, onnxpress.Highway, onnxpress.unpack"
    script += "; print(runtime.WIDTH + compressor.WIDTH + exporters.WIDTH)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "12\n"


def test_wheel_holds_every_module_under_one_top_level_name(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    expected = [f"onnxpress/{path.relative_to(ROOT).as_posix().removeprefix('onnxpress/')}" for path in SOURCE_FILES]
    assert sorted(names) == sorted([*expected, "onnxpress/py.typed"])


def list_modules_after(*commands, directory=ROOT):
    calls = "".join(f"main({command.split()}, standalone_mode=False);" for command in commands)
    script = f"import sys; from onnxpress.cli.commands import main; {calls} print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=directory)
    return set(process.stdout.splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    assert not list_modules_after("--help", "compress --help") & {"torch", "numpy", "onnxruntime", "rich"}


def test_commands_on_finished_files_load_no_torch(compressed):
    commands = ["inspect small.onnx", "eval small.onnx --data data.npz", "bench small.onnx --seconds 0.01"]
    commands[-1] += " --plot bench.png --csv bench.csv"
    commands.append(f"plot {ROOT / 'tests/stored/format-1/run'} -o run.png")
    loaded = list_modules_after(*commands, "unpack small.onnx -o plain.onnx", directory=compressed[0])
    assert "onnxruntime" in loaded
    assert "torch" not in loaded


def test_torch_free_requirements_match_the_project():
    def read_requirements(name):
        return {line for line in (ROOT / name).read_text().splitlines() if not line.startswith(("#", "-r"))}

    full = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    without_torch = read_requirements("requirements-base.txt") | read_requirements("requirements-cpu.txt")
    assert without_torch < full
    torch_only = {re.match(r"[\w-]+", requirement)[0] for requirement in full - without_torch} - {"openpyxl", "pyarrow"}
    assert torch_only == {"filelock", "onnxscript", "safetensors", "scikit-learn", "torch", "torch-pruning"}


def test_public_names():
    functions = [
        "bench",
        "compress",
        "demo",
        "evaluate",
        "export",
        "gates",
        "inspect",
        "load",
        "plot",
        "serve",
        "sweep",
        "ticket",
        "train",
        "unpack",
    ]
    types = [
        "Accuracy",
        "Benchmark",
        "CheckFailed",
        "DirectoryInspection",
        "Diverged",
        "EarlyBird",
        "Estimate",
        "Gates",
        "GenerationTiming",
        "GoalNotMet",
        "Highway",
        "HighwayConv2d",
    ]
    types += [
        "InputOptions",
        "Inspection",
        "Result",
        "Round",
        "Serving",
        "Sweep",
        "Tickets",
        "Timing",
        "TrainOptions",
        "Training",
        "Unpacked",
    ]
    assert onnxpress.__all__ == types + functions
    assert [getattr(onnxpress, name).__name__ for name in onnxpress.__all__] == onnxpress.__all__
