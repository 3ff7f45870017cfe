"""Stream a table with a header into memory-mapped columns of numbers or labels."""

import csv
import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haibal_gui.core.errors import FileError
from haibal_gui.runtime.training.data.dataset import Column, Dataset
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.tables import NUMBER_PATTERN, THOUSANDS_PATTERN, VALUE_PATTERN

_SEPARATORS = "\t;,| "  # In order of precedence: a comma may also be a decimal mark.
_SNIFFED_LINE_COUNT = 200
_CHUNK_CELL_COUNT = 2**19
_MAX_MIXED_LABEL_COUNT = 20  # A column of numbers and words with more values is not categorical.
_BOOLEANS = {"false": 0.0, "true": 1.0}
_DATE_PATTERN = re.compile(r"\d+([-/.:])\d+\1\d.*|\d+:\d\d.*")


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_table(path: Path) -> Dataset:
    with path.open("rb") as binary:
        encoding = json.detect_encoding(binary.read(4))
    # Escaping keeps labels distinct that are not valid in `encoding`.
    with path.open(encoding=encoding, errors="backslashreplace", newline="") as stream:
        head = list(islice(stream, _SNIFFED_LINE_COUNT))
        separator = max(_SEPARATORS, key=lambda candidate: _score_separator(head, candidate))
        header = _find_header(path, list(_iter_rows(head, separator)))
        parsers = [_ColumnParser(name) for name in header.cells]
        rows = (
            row
            for row in _iter_rows(chain(head, stream), separator)
            if row.line_number > header.line_number and row.cells != header.cells
        )
        values = _parse_rows(path, rows, parsers)
    columns: dict[str, Column] = {}
    for index, parser in enumerate(parsers):
        if parser.name in columns:
            raise FileError(f'{path} has two columns named "{parser.name}". Rename one of them.')
        if parser.name:  # An unnamed column is a margin, or the row index that pandas writes.
            columns[parser.name] = parser.build_column(values[:, index])
    return Dataset(path, columns, is_table=True)


def _iter_rows(lines: Iterable[str], separator: str) -> Iterator[_Row]:
    """Yield the rows that are not empty or comments, without their trailing empty cells."""
    lines = (line.lstrip(" ") if separator == " " else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith(("#", "\x1a"))):
            yield _Row(reader.line_num, cells)


def _get_modal_width(rows: Iterable[_Row]) -> tuple[int, int]:
    """Return the most frequent cell count above 1, and its frequency."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _score_separator(lines: list[str], separator: str) -> bool:
    """Return whether `separator` splits most of `lines`."""
    rows = list(_iter_rows(lines, separator))
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _find_header(path: Path, rows: list[_Row]) -> _Row:
    """Return the first row that is as wide as the data and names it. Rows above it are titles."""
    width, _ = _get_modal_width(rows)
    if not width:
        raise FileError(f"{path} is not an .npz file, or a table with at least two columns.")
    for index, row in enumerate(rows[:-1]):
        cells = [cell for cell in row.cells if cell]
        next_cells = [cell for cell in rows[index + 1].cells if cell]
        if len(cells) < max(len(next_cells) - 1, 2) and len(row.cells) <= len(next_cells):
            continue
        numbers = [cell for cell in cells if NUMBER_PATTERN.fullmatch(cell)]
        # pandas numbers the columns that have no name.
        is_numbered = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
        if len(row.cells) >= width and (not numbers or is_numbered):
            first, *others = row.cells
            return row._replace(cells=[first.removeprefix("# "), *others])
        if len(row.cells) >= width:
            break
    raise FileError(
        f"{path} has no header with {width} column names above its data. "
        "Name each column in the first row."
    )


def _parse_rows(path: Path, rows: Iterator[_Row], parsers: Sequence["_ColumnParser"]) -> Array:
    width, row_count = len(parsers), 0
    with tempfile.TemporaryFile() as file:
        while chunk := list(islice(rows, max(_CHUNK_CELL_COUNT // width, _SNIFFED_LINE_COUNT))):
            for line_number, cells in chunk:
                if len(cells) > width:
                    raise FileError(
                        f"{path}, line {line_number}: it has {len(cells)} cells, but the header "
                        f"has {width}. Quote the cells that contain the separator."
                    )
                cells += [""] * (width - len(cells))
            line_numbers = [row.line_number for row in chunk]
            columns = zip(parsers, zip(*(row.cells for row in chunk), strict=True), strict=True)
            parsed = [parser.parse_cells(cells, line_numbers) for parser, cells in columns]
            file.write(np.stack(parsed, axis=1).tobytes())
            row_count += len(chunk)
        if not row_count:
            raise FileError(f"{path} has a header but no rows.")
        file.flush()
        return np.memmap(file, np.float64, "r", shape=(row_count, width))


class _ColumnParser:
    """Converts the cells of one column. An invalid cell is an error only if the column is used."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_text: bool | None = None  # Decided by the first chunk.
        self._label_indices: dict[str, int] = {}
        self._error = ""
        self._decimal_marks: dict[str, tuple[int, str]] = {}  # The first cell with each mark.
        self._has_integer = self._has_certain_decimal_comma = False

    def parse_cells(self, cells: Sequence[str], line_numbers: Sequence[int]) -> Array:
        if self._is_text is None:
            self._is_text = _is_text_column(cells[:_SNIFFED_LINE_COUNT])
        if not self._is_text:
            with suppress(ValueError):
                values = np.array(cells, np.float64)
                if np.isfinite(values).all():
                    if index := next((n for n, cell in enumerate(cells, 1) if "." in cell), 0):
                        example = line_numbers[index - 1], cells[index - 1]
                        self._decimal_marks.setdefault(".", example)
                    return values
        parse_cell = self._parse_label if self._is_text else self._parse_number
        return np.fromiter(map(parse_cell, cells, line_numbers), np.float64)

    def build_column(self, values: Array) -> Column:
        if comma_example := self._decimal_marks.get(","):
            is_ambiguous = self._has_integer and not self._has_certain_decimal_comma
            if is_ambiguous or "." in self._decimal_marks:
                hint = "Use one decimal mark, and no thousands separators."
                self._record_error(comma_example[1], comma_example[0], hint)
        return Column(values, tuple(self._label_indices) if self._is_text else None, self._error)

    def _parse_label(self, cell: str, line_number: int) -> float:
        if not cell:
            self._record_error(cell, line_number, "Enter a label, or delete the row.")
        return self._label_indices.setdefault(cell, len(self._label_indices))

    def _parse_number(self, cell: str, line_number: int) -> float:
        text = cell.replace("\u2212", "-")
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        value = float(text.replace(",", ".")) if NUMBER_PATTERN.fullmatch(text) else math.nan
        if not math.isfinite(value):
            self._record_error(cell, line_number, "Enter a finite number, or delete the row.")
        elif mark := next((mark for mark in ".," if mark in text), ""):
            self._decimal_marks.setdefault(mark, (line_number, cell))
            self._has_certain_decimal_comma |= mark == "," and not THOUSANDS_PATTERN.fullmatch(text)
        else:
            self._has_integer = True
        return value

    def _record_error(self, cell: str, line_number: int, hint: str) -> None:
        content = f"contains {cell[:40]!r}" if cell else "is empty"
        self._error = self._error or f'line {line_number}: column "{self.name}" {content}. {hint}'


def _is_text_column(cells: Sequence[str]) -> bool:
    """Return whether `cells` are labels or dates, and not numbers of which some are invalid."""
    filled = [cell for cell in cells if cell]
    words = [
        cell
        for cell in filled
        if cell.lower() not in _BOOLEANS
        and (not VALUE_PATTERN.fullmatch(cell) or _DATE_PATTERN.fullmatch(cell))
    ]
    is_categorical = len(set(filled)) <= min(_MAX_MIXED_LABEL_COUNT, len(filled) // 2)
    has_number = any(NUMBER_PATTERN.fullmatch(x) or x.lower() in _BOOLEANS for x in filled)
    return 2 * len(words) > len(filled) or (is_categorical and (len(words) > 1 or not has_number))
