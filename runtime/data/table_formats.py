"""Reads CSV, TSV, plain text, JSON Lines, Parquet and Excel files as rows of strings, however they were saved."""

import csv
import io
import itertools
import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxpress.runtime.messages import format_names, summarize_error
from onnxpress.runtime.validation import require_file

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xlsx")
MAX_TABLE_BYTES = 200 * 10**6  # A table is parsed in memory, at many times this size.
_MAX_CELL_COUNT = 10**8  # A compressed or sparse file can declare any number of cells.
_SEPARATORS = "\t;,|"
_SNIFF_ROW_COUNT = 200  # The separator and the header are detected from this many rows.
_MAX_TITLE_ROWS = 10  # A spreadsheet may have a few rows above the header.
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")

NESTED_CELL = "\0nested"  # Stands for a list, an object or bytes.

Rows = list[list[str]]


def read_rows(path: Path, sheet: str | None, known_names: Collection[str]) -> tuple[list[str] | None, Rows]:
    """The header, if there is one, and the other rows. `known_names` are lower-case names that mark a header."""
    _check_size(path, require_file(path).stat().st_size)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".parquet"):
        return _convert_records(path, parse_json_lines(path) if suffix == ".jsonl" else _read_parquet(path))
    if suffix == ".xlsx":
        rows = _strip_titles(_read_worksheet(path, sheet), known_names)
    else:
        rows = _parse_delimited(path, read_text(path), known_names)
    return (rows[0], rows[1:]) if rows and _has_header(rows, known_names) else (None, rows)


def are_numbers(cells: Iterable[str]) -> bool:
    return all(map(NUMBER_PATTERN.fullmatch, cells))


def _check_size(path: Path, byte_count: int = 0, cell_count: int = 0) -> None:
    for count, limit, unit in ((byte_count, MAX_TABLE_BYTES, "bytes"), (cell_count, _MAX_CELL_COUNT, "cells")):
        if count > limit:
            raise ValueError(f"{path} holds {count:,} {unit}, and the limit for a table is {limit:,}; give a part")


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, without a byte order mark and with every line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _format_cell(value: object) -> str:
    return "" if value is None else str(value).strip()


def _read_worksheet(path: Path, sheet: str | None) -> Rows:
    """The values that Excel last computed, from the named sheet or else the only visible one that has any."""
    import openpyxl  # Imported late, like pyarrow, since few commands need it.

    def read_sheet(worksheet: Any) -> Rows:
        worksheet.reset_dimensions()  # Some tools record wrong ones.
        rows, width = [], 0
        for values in filter(None, worksheet.iter_rows(values_only=True)):
            rows.append(list(map(_format_cell, values)))
            _check_size(path, cell_count=len(rows) * (width := max(width, len(values))))
        padded = [row + [""] * (width - len(row)) for row in rows]
        return list(map(list, zip(*filter(any, zip(*padded, strict=True)), strict=True)))

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            worksheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            selected = [x for x in worksheets if (x.title == sheet if sheet else x.sheet_state == "visible")]
            tables = [rows for rows in map(read_sheet, selected) if rows]
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError) as error:
        raise ValueError(f"cannot read {path} as an Excel workbook: {summarize_error(error)}") from error
    if len(tables) > 1 or not selected:
        names = [worksheet.title for worksheet in worksheets]
        raise ValueError(f"{path} has the sheets {format_names(names)}; name one, as in {path.name}:{names[0]}")
    return tables[0] if tables else []


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
            cell_count = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
            _check_size(path, sum(group.total_byte_size for group in groups), cell_count)
            return file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {summarize_error(error)}") from error


def parse_json_lines(path: Path) -> list[dict[str, Any]]:
    """One record per non-empty line. A value that is not an object is put under the key `text`."""
    records = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}: line {line_number} is not JSON") from error
    return [record if isinstance(record, dict) else {"text": record} for record in records]


def _convert_records(path: Path, records: Sequence[Mapping[str, Any]]) -> tuple[list[str], Rows]:
    """A column for every key of any record. A list of numbers gets one column per entry."""

    def flatten_record(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in record.items():
            if isinstance(value, list) and all(isinstance(x, int | float) for x in value):
                yield from ((f"{key.strip()}[{index}]", str(float(x))) for index, x in enumerate(value))
            elif isinstance(value, list | dict | bytes):  # Its representation must not pass for text.
                yield key.strip(), NESTED_CELL
            else:
                yield key.strip(), _format_cell(value)

    flattened = [dict(flatten_record(record)) for record in records]
    names = list(dict.fromkeys(itertools.chain(*flattened)))
    _check_size(path, cell_count=len(names) * len(records))
    return names, [[record.get(name, "") for name in names] for record in flattened if any(record.values())]


def _parse_delimited(path: Path, text: str, known_names: Collection[str]) -> Rows:
    """Split by the delimiter that gives the most rows of equal width. Rows above those are titles."""
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        return []
    is_plain_text = path.suffix.lower() == ".txt"
    head = lines[:_SNIFF_ROW_COUNT]
    row_counts = {
        delimiter: _count_consistent_rows(_strip_titles(_split_rows("\n".join(head), delimiter, False), known_names))
        for delimiter in ("\t" if is_plain_text else _SEPARATORS)
    }
    delimiter = max(row_counts, key=row_counts.__getitem__)
    header_index = next(
        (i for i, line in enumerate(lines[:_MAX_TITLE_ROWS]) if line.strip(' "').lower() in known_names), None
    )
    has_other_header = any({*line.lower().split(delimiter)[1:]} & {*known_names} for line in lines[:_MAX_TITLE_ROWS])
    if not has_other_header and (header_index is not None or row_counts[delimiter] < len(head) / 2):  # One column.
        quoted = None if is_plain_text else _split_rows("\n".join(lines[header_index:]), ",", strict=True)
        return (
            quoted if quoted and all(len(row) == 1 for row in quoted) else [[x.strip()] for x in lines[header_index:]]
        )
    rows = _strip_titles(_split_rows(text, delimiter, strict=True), known_names)
    if not rows or _count_consistent_rows(rows) < len(rows):
        if delimiter == "\t":  # Many tools write TSV without any quoting.
            rows = _strip_titles([[cell.strip() for cell in line.split("\t")] for line in lines], known_names)
        if not rows:
            raise ValueError(f"{path} has a quotation mark that is not closed, or a cell of over 131,072 characters")
        if ragged_row := next((row for row in rows if len(row) != len(rows[0])), None):
            raise ValueError(
                f"{path} has rows of {len(rows[0])} cells, but one of {len(ragged_row)}: "
                f"{delimiter.join(ragged_row)[:60]!r}"
            )
    return rows


def _split_rows(text: str, delimiter: str, strict: bool) -> Rows:
    """The non-empty rows, or no rows if the quoting is malformed."""
    try:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t")
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    except csv.Error:
        return []


def _strip_titles(rows: Rows, known_names: Collection[str]) -> Rows:
    """Drop empty rows, and leading rows that have fewer cells than the table, or text in only a few of them."""
    rows = [row for row in rows if any(row)]
    head = rows[:_MAX_TITLE_ROWS]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    min_filled_count = max((sum(map(bool, row)) for row in head if len(row) == width), default=0) - 1

    def starts_table(row: list[str]) -> bool:
        filled = [cell for cell in row if cell]
        if len(row) > 1 and (are_numbers(filled) or len(filled) > 1) and row[0].lower() in known_names:
            return True
        return len(row) == width and (are_numbers(filled) or (any(row[1:]) and len(filled) >= min_filled_count))

    start = next((index for index, row in enumerate(head) if starts_table(row)), 0)
    if len(rows) > start + 1 and not _has_known_name(rows[start], known_names):
        start = next((i for i, row in enumerate(head) if i > start and _is_known_header(row, known_names)), start)
    return rows[start:]


def _has_known_name(row: Sequence[str], known_names: Collection[str]) -> bool:
    return any(cell.lower() in known_names for cell in row)


def _is_known_header(row: Sequence[str], known_names: Collection[str]) -> bool:
    """One known name may be a value, such as the label `y`."""
    return len({cell.lower() for cell in row} & {*known_names}) >= min(2, len(row))


def _count_consistent_rows(rows: Rows) -> int:
    return sum(len(row) == len(rows[0]) > 1 for row in rows)


def _has_header(rows: Rows, known_names: Collection[str]) -> bool:
    """Whether the first row has a known name, a non-number above numbers, or the column numbers that pandas writes."""
    if len(rows[0]) > 2 and rows[0] == list(map(str, range(len(rows[0])))):
        return True
    return any(
        (name.lower() in known_names and name not in cells)
        or (name and not are_numbers([name]) and cells and are_numbers(cells))
        or (not name and cells[:2] == ["0", "1"])
        for name, *cells in zip(*rows[:_SNIFF_ROW_COUNT], strict=True)
    )
