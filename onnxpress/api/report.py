"""`compress --report`: gathers the options and the plots of one call, and writes its page."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from onnxpress.api.gates import draw_gates
from onnxpress.compressor.models.preparation import PreparedModel
from onnxpress.compressor.pruning.gate_analysis import find_gated_blocks
from onnxpress.compressor.runs.record import find_round
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.initialization import ModelArguments
from onnxpress.pipeline.output_files import OutputExtras
from onnxpress.pipeline.result import Result
from onnxpress.reports.html import format_command_line, render_report
from onnxpress.runtime.file_output import check_output_path, write_atomically
from onnxpress.runtime.progress import Progress
from onnxpress.runtime.temporary_files import create_temporary_directory

_RUN_PLOTS = {"The ticket": "accuracy.png", "Its training": "learning.png", "Its channels": "mask-distance.png"}


def check_report_path(path: Path, output: Path, inputs: Iterable[object]) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.resolve() == output.resolve():
        raise ValueError(f"the report needs a name of its own that ends in .html; got {path}")
    check_output_path(path, inputs)


def collect_plots(
    model_arguments: ModelArguments, prepared: PreparedModel, seed: int, progress: Progress
) -> dict[str, bytes]:
    """PNG plots by title: those of the run that the model comes from, and of its highway gates."""
    plots = {}
    if isinstance(model_arguments.model, str | Path) and Path(model_arguments.model).is_dir():
        files = {title: find_round(Path(model_arguments.model))[0].path / name for title, name in _RUN_PLOTS.items()}
        plots = {title: file.read_bytes() for title, file in files.items() if file.is_file()}
    if prepared.has_data and find_gated_blocks(prepared.graph):
        with create_temporary_directory() as directory:
            plots["Highway gates"] = draw_gates(prepared, directory / "gates.png", seed, progress).path.read_bytes()
    return plots


def write_report(
    path: Path,
    result: Result,
    model_arguments: ModelArguments,
    config: CompressionConfig,
    extras: OutputExtras,
    plots: Mapping[str, bytes],
) -> None:
    non_default = {name: x for name, x in asdict(config).items() if x != getattr(CompressionConfig(), name)}
    arguments = {
        **vars(model_arguments),
        **vars(model_arguments.inputs),
        **non_default,
        **asdict(extras),
        "time": config.time and f"{config.time:g}s",
        "metric": model_arguments.metric,
        "output": result.path,
    }
    del arguments["inputs"], arguments["uses_cache"]
    settings = asdict(config) | arguments | {"cache": model_arguments.uses_cache}
    command_line = format_command_line(arguments.pop("model"), arguments)
    write_atomically(render_report(result, command_line, settings, plots), path)
