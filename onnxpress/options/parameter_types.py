"""click parameter types for lists, shapes, axes, constants and providers."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import click


class CommaSeparated(click.ParamType):
    """A comma-separated list of `item_type`."""

    name = "list"

    def __init__(self, item_type: Any, example: str) -> None:
        self._item_type, self._example = item_type, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        try:
            return tuple(self._item_type(part) for part in str(value).split(","))
        except ValueError:
            self.fail(f"{value!r} is not a list such as {self._example}")


class ShapeSpec(click.ParamType):
    """The first input's shape, or shapes by their inputs' names."""

    name = "shape"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        def parse_sizes(text: str) -> tuple[int, ...]:
            if not re.fullmatch(r"[0-9]+([x,][0-9]+)*", text):
                self.fail(f"{value!r} is not a shape such as 1x3x224x224 or ids=1x16,mask=1x16")
            return tuple(map(int, re.split("[x,]", text)))

        if "=" not in value:
            return parse_sizes(value)
        return {name: parse_sizes(text) for name, _, text in (part.rpartition("=") for part in value.split(","))}


class ProviderList(click.ParamType):
    """Comma-separated providers. A comma that no provider's name follows belongs to an option's value."""

    name = "list"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[str]:
        if "=" not in value:
            return value.split(",")
        return re.split(r",(?=(?:[a-z]+|\w+ExecutionProvider)(?:$|,|:[\w.]+=))", value)


def parse_dynamic_axes(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for value in values:
        if not (match := re.fullmatch(r"(.+):(-?\d+=\w+(?:,-?\d+=\w+)*)", value.replace(" ", ""))):
            raise click.BadParameter(f"{value!r} is not an input and its axes, such as x:2=height,3=width")
        pairs = (part.split("=") for part in match[2].split(","))
        axes.setdefault(match[1], {}).update({int(axis): name for axis, name in pairs})
    return axes


def parse_constants(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> dict[str, object]:
    """Each value is a Python literal, or else a string."""
    constants: dict[str, object] = {}
    for name, separator, text in (value.partition("=") for value in values):
        if not (separator and name.isidentifier()):
            raise click.BadParameter(f"{name + separator + text!r} is not an argument and its value, such as steps=12")
        try:
            constants[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except ValueError, SyntaxError:
            constants[name] = text
    return constants
