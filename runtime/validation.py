"""Parsing and validation of user arguments."""

import math
import re
from decimal import Decimal
from pathlib import Path
from typing import get_args

_BYTES_PER_UNIT = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600}


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}")


def check_between(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low < value < high:
        bounds = f"above {low}" if high == math.inf else f"above {low} and below {high}"
        raise ValueError(f"{name} must be {bounds}; got {value}")


def parse_size(size: int | float | str) -> int:
    """Convert a number, or text such as `8MB` (10^6) or `512KiB` (2^10), to bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(size).lower())
    if (
        not match
        or match[2] not in _BYTES_PER_UNIT
        or not (byte_count := int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2]]))
    ):
        raise ValueError(f"a size is a number above zero with a unit, such as 8MB, 600KB or 4MiB; got {size!r}")
    return byte_count


def parse_time(time: float | str) -> float:
    """Convert a number, or text such as `90s`, `10m` or `1.5h`, to seconds."""
    if not isinstance(time, str):
        return float(time)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", time.lower())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        raise ValueError(f"a time is a number with a unit, such as 90s, 10m or 1.5h; got {time!r}")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def require_file(path: str | Path) -> Path:
    """Return `path`, or raise `FileNotFoundError` if it is missing or a directory."""
    if not Path(path).is_file():
        raise FileNotFoundError(
            f"{path} is a directory, not a file" if Path(path).is_dir() else f"{path} does not exist"
        )
    return Path(path)


class CheckFailed(RuntimeError):
    """A file would not behave as its model does, and was not written."""
