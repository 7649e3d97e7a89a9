"""`compress` and `export`: load, trace, search, verify and report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from torch import nn

from onnxpress.api.report import check_report_path, collect_plots, write_report
from onnxpress.compressor.data.input_options import InputOptions, OutputKindOption
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.runs.loading import ModelSource
from onnxpress.exporters.targets.target import LosslessTargetName, TargetName
from onnxpress.generative.request import check_compress_options, is_generative_request, reject_file_options
from onnxpress.options.keywords import accept_config_file
from onnxpress.pipeline.config import Activations, CompressionConfig, Method, Objective, get_metric_name, to_patterns
from onnxpress.pipeline.initialization import ModelArguments, open_pipeline
from onnxpress.pipeline.output_files import OutputExtras, produce_files
from onnxpress.pipeline.result import Result
from onnxpress.runtime.file_output import check_output_path, write_all_atomically
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.progress import Progress, ignore_progress
from onnxpress.runtime.validation import check_choice, parse_size, parse_time

_TIME_OVERRUN_RATIO = 1.25  # Exceeding `time` by more than this ratio is noted in the result.


@accept_config_file
def compress(
    model: ModelSource,
    output: str | Path,
    *,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    size: int | str | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    metric: MetricFunction | str | None = None,
    time: float | str | None = None,
    method: Method = "auto",
    block: int | str | None = None,
    codewords: int | None = None,
    objective: Objective | None = None,
    distil: float | None = None,
    activations: Activations = "auto",
    exclude: str | Sequence[str] = (),
    float_activations: str | Sequence[str] = (),
    target: TargetName = "cpu",
    inputs: InputOptions | None = None,
    outputs: str | Sequence[str] = (),
    output_kind: OutputKindOption | None = None,
    seed: int = 0,
    device: str = "cpu",
    report: str | Path | None = None,
    baseline: bool = False,
    embed_preprocessing: bool = False,
    save_tokenizer: bool = False,
    cache: bool = True,
    config: str | Path | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Write a small, fast `.onnx` file of a model. The caller's model is not changed.

    Args:
        model: A module, an `.onnx` file, a RUN directory, or a spec: `file.py:name`, `package.module:name`,
            `timm:NAME`, `hf:NAME` or `zoo:NAME`.
        output: The file to write. It appears only once it has passed its checks. For a generative `hf:` model, a path
            that does not end in `.onnx` is a directory of graphs with a KV cache.
        data: Calibration data: typical inputs, with optional labels. Without it, weights are only quantized to 8 bits.
        eval_data: Data to report accuracy on. It has no effect on the file.
        weights: A checkpoint for the model that a spec names, or `path:key` for one of several in a file.
        source: For a RUN directory whose model's code has moved, or was given as a module: that code.
        trust_code: Import the code that a RUN directory names, although you have not trained it on this machine.
        size: The maximum file size in bytes, as a number or as text like `8MB`. With no size, the file is
            the smallest found that is near-lossless.
        speedup: How many times as fast as the float32 export the file must be here, on one sample. Blocks, heads,
            channels and resolution are pruned if int8 kernels are not enough.
        max_drop: The maximum accuracy drop in points, measured or estimated on a held-out split of `data`.
        metric: Your own measure, `metric(outputs, labels) -> float` with higher better, or its `file.py:name`. It is
            reported, and `max_drop` then counts in its units.
        time: The approximate time budget, in seconds or as text like `10m`.
        method: `grid` is uniform quantization with a bit rate per layer, and `int8` the same at the full 8 bits. `pq`
            is product quantization, and `palette` a codebook of single weights. `auto` adds transform coding to `grid`.
        block: The number of weights in a codeword: a number, or the paper's `small` or `large`.
        codewords: The maximum codebook size. With no `size`, this fixes the rate and nothing is searched for.
        objective: What k-means minimizes: the output error with GPTQ error compensation (`feedback`) or without it
            (`outputs`, as in the paper), or the weight error (`weights`).
        distil: Epochs of distillation of scales, biases, codewords and bases.
        activations: `auto` uses int8 kernels where they are faster and cost little accuracy.
        exclude: Glob patterns of the layers to keep in float32.
        float_activations: Glob patterns of the layers to keep off int8 kernels. Their weights are still quantized.
        target: `cpu` may use onnxruntime's own operators, and `portable` only standard ones. `gpu` computes in
            float16, with operators that the CUDA provider has.
        inputs: Input shapes, dynamic axes, pixel scaling, class names and so on, where the model does not give them.
        outputs: The names of the outputs to keep. By default all, or for a Hugging Face task its useful ones.
        output_kind: How to compare the outputs, where neither the model nor labels tell.
        device: Where to calibrate: `cpu`, `cuda`, `cuda:1`, or `auto` for a GPU if there is one.
        report: An `.html` page to write about the result.
        baseline: Also build onnxruntime's best int8 of the model, and report it.
        embed_preprocessing: Resize, crop and normalize in the graph, which then takes uint8 images (N, H, W, C).
        save_tokenizer: Also write a text model's tokenizer, with the suffix `.tokenizer.json` in place of `.onnx`.
        cache: Keep results in the user's cache directory, so that a repeated call resumes. The file is the same.
        config: A TOML file with defaults for the other arguments, under the command line's option names.
        progress: Called with a task's label, its completed count and its total count (0 if unknown).

    Raises:
        GoalNotMet: No file meets the goal.
        CheckFailed: The file did not behave in onnxruntime as it should.
        ValueError, OSError: The model, data or options cannot be used; the message says why.
    """
    start_time = perf_counter()
    size = None if size is None else parse_size(size)
    seconds = None if time is None else parse_time(time)
    settings = CompressionConfig(
        size,
        method,
        activations,
        target,
        seed,
        speedup,
        block,
        codewords,
        objective,
        distil,
        max_drop,
        seconds,
        get_metric_name(metric),
        to_patterns(exclude),
        to_patterns(float_activations),
    )
    is_generative = is_generative_request(model, output)
    if not is_generative:
        check_output_path(Path(output), [model, weights, data, eval_data])
    if report:
        check_report_path(Path(report), Path(output), [model, weights, data, eval_data])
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
    extras = OutputExtras(baseline, embed_preprocessing, save_tokenizer)
    plots = {}
    if is_generative:
        check_compress_options(model_arguments, settings, extras)
        from onnxpress.generative.compress import compress_directory  # It imports transformers, which is optional.

        result = compress_directory(model_arguments, settings, Path(output), progress)
    else:
        with open_pipeline(model_arguments, settings, start_time, progress) as (pipeline, test_data):
            result, files = produce_files(pipeline, model_arguments, extras, Path(output), test_data, start_time)
            plots = collect_plots(model_arguments, pipeline.context.prepared, seed, progress) if report else {}
        if seconds and result.seconds > _TIME_OVERRUN_RATIO * seconds:
            note = f"the minimum work for this file took more than {seconds:g} s"
            result = replace(result, notes=(*result.notes, note))
        write_all_atomically(files)
    if report:
        write_report(Path(report), result, model_arguments, settings, extras, plots)
    return result


def export(
    model: ModelSource,
    output: str | Path,
    *,
    data: DataSource | None = None,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    inputs: InputOptions | None = None,
    outputs: str | Sequence[str] = (),
    output_kind: OutputKindOption | None = None,
    target: LosslessTargetName = "cpu",
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Result:
    """Write a lossless `.onnx` file. A pruned model is stored as masks and nonzero values, without dead channels.

    For a generative `hf:` model, an `output` that does not end in `.onnx` is a directory of graphs with a KV cache.
    `data` only gives example inputs; see `compress` for the rest.
    """
    check_choice("target", target, LosslessTargetName)
    if is_generative_request(model, output):
        options = {"data": data, "source": source, "outputs": outputs, "output_kind": output_kind}
        reject_file_options(options | vars(inputs or InputOptions()))
        from onnxpress.generative.export import export_directory  # It imports transformers, an optional dependency.

        return export_directory(str(model), Path(output), weights, target, seed, progress)
    start_time = perf_counter()
    check_output_path(Path(output), [model, weights, data])
    model_arguments = ModelArguments(
        model,
        weights,
        source,
        data,
        None,
        inputs or InputOptions(),
        output_kind,
        "cpu",
        None,
        trust_code,
        to_patterns(outputs) or (),
    )
    settings = CompressionConfig(target=target, seed=seed)
    with open_pipeline(model_arguments, settings, start_time, progress, is_lossless=True) as (pipeline, _):
        candidate = pipeline.export()
        result = pipeline.evaluator.verify_and_measure(candidate, Path(output), None, start_time)
    write_all_atomically(candidate.serialized.list_files(Path(output)))
    return result
