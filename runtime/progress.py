"""The progress callback of long operations."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Receives a task's label, its completed count and its total count (0 if unknown)."""


def ignore_progress(task: str, completed: int, total: int) -> None:
    """The default `progress` callback."""
