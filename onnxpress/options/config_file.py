"""`--config`: a TOML file whose keys are a command's option names, as that command's defaults."""

import tomllib
from pathlib import Path
from typing import Any

import click

from onnxpress.options.parameter_types import CommaSeparated


def apply_config_file(context: click.Context, parameter: click.Parameter, path: str | None) -> None:
    if path is not None:
        try:
            context.default_map = read_config_file(Path(path), context.command)
        except (OSError, ValueError) as error:
            raise click.BadParameter(str(error), context, parameter) from error


def read_config_file(path: Path, command: click.Command) -> dict[str, Any]:
    """By parameter name, the values as they would be typed on the command line."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
    parameters = {_normalize_key(x.opts[-1]): x for x in command.params if x.expose_value}
    defaults = {}
    for key, value in document.items():
        if (parameter := parameters.get(_normalize_key(key))) is None:
            raise ValueError(f"{path} has the key {key}; the options are {', '.join(parameters)}")
        if parameter.name in defaults:
            raise ValueError(f"{path} sets {key} twice")
        defaults[str(parameter.name)] = _convert_value(value, parameter, f"{key} in {path}")
    return defaults


def _normalize_key(key: str) -> str:
    return key.lstrip("-").replace("-", "_").lower()


def _convert_value(value: Any, parameter: click.Parameter, label: str) -> str | list[str]:
    """click would truncate a float for an integer option, and take a boolean as a number, so it gets text."""
    takes_list = isinstance(parameter.type, CommaSeparated)

    def format_item(item: Any) -> str:
        if isinstance(item, dict) or (isinstance(item, list) and not takes_list):
            raise ValueError(f"{label} must be a string, a number or a boolean; got {item!r}")
        return ",".join(map(str, item)) if isinstance(item, list) else str(item)

    if not parameter.multiple:
        return format_item(value)
    is_single = not isinstance(value, list) or (takes_list and all(isinstance(x, int) for x in value))
    return [format_item(item) for item in ([value] if is_single else value)]
