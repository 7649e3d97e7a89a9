"""`--report`: a result as one self-contained HTML page."""

import base64
import shlex
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from onnxpress.pipeline.result import Result
from onnxpress.reports.formatting import format_comparison_table, format_sample_note, format_size
from onnxpress.runtime.hardware import describe_machine
from onnxpress.runtime.metadata import LayerRecord
from onnxpress.runtime.metrics.output_kinds import find_headline_key, get_statistics
from onnxpress.version import __version__

_OPTION_NAMES = {"constants": "constant", "eval_data": "eval", "shape": "input-shape"}
_REPEATED_OPTIONS = ("shape", "exclude", "float_activations", "dynamic_axes", "constants")
_OBJECT_ARGUMENTS = ("model", "source", "data", "eval_data", "metric")
_LIBRARIES = ("torch", "onnx", "onnxscript", "timm", "transformers")
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h1 + p { font-size: 1.25rem; margin-top: .25rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #8884; text-align: right; overflow-wrap: normal }
tr > :first-child { text-align: left; overflow-wrap: anywhere }
meter { width: min(12rem, 20vw) } img { max-width: 100% }
pre { padding: 1rem; background: #8882; white-space: pre-wrap }
"""


def format_command_line(model: object, arguments: Mapping[str, object]) -> str:
    """The command line for these arguments of `compress`. A Python object appears as its argument's name."""

    def format_value(name: str, value: object) -> str:
        if isinstance(value, tuple | list) and (
            name.endswith(("columns", "outputs")) or all(isinstance(x, int | float) for x in value)
        ):
            return ",".join(map(str, value))
        return str(value) if isinstance(value, str | Path | int | float) else name.upper()

    tokens = ["onnxpress", "compress", format_value("model", model)]
    for name, value in arguments.items():
        if isinstance(value, Mapping) and name == "constants":
            value = [f"{key}={constant!r}" for key, constant in value.items()]
        elif isinstance(value, Mapping) and name == "dynamic_axes":
            value = [f"{key}:{','.join(f'{i}={n}' for i, n in axes.items())}" for key, axes in value.items()]
        is_repeated = (
            name in _REPEATED_OPTIONS and isinstance(value, Sequence) and not all(isinstance(x, int) for x in value)
        )
        for item in value if is_repeated else [value]:  # type: ignore[attr-defined]
            if item is not None and item is not False and not (isinstance(item, tuple | list) and not item):
                tokens.append(f"--{_OPTION_NAMES.get(name, name).replace('_', '-')}")
                tokens += [] if item is True else [format_value(name, item)]
    return shlex.join(tokens)


def render_report(
    result: Result, command_line: str, settings: Mapping[str, object], plots: Mapping[str, bytes]
) -> bytes:
    """`settings` are every option, defaults included. `plots` are PNG contents by title."""
    (headers, rows), machine = format_comparison_table(result), describe_machine()
    versions = {"onnxpress": __version__, **machine.versions, **{x: version(x) for x in _LIBRARIES if find_spec(x)}}
    environment = {"CPU": f"{machine.cpu}, {machine.cores} cores", "system": machine.system, **versions}
    name = escape(result.path.name)
    parts = [
        f"<p><strong>Warning: {escape(result.warning)}.</strong></p>" if result.warning else "",
        f"<h1>{name}</h1><p>{escape(_format_summary(result))}</p>",
        _render_table([*map(escape, headers)], ([*map(escape, row)] for row in rows)),
        f"<p>{format_sample_note(result.accuracy)}</p>" if result.accuracy else "",
        f"<ul>{''.join(f'<li>Note: {escape(note)}.</li>' for note in result.notes if note != result.warning)}</ul>",
        f"<h2>To repeat it</h2><pre>{escape(command_line)}</pre>",
        *(
            f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
            for title, png in plots.items()
        ),
        "<h2>Bits per weight</h2>",
        _render_table(
            ["layer", "form", "runs in", "weights", "size", "bits", ""], map(_format_layer_row, result.layers)
        ),
        "<h2>Configuration</h2>",
        _render_table(
            ["option", "value"], ([escape(key), escape(_format_setting(key, x))] for key, x in settings.items())
        ),
        "<h2>Machine and libraries</h2>",
        _render_table(["", ""], ([*map(escape, row)] for row in environment.items())),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    body = "\n".join(parts)
    return f'<!doctype html><html lang="en">{head}<title>{name}</title><style>{_STYLE}</style>{body}</html>'.encode()


def _format_setting(name: str, value: object) -> str:
    """A Python object appears as its argument's name."""
    if value is None or (isinstance(value, Sequence | Mapping) and not value):
        return "not set"
    if isinstance(value, str | Path | int | float):
        return str(value)
    return name.upper() if name in _OBJECT_ARGUMENTS else str(value)


def _format_summary(result: Result) -> str:
    speedup = result.original_latency_ms / result.latency_ms
    text = (
        f"{format_size(result.bytes)}: {result.bytes / result.original_bytes:.1%} of the size, "
        f"at {speedup:.1f}x the speed"
    )
    if not result.accuracy or len(result.accuracy.outputs) != 1:
        return f"{text}."
    (metrics,) = result.accuracy.outputs.values()
    if (key := find_headline_key(metrics)) is None:
        return f"{text}."
    if key == "drop" and metrics[key].value <= 0:
        return f"{text}, with no accuracy lost on these samples."
    return f"{text}, with {get_statistics(metrics)[key].headline.format(metrics[key].value)}."


def _format_layer_row(x: LayerRecord) -> list[str]:
    texts = x.name, x.form, x.arithmetic, f"{x.weights:,}", format_size(x.bytes), f"{x.bits_per_weight:.2f}"
    return [*map(escape, texts), f'<meter max="8" value="{x.bits_per_weight:.2f}"></meter>']


def _render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells must already be escaped."""
    lines = [f"<th>{'<th>'.join(headers)}", *(f"<td>{'<td>'.join(row)}" for row in rows)]
    return f"<table><tr>{'<tr>'.join(lines)}</table>"
