import csv
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.runtime.benchmark.latency import Latency
from onnxpress.runtime.benchmark.memory import LoadCost
from onnxpress.runtime.inference.optimized_graph import count_file_bytes
from tests.fixtures.graphs import write_graph

TWO_INPUT_GRAPH = "(float[N,L] a, int64[N,L] b) => (float[N,L] y) { c = Cast <to = 1> (b) y = Add(a, c) }"


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """A file with two inputs in the working directory. Load cost is stubbed, to avoid subprocesses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "onnxpress.runtime.benchmark.runner.measure_load_cost", lambda session, shapes: LoadCost(1.0, 2, 3)
    )
    return write_graph(tmp_path / "m.onnx", TWO_INPUT_GRAPH)


def test_timing_reports_load_cost_and_operators(compressed):
    benchmark = onnxpress.bench(compressed[3].path, batches=[1, 4096], seconds=0.02)
    single, batched = benchmark.timings
    assert single.bytes == compressed[3].bytes and 0 < single.load_ms == batched.load_ms
    assert batched.peak_bytes > single.peak_bytes + 3e7 and single.peak_bytes >= single.load_peak_bytes
    assert single.nodes == {"cpu": sum(onnxpress.inspect(single.path).operators.values())}
    assert "QLinearConv" in batched.slowest and sum(batched.slowest.values()) <= 1
    assert benchmark.machine.versions["onnxruntime"] and benchmark.machine.cpu


def test_bench_has_a_row_for_every_combination(model_path):
    timings = onnxpress.bench(model_path, threads=[1, 2], batches=[1, 3], lengths=[4, 8], seconds=0.001).timings
    rows = [(t.threads, t.shapes["a"]) for t in timings]
    assert rows == [(threads, (batch, length)) for batch in (1, 3) for length in (4, 8) for threads in (1, 2)]
    result = CliRunner().invoke(main, "bench m.onnx --shape a=2x5,b=2x5 --shape 7,64 --seconds 0.001 --json")
    assert [t["shapes"]["b"] for t in json.loads(result.stdout)["timings"]] == [[2, 5], [7, 64]]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--max-size 1MB --max-p50 1000 --max-p99 1000", 0, "rows/s"),
        ("--max-size 10", 3, "bytes, and the budget is 10"),
        ("--max-p99 0.00001", 3, "has a p99 of"),
        ("--shape c=1x2", 1, "not c of shape [1, 2]"),
        ("--batch 100000000", 1, "the limit is"),
        ("--csv m.onnx", 1, "also an input"),
        ("--provider cpu,abacus", 1, "no abacus provider"),
    ],
)
def test_budgets_and_errors_set_the_exit_code(model_path, options, code, message):
    result = CliRunner().invoke(main, f"bench m.onnx --seconds 0.001 {options}")
    assert result.exit_code == code and message in result.output


def test_file_name_stays_text_in_the_csv_and_the_plot(model_path):
    model_path.rename(name := "=1+$x^$.onnx")
    onnxpress.bench(name, seconds=0.001, csv="rows.csv", plot="rows.svg")
    (row,) = csv.DictReader(model_path.with_name("rows.csv").read_text().splitlines())
    assert row["file"] == f"'{name}" and float(row["p50_low_ms"]) <= float(row["p50_ms"]) <= float(row["p99_ms"])
    assert name in model_path.with_name("rows.svg").read_text()


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "tie"), (1.04, "tie"), (1.3, "slower"), (0.7, "faster")])
def test_verdict_requires_more_than_noise(model_path, factor, verdict):
    generator = np.random.default_rng(0)
    load = generator.uniform(1, 2, (8, 1))  # The machine's, which is the same for both in each round.
    first, second = (Latency.from_rounds(scale * load * generator.lognormal(0, 0.2, (8, 200))) for scale in (1, factor))
    (timing,) = onnxpress.bench(model_path, seconds=0.001).timings
    assert replace(timing, speedup=second.estimate_speedup_over(first)).verdict == verdict
    low, high = first.intervals_ms["p50"]
    assert low < first.p50_ms < high and high - low > 0.1


def test_external_data_counts_toward_the_size(compressed, tmp_path):
    onnx.save(onnx.load(compressed[0] / "exact.onnx"), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    assert count_file_bytes(tmp_path / "m.onnx") == sum(file.stat().st_size for file in tmp_path.iterdir()) > 100_000
