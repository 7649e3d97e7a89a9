"""`sweep`: one model at several sizes, from one sensitivity analysis."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

from torch import nn

from onnxpress.compressor.data.input_options import InputOptions, OutputKindOption
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.runs.loading import ModelSource
from onnxpress.exporters.targets.target import TargetName
from onnxpress.pipeline.config import Activations, CompressionConfig, GoalNotMet, Method, get_metric_name, to_patterns
from onnxpress.pipeline.initialization import ModelArguments, open_pipeline
from onnxpress.reports.plots import plot_sweep
from onnxpress.results import Sweep
from onnxpress.runtime.file_output import check_output_path, write_all_atomically
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.progress import Progress, ignore_progress
from onnxpress.runtime.validation import parse_size


def sweep(
    model: ModelSource,
    output: str | Path,
    *,
    sizes: Sequence[int | str],
    data: DataSource,
    eval_data: DataSource | None = None,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    method: Method = "auto",
    activations: Activations = "auto",
    exclude: str | Sequence[str] = (),
    float_activations: str | Sequence[str] = (),
    metric: MetricFunction | str | None = None,
    target: TargetName = "cpu",
    inputs: InputOptions | None = None,
    outputs: str | Sequence[str] = (),
    output_kind: OutputKindOption | None = None,
    seed: int = 0,
    device: str = "cpu",
    cache: bool = True,
    progress: Progress = ignore_progress,
) -> Sweep:
    """Write `sweep.png` and a file for each size, such as `5MB.onnx`, into the directory `output`.

    Each is the file that `compress` writes for that size; see there for the other arguments.

    Raises:
        GoalNotMet: No working file fits in any of the sizes.
    """
    start_time = perf_counter()
    directory = Path(output)
    paths = {parse_size(size): directory / f"{str(size).replace(' ', '')}.onnx" for size in sizes}
    if not paths or method == "int8":
        raise ValueError("--method int8 has one size only" if paths else "sweep needs at least one size")
    directory.mkdir(exist_ok=True)
    for path in paths.values():
        check_output_path(path, [model, weights, data, eval_data])
    model_arguments = ModelArguments(
        model,
        weights,
        source,
        data,
        eval_data,
        inputs or InputOptions(),
        output_kind,
        device,
        metric,
        trust_code,
        to_patterns(outputs) or (),
        cache,
    )
    config = CompressionConfig(
        max(paths),
        method,
        activations,
        target,
        seed,
        metric=get_metric_name(metric),
        exclude=to_patterns(exclude),
        float_activations=to_patterns(float_activations),
    )
    results, refused = [], {}
    with open_pipeline(model_arguments, config, start_time, progress) as (pipeline, test_data):
        for size, path in sorted(paths.items()):
            try:
                candidate = pipeline.compress(size)
            except GoalNotMet as error:
                refused[path.stem] = str(error)
                continue
            results.append(pipeline.evaluator.verify_and_measure(candidate, path, test_data, start_time))
            write_all_atomically(candidate.serialized.list_files(path))
            start_time = perf_counter()
    if not results:
        raise GoalNotMet([*refused.values()][-1])
    return Sweep(tuple(results), refused, plot_sweep(results, directory / "sweep.png"))
