"""Creating and saving matplotlib figures."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxpress.runtime.file_output import write_atomically


def create_figure(width: float = 7, height: float = 4.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    return figure, axes


def add_literal_legend(axes: Axes) -> None:
    """Add a legend without math parsing: labels hold user names, which may contain dollar signs."""
    for text in axes.legend().get_texts():
        text.set_parse_math(False)


def save_figure(figure: Figure, path: Path) -> Path:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(content.getvalue(), path)
    return path
