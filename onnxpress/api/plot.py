"""`plot`: accuracy against the remaining weights, for one or more runs."""

from pathlib import Path

from onnxpress.compressor.runs.record import RunRecord
from onnxpress.reports.figures import create_figure, save_figure
from onnxpress.reports.plots import draw_accuracy
from onnxpress.runtime.file_output import check_plot_path


def plot(*runs: str | Path, output: str | Path) -> Path:
    """Draw accuracy against the weights remaining. Runs that differ only in their seed share a line and its band.

    Args:
        output: A `.png`, `.svg` or `.pdf` file.
    """
    if not runs:
        raise ValueError("plot needs at least one RUN directory")
    check_plot_path(Path(output))
    figure, axes = create_figure()
    draw_accuracy(axes, [RunRecord.open(Path(run)) for run in runs])
    return save_figure(figure, Path(output))
