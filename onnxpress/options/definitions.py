"""The options of `compress`, and those that several commands share."""

from collections.abc import Callable
from typing import Any, get_args

import click

from onnxpress.compressor.data.input_options import OutputKindOption
from onnxpress.compressor.training.options import (
    Augment,
    Optimizer,
    Precision,
    Schedule,
)
from onnxpress.exporters.targets.target import LosslessTargetName, TargetName
from onnxpress.options.config_file import apply_config_file
from onnxpress.options.parameter_types import CommaSeparated, parse_constants, parse_dynamic_axes
from onnxpress.pipeline.config import Activations, Method, Objective

Decorator = Callable[[Any], Any]
DATA_HELP = (
    "A directory of images, audio or .npz files; .npz, .npy, .csv, .tsv, .xlsx, .parquet, .jsonl, .txt or file.py:name."
)


def combine(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def make_choice_option(name: str, choices: Any, help: str) -> Decorator:
    return click.option(name, type=click.Choice(get_args(choices)), default=get_args(choices)[0], help=help)


def make_optional_choice(name: str, choices: Any, help: str) -> Decorator:
    return click.option(name, type=click.Choice(get_args(choices)), help=help)


def make_model_options(output: str, help: str, data_role: str, needs_data: bool = False) -> Decorator:
    return combine(
        click.argument("model"),
        click.option("-o", "--output", required=True, metavar=output, help=help),
        click.option(
            "--weights",
            metavar="FILE",
            help="A checkpoint: safetensors or a state dict. FILE:KEY picks one of several.",
        ),
        click.option("--source", metavar="SPEC", help="Where a RUN's model is now, such as file.py:name."),
        click.option("--trust-code", is_flag=True, help="Import the code that another person's RUN names."),
        click.option("--data", required=needs_data, metavar="D", help=f"{data_role} {DATA_HELP}"),
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Seeds every choice."
)
device_option = click.option(
    "--device", default="cpu", help="Where to calibrate and train: cpu, cuda, or auto for a GPU if there is one."
)
provider_option = click.option("--provider", default="cpu", help="An onnxruntime provider: cpu, cuda, ...")
input_options = combine(
    click.option(
        "--input-shape",
        "shape",
        type=CommaSeparated(int, "1,3,224,224"),
        multiple=True,
        help="Such as 1,3,224,224; once per input.",
    ),
    click.option(
        "--mean", type=CommaSeparated(float, "0.5,0.75"), help="Subtracted from pixels, once they are scaled to 0..1."
    ),
    click.option("--std", type=CommaSeparated(float, "0.5,0.75"), help="The divisor applied after --mean."),
    click.option("--classes", metavar="FILE", help="The model's class names, one on each line."),
    click.option("--tokenizer", metavar="NAME", help="For text: a Hugging Face tokenizer's name or directory."),
    click.option("--label-column", metavar="NAME", help="The column of a table that holds the labels."),
    click.option(
        "--text-columns", type=CommaSeparated(str, "query,text"), help="The column of text, or two for a pair."
    ),
    click.option("--ignore-columns", type=CommaSeparated(str, "date,source"), help="Columns to leave out."),
    click.option(
        "--dynamic-axes",
        metavar="x:2=height,3=width",
        multiple=True,
        callback=parse_dynamic_axes,
        help="An input's axes that may have any size. Repeatable.",
    ),
    click.option(
        "--constant",
        "constants",
        metavar="NAME=VALUE",
        multiple=True,
        callback=parse_constants,
        help="A fixed argument of forward. Repeatable.",
    ),
)
CALIBRATION_HELP = "Calibration data; labels are optional."
eval_option = click.option(
    "--eval", "eval_data", metavar="D", help="Data to report accuracy on. It changes nothing else."
)
metric_option = click.option(
    "--metric", metavar="file.py:name", help="Your own metric(outputs, labels) to report; higher is better."
)
output_options = combine(
    click.option(
        "--outputs",
        type=CommaSeparated(str, "logits,pred_boxes"),
        callback=lambda *x: x[2] or (),
        help="Those to keep.",
    ),
    make_optional_choice("--output-kind", OutputKindOption, "How outputs are compared with the original's."),
)
lossless_target_option = make_choice_option(
    "--target", LosslessTargetName, "portable allows standard ONNX operators only."
)
method_option = make_choice_option(
    "--method",
    Method,
    "Weight quantization: grid is uniform, pq product quantization, palette a scalar codebook and int8 the full "
    "8 bits. auto is grid, with transform coding where that is smaller.",
)
compression_options = combine(
    make_choice_option(
        "--activations", Activations, "Activation quantization. auto uses int8 where it is faster and loses little."
    ),
    make_choice_option(
        "--target", TargetName, "portable allows standard ONNX operators only; gpu computes in float16."
    ),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Layers to keep in float32. Repeatable."),
    click.option(
        "--float-activations", metavar="GLOB", multiple=True, help="Layers to keep off int8 kernels. Repeatable."
    ),
    click.option(
        "--cache/--no-cache", default=True, help="Keep results in your cache directory, to resume or reuse them."
    ),
    *(metric_option, input_options, output_options, seed_option, device_option, json_option),
)
compress_options = combine(
    make_model_options("OUT.onnx", "The file to write, or a directory for a generative hf: model.", CALIBRATION_HELP),
    eval_option,
    click.option("--size", help="The maximum file size, such as 8MB. With no goal, the result is near-lossless."),
    click.option("--speedup", type=float, help="The speed-up over float32 here. Uses structured pruning if needed."),
    click.option(
        "--max-drop", type=float, metavar="POINTS", help="The maximum drop in accuracy, or in --metric's units."
    ),
    click.option(
        "--time", metavar="10m", help="An approximate time budget. Less uses fewer samples; more searches longer."
    ),
    method_option,
    click.option(
        "--block",
        metavar="D|small|large",
        callback=lambda _, __, x: int(x) if x and x.isdecimal() else x,
        help="For pq: the block size, or the paper's settings.",
    ),
    click.option("--codewords", type=int, help="The maximum codebook size. With no --size, this fixes the rate."),
    make_optional_choice(
        "--objective",
        Objective,
        "For codebooks: output error with GPTQ compensation (feedback, the default) or without, or weight error.",
    ),
    click.option("--distil", type=float, metavar="EPOCHS", help="Epochs of distillation, with codes frozen."),
    click.option("--report", metavar="OUT.html", help="Also write an HTML report."),
    click.option("--baseline", is_flag=True, help="Also build onnxruntime's own int8, and report it."),
    click.option("--embed-preprocessing", is_flag=True, help="The file takes uint8 images (N, H, W, 3) of any size."),
    click.option("--save-tokenizer", is_flag=True, help="Also write OUT.tokenizer.json."),
    click.option(
        "--config",
        metavar="FILE.toml",
        is_eager=True,
        expose_value=False,
        callback=apply_config_file,
        help="Defaults for any of these options, as in `max_drop = 1`.",
    ),
    compression_options,
)
training_options = combine(
    make_model_options("RUN", "The directory to write, or to resume.", "Labelled training data.", needs_data=True),
    eval_option,
    click.option("--epochs", type=float, help="The schedule's length. By default 10, and at least 1,000 steps."),
    click.option("--steps", type=int, help="The same, in steps."),
    make_optional_choice("--optimizer", Optimizer, "By default adam."),
    click.option("--lr", type=float, help="By default 0.002 for adam and 0.05 for sgd."),
    click.option("--batch-size", type=int, help="By default 128, or less for little data."),
    make_optional_choice("--schedule", Schedule, "By default cosine."),
    click.option(
        "--milestones",
        type=CommaSeparated(float, "0.5,0.75"),
        help="Where the step schedule falls tenfold. By default 0.5,0.75.",
    ),
    click.option("--warmup", metavar="SPAN", help="Such as 500it or 2ep. By default 2%."),
    click.option("--momentum", type=float, help="For sgd. By default 0.9."),
    click.option("--weight-decay", type=float, help="By default 0.05 for adam and 0.0001 for sgd."),
    make_optional_choice("--augment", Augment, "For images. By default none."),
    make_optional_choice("--precision", Precision, "auto mixes in bfloat16 where that is faster."),
    click.option("--curve-points", type=int, help="How often the learning curve is measured. By default 10."),
)
