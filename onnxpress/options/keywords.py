"""Gives `onnxpress.compress` the keyword `config`, by parsing that file as the command line does."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.options.definitions import compress_options


def accept_config_file[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Explicit keywords, and explicit fields of `inputs`, override the file's values."""

    @functools.wraps(function)
    def call_with_defaults(*arguments: P.args, **keywords: P.kwargs) -> R:
        if (path := keywords.get("config")) is None:
            return function(*arguments, **keywords)
        defaults = _parse_config_file(str(path))
        inputs = {field.name: defaults.pop(field.name) for field in fields(InputOptions) if field.name in defaults}
        inputs |= {name: x for name, x in vars(keywords.get("inputs") or InputOptions()).items() if x is not None}
        return function(*arguments, **defaults | keywords | {"inputs": InputOptions(**inputs)})  # type: ignore[arg-type]

    return call_with_defaults


def _parse_config_file(path: str) -> dict[str, Any]:
    command = click.command()(compress_options(lambda **_: None))
    try:
        context = command.make_context("compress", ["MODEL", "--output=OUT", f"--config={path}"])
    except click.ClickException as error:
        raise ValueError(error.format_message()) from error
    names = (
        name for name in context.params if context.get_parameter_source(name) is click.core.ParameterSource.DEFAULT_MAP
    )
    return {name: context.params[name] for name in names if name != "as_json"}
