"""The command line. Each command is a thin layer over the public function of the same name."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, get_args

import click

import onnxpress
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.training.options import (
    Control,
    Scope,
    TicketMethod,
    TrainOptions,
)
from onnxpress.options.definitions import (
    CALIBRATION_HELP,
    DATA_HELP,
    combine,
    compress_options,
    compression_options,
    device_option,
    eval_option,
    input_options,
    json_option,
    lossless_target_option,
    make_choice_option,
    make_model_options,
    make_optional_choice,
    method_option,
    metric_option,
    output_options,
    provider_option,
    seed_option,
    training_options,
)
from onnxpress.options.parameter_types import CommaSeparated, ProviderList, ShapeSpec


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120})
@click.version_option(onnxpress.__version__)
@click.option("--traceback", is_flag=True, help="Show where an error came from.")
def main(traceback: bool) -> None:
    """Turn a PyTorch or ONNX model into one small, fast .onnx file that stock onnxruntime opens."""


@main.command()
@click.option("-o", "--output", "folder", default="demo", metavar="DIR", help="Where to write.")
@combine(seed_option, device_option, json_option)
def demo(**options: Any) -> None:
    """Train a small network on handwritten digits, and compress it."""
    _run_command("demo", "show_result", **options)


@main.command()
@compress_options
def compress(**options: Any) -> None:
    """Write a small, fast .onnx file of MODEL by post-training quantization.

    MODEL is file.py:name, package.module:name, timm:NAME, hf:NAME, zoo:NAME, an .onnx file or a RUN directory.
    """
    _run_command("compress", "show_result", **options)


@main.command()
@combine(
    make_model_options("DIR", "The directory for the files and their plot.", CALIBRATION_HELP, needs_data=True),
    eval_option,
)
@click.option("--sizes", required=True, type=CommaSeparated(str, "3MB,5MB,8MB"), help="Such as 3MB,5MB,8MB.")
@combine(method_option, compression_options)
def sweep(**options: Any) -> None:
    """Write a file of MODEL at each size, and plot size against accuracy."""
    _run_command("sweep", "show_sweep", **options)


@main.command()
@combine(training_options, input_options, seed_option, device_option, json_option)
def train(**options: Any) -> None:
    """Train MODEL into a RUN directory. A zoo: model brings its own defaults."""
    _run_command("train", "show_training", **options)


@main.command()
@training_options
@make_choice_option(
    "--method", TicketMethod, "imp prunes weights over several rounds; early-bird removes channels within one."
)
@click.option(
    "--sparsity", type=float, help="The fraction to remove: by default 0.9 of the weights, or 0.5 of the channels."
)
@click.option("--rewind", metavar="0|500it|2ep|5%|lr", help="Where each round starts. By default 5%.")
@make_optional_choice(
    "--scope", Scope, "Whether weights compete across layers. By default global; for early-bird, layer."
)
@click.option("--rate", default=0.2, help="The fraction of the remaining weights that a round of imp removes.")
@click.option("--l1", default=1e-4, help="Early-Bird's L1 penalty on BatchNorm's scales.")
@click.option(
    "--control", "controls", type=click.Choice(get_args(Control)), multiple=True, help="Also train these controls."
)
@click.option("--control-every", default=1, help="Train controls only every so many rounds.")
@combine(input_options, seed_option, device_option, json_option)
def ticket(**options: Any) -> None:
    """Find and train a lottery ticket of MODEL, into a RUN directory."""
    _run_command("ticket", "show_training", **options)


@main.command()
@click.argument("runs", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="OUT.png", help="The plot to write: .png, .svg or .pdf.")
@json_option
def plot(runs: tuple[str, ...], **options: Any) -> None:
    """Draw the runs' accuracy against the weights remaining."""
    _run_command("plot", "show_plot", *runs, is_quick=True, **options)


@main.command()
@combine(
    make_model_options("OUT.png", "The plot to write: .png, .svg or .pdf.", "Typical inputs.", needs_data=True),
    input_options,
    seed_option,
    json_option,
)
def gates(**options: Any) -> None:
    """Draw how much a highway network uses each of its layers."""
    _run_command("gates", "show_gates", **options)


@main.command()
@click.argument("file")
@click.option("-o", "--output", required=True, metavar="PLAIN.onnx", help="The file or new directory to write.")
@json_option
def unpack(**options: Any) -> None:
    """Write a file with its weights decoded, for runtimes that do not fold constants."""
    _run_command("unpack", "show_unpacked", is_quick=True, **options)


@main.command()
@make_model_options("OUT.onnx", "The file to write, or a directory for a generative hf: model.", "Example inputs.")
@combine(input_options, output_options, lossless_target_option, seed_option, json_option)
def export(**options: Any) -> None:
    """Write MODEL as a lossless .onnx file."""
    _run_command("export", "show_result", **options)


@main.command()
@click.argument("file")
@json_option
def inspect(**options: Any) -> None:
    """Show a file's layers, and its size on disk and loaded."""
    _run_command("inspect", "show_inspection", is_quick=True, **options)


@main.command("eval")
@click.argument("file")
@click.option("--data", required=True, metavar="D", help=DATA_HELP)
@click.option("--against", metavar="OTHER.onnx", help="A file to compare with, such as the lossless export.")
@click.option("--samples", type=int, help="For a generative model: the maximum sample count. By default 128.")
@combine(metric_option, input_options, provider_option, json_option)
def evaluate(**options: Any) -> None:
    """Measure the accuracy of a file, or of a generative model's directory."""
    _run_command("evaluate", "show_accuracy", **options)


@main.command()
@click.argument("files", nargs=-1, required=True)
@click.option("--provider", "providers", type=ProviderList(), default="cpu", help="Such as cpu,cuda.")
@click.option(
    "--threads", type=CommaSeparated(int, "1,2"), help="Such as 1,2. By default, as many as this process may use."
)
@click.option(
    "--batch", "batches", type=CommaSeparated(int, "1,8"), help="Such as 1,8. By default 1, or a file's fixed size."
)
@click.option(
    "--length",
    "lengths",
    type=CommaSeparated(int, "16,128"),
    help="Sizes of other dynamic axes, or of a prompt. By default a file's own, or 64.",
)
@click.option(
    "--shape", "shapes", type=ShapeSpec(), multiple=True, help="1x3x224x224, or ids=1x16,mask=1x16. Repeatable."
)
@click.option("--data", metavar="D", help=f"Time its sample of median size, not random inputs. {DATA_HELP}")
@click.option("--seconds", default=2.0, help="How long to time each row.")
@click.option(
    "--max-p50", "max_p50_ms", type=float, metavar="MS", help="A latency budget. Exceeding a budget exits with 3."
)
@click.option("--max-p99", "max_p99_ms", type=float, metavar="MS", help="Likewise.")
@click.option("--max-size", metavar="SIZE", help="Likewise, such as 8MB.")
@click.option("--csv", metavar="OUT.csv", help="Also write the rows here.")
@click.option("--plot", metavar="OUT.png", help="Also plot them here: .png, .svg or .pdf.")
@json_option
def bench(files: tuple[str, ...], batches: tuple[int, ...] | None, **options: Any) -> None:
    """Time files, or generative models' directories, side by side."""
    if violations := _run_command("bench", "show_benchmark", *files, batches=batches or (), **options).over_budget:
        click.echo(f"{len(violations)} over budget.", err=True)
        sys.exit(3)


@main.command()
@click.argument("files", nargs=-1, required=True)
@provider_option
@click.option("--threads", type=int, help="For each model. By default, as many as this process may use.")
@click.option("--host", default="127.0.0.1", help="Where to listen; 0.0.0.0 is every interface.")
@click.option("--port", default=8000, help="0 takes any free one.")
@click.option("--api-key", metavar="KEY", help="Callers' bearer token. Better given as $ONNXPRESS_API_KEY.")
@click.option("--allow-host", "allow_hosts", multiple=True, help="A name that a proxy calls a loopback server by.")
@click.option("--max-batch", default=32, help="The maximum row count of a shared call.")
@click.option("--max-queue", default=128, help="The maximum queue length per model.")
@click.option("--max-body", default="64MB", help="The maximum request size, also after decompression.")
@click.option("--max-tensor", default=2**24, help="The maximum element count of an input tensor.")
@click.option("--max-length", type=int, help="The maximum size of a dynamic axis. By default 8,192 for token IDs.")
@click.option("--max-connections", default=960, help="The maximum number of open connections.")
@click.option("--drain-seconds", default=25.0, help="How long accepted requests may take after SIGTERM.")
@click.option(
    "--independent-rows", metavar="MODEL", multiple=True, help="Batch this model without an analysis of its graph."
)
@json_option
def serve(files: tuple[str, ...], api_key: str | None, as_json: bool, **options: Any) -> None:
    """Serve files over HTTP, by the Open Inference Protocol. A model's name is its file's stem."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # The server drains first, then passes the signal on.
    if api_key is None:  # click's `envvar` would treat an empty key as unset, and disable authentication.
        api_key = os.environ.get("ONNXPRESS_API_KEY")
    with _convert_errors():
        onnxpress.serve(
            *files, api_key=api_key, ready=lambda serving: _print_result(serving, "show_serving", as_json), **options
        )


def _run_command(
    function_name: str, printer_name: str, *arguments: Any, as_json: bool, is_quick: bool = False, **options: Any
) -> Any:
    """Call a public function, and print its result or its error. Unless `is_quick`, it gets a progress display."""
    from onnxpress.cli import console  # Imported late, to keep --help quick.

    with _convert_errors():
        for argument, kind in {"inputs": InputOptions, "options": TrainOptions}.items():
            if (names := {field.name for field in dataclasses.fields(kind)}) <= options.keys():
                options[argument] = kind(**{name: options.pop(name) for name in names})
        # Output that a user's model prints must not mix with the JSON.
        with contextlib.redirect_stdout(sys.stderr), console.display_progress() as progress:
            result = getattr(onnxpress, function_name)(
                *arguments, **options, **({} if is_quick else {"progress": progress})
            )
    if function_name not in ("train", "ticket") or os.environ.get("RANK", "0") == "0":
        _print_result(result, printer_name, as_json)
    return result


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if click.get_current_context().find_root().params["traceback"]:
            raise
        hint = ""
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            hint = "; this needs the full install, without --no-deps"
        raise click.ClickException(f"{error}{hint}") from error


def _print_result(result: Any, printer_name: str, as_json: bool) -> None:
    from onnxpress.cli import console

    if as_json:
        click.echo(json.dumps(result if dataclasses.is_dataclass(result) else {"path": result}, default=_to_json_value))
    else:
        getattr(console, printer_name)(result)


def _to_json_value(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return str(value)
    computed = [name for name in dir(type(value)) if isinstance(getattr(type(value), name), property)]
    return {name: getattr(value, name) for name in [*(f.name for f in dataclasses.fields(value) if f.repr), *computed]}
