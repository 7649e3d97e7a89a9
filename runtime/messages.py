"""Short forms of errors and name lists, for messages and report notes."""

from collections.abc import Sequence


def summarize_error(error: BaseException) -> str:
    """The first line of an exception's message, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """The first `max_count` names, comma-separated, followed by the number omitted."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
