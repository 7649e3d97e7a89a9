"""Gives each column of a table its role: label, text, feature or row index. No column is dropped by guess."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxpress.runtime.data.dataset import LABEL_KEYS, Batch, Dataset, make_array_dataset
from onnxpress.runtime.data.labels import StringLabels
from onnxpress.runtime.data.table_formats import NESTED_CELL, NUMBER_PATTERN, are_numbers, read_rows
from onnxpress.runtime.messages import format_names

_TEXT_COLUMNS: tuple[tuple[str, ...], ...] = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    *(("query", name) for name in ("passage", "document", "text")),
    *(("question", name) for name in ("sentence", "passage", "context")),
    ("premise", "hypothesis"),
    ("text", "text_pair"),
    ("text",),
    ("sentence",),
)
_INDEX_COLUMNS = ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__")
_KNOWN_COLUMNS = {*LABEL_KEYS, *itertools.chain(*_TEXT_COLUMNS)}
_MISSING_LABELS = ("", "nan", "null", NESTED_CELL)
_MISSING_NUMBERS = ("na", "n/a", "none", "?", "-", "inf", "-inf", "infinity")  # Among names, these may be classes.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that are known by name, in any letter case.

    Attributes:
        features: The numeric columns that the model was trained or calibrated on, in its order.
    """

    label: str | None = None
    text: Sequence[str] = ()
    ignored: Sequence[str] = ()
    features: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """Columns of strings by lower-case name. Without a header, they are named `column 1` and so on.

    Attributes:
        columns: All but the labels, row indices and ignored columns.
    """

    path: Path
    columns: dict[str, Sequence[str]]
    labels: Sequence[str] | None
    roles: ColumnRoles
    has_header: bool

    @classmethod
    def open(cls, path: Path, roles: ColumnRoles | None = None, sheet: str | None = None) -> Table:
        roles = roles or ColumnRoles()
        text, ignored = ([name.strip().lower() for name in names] for names in (roles.text, roles.ignored))
        roles = replace(roles, label=roles.label and roles.label.strip().lower(), text=text, ignored=ignored)
        requested = [*filter(None, [roles.label]), *text]
        header, rows = read_rows(path, sheet, {*_KNOWN_COLUMNS, *requested, *ignored})
        if not rows:
            raise ValueError(f"{path} holds no samples")
        names = [name.lower() for name in header] if header else [f"column {i + 1}" for i in range(len(rows[0]))]
        named_columns = [
            (name, cells)
            for name, *cells in zip(names, *rows, strict=True)
            if any(cells)
            and name not in ignored
            and (name in (*requested, *roles.features) or not _is_row_index(name, cells))
        ]
        if len(columns := dict(named_columns)) < len(named_columns):
            duplicate = Counter(name for name, _ in named_columns).most_common(1)[0][0]
            raise ValueError(f"{path} has two columns named {duplicate}")
        if missing := [name for name in requested if name not in columns]:
            raise ValueError(f"{path} has no values under {missing[0]}; its columns are {format_names(list(columns))}")
        label = roles.label or _find_label_column(path, [name for name in columns if name not in text], roles.features)
        labels = _check_labels(path, columns.pop(label)) if label else None
        if not columns:
            raise ValueError(f"{path} holds no inputs beside its labels")
        return cls(path, dict(columns), labels, roles, header is not None)

    def get_text_columns(self) -> dict[str, Sequence[str]]:
        """The text column, or the two columns of a text pair."""
        known = next((names for names in _TEXT_COLUMNS if self.columns.keys() >= set(names)), None)
        names = self.roles.text or known or [name for name, cells in self.columns.items() if not are_numbers(cells)]
        if len(names) > 2 or not (self.roles.text or known or len(names) == 1):
            raise ValueError(
                f"cannot tell which of the columns {format_names(list(self.columns))} of {self.path} hold the text; "
                "name one or two with --text-columns"
            )
        if not self.roles.text and (others := [name for name in self.columns if name not in names]):
            raise ValueError(
                f"{self.path} has {format_names(others)} beside the text in {' and '.join(names)}; "
                "give each a role with --text-columns, --label-column or --ignore-columns"
            )
        for name in names:
            for cell, cause in (("", "no text"), (NESTED_CELL, "a list or an object, not text")):
                if cell in self.columns[name]:
                    raise ValueError(
                        f"{self.path}: sample {self.columns[name].index(cell) + 1} has, under {name}, {cause}"
                    )
        return {name: self.columns[name] for name in names}

    def to_numeric_dataset(self) -> Dataset:
        """A dataset of one float input: the model's `features` in their order, or else every column."""
        if self.roles.text:
            raise ValueError("--text-columns needs a model with a tokenizer; name one with --tokenizer")
        names = tuple(self.roles.features if self.roles.features and self.has_header else self.columns)
        if missing := [name for name in names if name not in self.columns]:
            raise ValueError(f"{self.path} has no values under {missing[0]}; the model takes {', '.join(names)}")
        x = self._parse_floats({name: self.columns[name] for name in names})
        dataset = replace(make_array_dataset((None,), Batch((x,))), columns=names if self.has_header else None)
        return self.attach_labels(dataset, names)

    def attach_labels(self, dataset: Dataset, input_columns: Collection[str]) -> Dataset:
        """Add the table's labels to a dataset built from `input_columns`, and note any other column."""
        if unused := [name for name in self.columns if name not in input_columns]:
            dataset = replace(dataset, notes=(f"the model does not take {format_names(unused)} of {self.path.name}",))
        if self.labels is None:
            return dataset
        if not are_numbers(self.labels):
            return replace(dataset, string_labels=StringLabels(self.path, self.labels))
        y = self._parse_floats({"label": self.labels})[:, 0]
        return dataset.with_labels(y.astype(np.int64) if (y == y.round()).all() else y)

    def _parse_floats(self, columns: Mapping[str, Sequence[str]]) -> np.ndarray:
        for name, cells in columns.items():
            if not are_numbers(cells):
                row, cell = next((i + 1, cell) for i, cell in enumerate(cells) if not NUMBER_PATTERN.fullmatch(cell))
                cause = f"{cell[:40]!r}, not a plain number" if cell else "no value"
                hint = "; text needs a --tokenizer, --label-column or --ignore-columns" if cell and row == 1 else ""
                raise ValueError(f"{self.path}: sample {row} has, under {name}, {cause}{hint}")
        all_cells = [*itertools.chain(*columns.values())]
        commas = [cell for cell in all_cells if "," in cell]
        if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in all_cells)):
            raise ValueError(
                f"{self.path}: the comma in {commas[0]} may mark thousands or decimals; write plain numbers"
            )
        return np.array([cell.replace(",", ".") for cell in all_cells], np.float64).reshape(len(columns), -1).T


def _is_row_index(name: str, cells: Sequence[str]) -> bool:
    """A column that is named like an index is a feature if its values repeat or are fractions."""
    if name not in _INDEX_COLUMNS or len(set(cells)) < len(cells):
        return False
    return not (are_numbers(cells) and any(float(cell.replace(",", ".")) % 1 for cell in cells))


def _find_label_column(path: Path, names: Collection[str], features: Collection[str]) -> str | None:
    """Beside `x` and either `z` or another label, `y` is a coordinate."""
    candidates = [name for name in names if name in LABEL_KEYS and name not in features]
    if "x" in names and ("z" in names or len(candidates) > 1):
        candidates = [name for name in candidates if name != "y"]
    if len(candidates) > 1:
        raise ValueError(f"{path} may have its labels under {' or '.join(candidates)}; name one with --label-column")
    return next(iter(candidates), None)


def _check_labels(path: Path, labels: Sequence[str]) -> Sequence[str]:
    present = [label for label in set(labels) if label.lower() not in _MISSING_LABELS + _MISSING_NUMBERS]
    markers = _MISSING_LABELS + (_MISSING_NUMBERS if present and are_numbers(present) else ())
    for index, label in enumerate(labels):
        if label.lower() in markers or _SPREADSHEET_ERROR.fullmatch(label):
            raise ValueError(f"{path}: sample {index + 1} has no label" + f", but {label!r}" * bool(label))
    return labels
