"""Compresses each of the ONNX package's backend test models that onnxruntime loads, without data.

Each must give a file whose outputs match the original's, or be refused with a `ValueError`.

python benchmarks/backend_models.py [--operators]
"""

import collections
import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
import onnx
from harness import print_table, report_targets
from onnx.backend.test.loader import load_model_tests

import onnxpress
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.messages import summarize_error

TOLERANCE = 0.05  # Of an output's largest value.


def list_models(includes_operators: bool) -> dict[str, tuple[onnx.ModelProto, list]]:
    """Each model, and the inputs that come with it."""
    root, models = Path(onnx.__file__).parent / "backend" / "test" / "data", {}
    for path in sorted(root.rglob("*.onnx")):
        files = sorted(path.parent.glob("test_data_set_0/input_*.pb"))
        models[str(path.relative_to(root))] = onnx.load(path), files
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node") if includes_operators else []
    return models | {case.name: (case.model, case.data_sets[0][0]) for case in cases}


def check_model(source: Path, inputs: list) -> str:
    try:
        reference = Session(source)
    except ValueError:
        return "not loaded by onnxruntime"
    try:
        session = Session(onnxpress.compress(source, source.with_name("small.onnx")).path)
    except ValueError as error:
        print(f"  refused: {error}")
        return "refused"
    arrays = [onnx.numpy_helper.to_array(onnx.load_tensor(x)) if isinstance(x, Path) else np.asarray(x) for x in inputs]
    arrays = arrays or [np.random.default_rng(0).normal(size=x.shape).astype(x.dtype) for x in reference.inputs]
    for actual, expected in zip(session(arrays), reference(arrays), strict=True):
        scale = np.abs(np.nan_to_num(1.0 * expected, posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE * scale, strict=True)
    return "right"


@click.command(help=__doc__)
@click.option("--operators", is_flag=True, help="Also the models that test one operator each.")
def main(operators: bool) -> None:
    outcomes = collections.Counter()
    for name, (model, inputs) in list_models(operators).items():
        with tempfile.TemporaryDirectory() as directory:
            print(name, flush=True)
            onnx.save(model, source := Path(directory, "model.onnx"))
            try:
                outcomes[check_model(source, inputs)] += 1
            except Exception as error:  # This is what the script counts.
                print(f"  FAILED: {type(error).__name__}: {summarize_error(error)}")
                outcomes["failed"] += 1
    print_table(["Outcome", "Models"], outcomes.items())
    report_targets({"a right file or a refusal for each": not outcomes["failed"]})


if __name__ == "__main__":
    main()
