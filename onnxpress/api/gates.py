"""`gates`: how much a highway network uses each of its layers."""

from pathlib import Path

from torch import nn

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.models.preparation import PreparedModel, prepare_model
from onnxpress.compressor.pruning.gate_analysis import analyze_gates
from onnxpress.compressor.runs.loading import ModelSource, open_model
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.results import Gates
from onnxpress.runtime.file_output import check_plot_path
from onnxpress.runtime.progress import Progress, ignore_progress


def gates(
    model: ModelSource,
    output: str | Path,
    *,
    data: DataSource,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    inputs: InputOptions | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Gates:
    """Draw each highway gate's mean activity, and the loss with each layer closed, on up to 512 samples.

    Without labels, the loss is the distance from the whole network's outputs. `output` is a `.png`, `.svg` or `.pdf`.
    """
    check_plot_path(Path(output))
    with fork_seeded_rng(seed):
        prepared = prepare_model(
            open_model(model, weights, source, trust_code, progress), data, inputs or InputOptions(), None, seed
        )
        return draw_gates(prepared, Path(output), seed, progress)


def draw_gates(prepared: PreparedModel, output: Path, seed: int, progress: Progress) -> Gates:
    from onnxpress.reports.plots import plot_gates  # matplotlib is slow to import, and `compress` seldom needs it.

    analysis = analyze_gates(prepared, seed, progress)
    measure = "loss" if analysis.has_labels else "distance from the whole network"
    result = Gates(output, analysis.sample_count, measure, analysis.loss, analysis.layers)
    plot_gates(result, analysis.unit_activity, output)
    return result
