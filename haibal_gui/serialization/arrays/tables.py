"""Parser for numeric text tables as spreadsheets, numpy, pandas and LabVIEW write them.

Every plausible interpretation is parsed. If there are several, only the caller's expected shape
selects one.
"""

import csv
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import Array, Shape

_CONTENT_PATTERN = re.compile(r'[^\s,;"]')
_PAGE_INDEX_PATTERN = re.compile(r'\s*"?\[(\d{1,18}(?:, ?\d{1,18})*), ?0, ?0\]"?[\s,;]*')
NUMBER_PATTERN = re.compile(
    r"[-+]?(?:(?:\d+(?:\.\d*|,\d+)?|[.,]\d+)(?:e[-+]?\d+)?|inf|infinity|nan)", re.I | re.A
)
# A cell like this is a value, even a mistyped or missing one, so its line is not a header.
VALUE_PATTERN = re.compile(
    r"\W*\d.*|[-+]?(?:inf|infinity|nan)\b.*|#?n/?a|null|none|#.*[!?]|-+", re.I
)
# Digits that make sense only after a decimal comma: the 05 of 1,05 and the 25E-3 of 1,25E-3.
_DECIMAL_COMMA_PATTERN = re.compile(r"\d,(?:0\d|\d\d+e)", re.I)
_INTEGER_PATTERN = re.compile(r"([-+]?\d{1,20})(?:[.,]0*)?", re.A)
FLOAT64_INTEGER_LIMIT = 2**53  # From this magnitude on, float64 rounds some integers.
THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class _TableLine(NamedTuple):
    number: int
    text: str


class TableInterpretation(NamedTuple):
    """One way to parse a table, with a description for the ambiguity error."""

    values: Array
    description: str
    # An unlikely interpretation is used only if it alone matches the expected shape.
    is_likely: bool = True
    has_numeric_header: bool = False

    @property
    def shapes(self) -> list[Shape]:
        """The possible shapes, default first: a row or column is also a vector, and a cell a
        scalar.
        """
        shape, size = self.values.shape, self.values.size
        if len(shape) > 2 or 1 not in shape:
            return [shape]
        return [(size,), shape, ()] if size == 1 else [(size,), shape]


class _TableParseError(Exception):
    def __init__(self, line_number: _TableLine, message: str) -> None:
        super().__init__(f"line {line_number.number}: {message}")
        self.line_number = line_number.number


def parse_table(
    text: str, expected_shape: Sequence[int] | None = None, *, source: str = "The table"
) -> Array:
    """Parse `text`. A single row or column is a vector unless `expected_shape` says otherwise.

    The dtype is float64, or a 64-bit integer type if float64 would round a table of integers. A
    table that cannot have `expected_shape` is returned unchanged, for the caller to diagnose.
    """
    interpretations = parse_interpretations(text, source)
    expected = None if expected_shape is None else tuple(expected_shape)
    matching = [
        interpretation for interpretation in interpretations if expected in interpretation.shapes
    ]
    first, *alternatives = matching or [
        interpretation for interpretation in interpretations if interpretation.is_likely
    ]
    if alternatives:
        raise FileError(
            f"{source} is ambiguous: it is {first.shapes[0]} if {first.description}, and "
            f"{alternatives[0].shapes[0]} if {alternatives[0].description}. "
            "Write every number with a decimal point, and give any header in words."
        )
    return first.values.reshape(expected if matching and expected is not None else first.shapes[0])


def check_missing_rows(text: str, column_count: int, source: str) -> None:
    """Reject an empty row that may be a missing sample, which `parse_interpretations` skips as a
    spacer.

    That is a row of empty cells, or a blank line between the values of a single column.
    """
    has_data, blank_line_number, empty_line_number = False, None, None
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if _CONTENT_PATTERN.search(line):
            if line.startswith("# "):
                continue
            if _is_header(line):  # Empty rows above the header are spacers.
                empty_line_number = empty_line_number if has_data else None
            else:
                has_data, empty_line_number = True, empty_line_number or blank_line_number
        elif line.strip(" "):
            empty_line_number = empty_line_number or number
        elif has_data and column_count == 1:
            blank_line_number = blank_line_number or number
    if empty_line_number:
        raise FileError(
            f"{source}, line {empty_line_number}: the row is empty. "
            "Write nan for each missing value, or delete the line."
        )


def parse_interpretations(text: str, source: str) -> list[TableInterpretation]:
    """Return every interpretation of `text`. Raise FileError if there is none."""
    plain = text.removeprefix("\ufeff").replace("\u2212", "-")
    lines = [
        _TableLine(number, line.rstrip())
        for number, line in enumerate(plain.splitlines(), 1)
        if _CONTENT_PATTERN.search(line) and not line.startswith("# ")
    ]
    start = next((i for i, line in enumerate(lines) if not _is_header(line.text)), None)
    if start is None:
        raise FileError(
            f"{source} contains no numbers. Give rows of numbers, with tabs between them."
        )
    header_line, data_lines = lines[start - 1] if start else None, lines[start:]
    interpretations: list[TableInterpretation] = []
    failures: list[_TableParseError] = []
    for separator in _detect_separators(header_line, data_lines):
        try:
            candidates = list(_iter_interpretations(header_line, data_lines, separator))
        except _TableParseError as failure:
            failures.append(failure)
            continue
        if not (interpretations and interpretations[0].values.shape == candidates[0].values.shape):
            interpretations += candidates
    if not interpretations:
        raise FileError(f"{source}, {max(failures, key=lambda failure: failure.line_number)}")
    return interpretations


def _is_header(line: str) -> bool:
    return not any(VALUE_PATTERN.fullmatch(cell.strip(' "')) for cell in re.split("[\t;,]", line))


def _detect_separators(header_line: _TableLine | None, data_lines: list[_TableLine]) -> list[str]:
    """Return the candidate separators. Unlike a tab or semicolon, a comma may be a decimal mark."""
    rows = [line.text for line in data_lines if not _PAGE_INDEX_PATTERN.fullmatch(line.text)]
    for separator in "\t;":
        if any(separator in row for row in rows):
            return [separator]
    if (
        header_line.text.startswith(",") if header_line else rows[:1] == [",0"]
    ):  # pandas' empty corner.
        return [","]
    return [",", " "] if any("," in row for row in rows) else [" "]


def _iter_interpretations(
    header_line: _TableLine | None, data_lines: list[_TableLine], separator: str
) -> Iterator[TableInterpretation]:
    """Yield the interpretations for `separator`."""
    first_line, comma_role = (
        data_lines[0],
        "separate the cells" if separator == "," else "are decimal marks",
    )
    description = f"the commas from line {first_line.number} on {comma_role}"
    if _PAGE_INDEX_PATTERN.fullmatch(first_line.text):
        yield TableInterpretation(_parse_pages(data_lines, separator), description)
        return
    first_cells = _split_trimmed_cells(first_line, separator)
    if (
        header_line is None
        and len(data_lines) > 1
        and first_cells[:1] == [""]
        and _is_integer_range(first_cells[1:], 0)
    ):
        header_line, data_lines = first_line, data_lines[1:]
    names = _split_trimmed_cells(header_line, separator) if header_line else []
    # A header with an empty corner, as pandas writes it, marks a column of row labels.
    cells = _split_cells(data_lines[0], separator)
    is_aligned = header_line is not None and len(_split_cells(header_line, separator)) == len(cells)
    has_row_labels = names[:1] == [""] and (
        is_aligned or len(names) == len(_split_trimmed_cells(data_lines[0], separator))
    )
    if is_aligned:
        for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            if name and not cell:
                raise _TableParseError(data_lines[0], f"cell {column} is empty. Enter a number.")
    values = _parse_rows(data_lines, separator, has_row_labels)
    if (
        header_line
        or len(data_lines) == 1
        or not (_is_integer_range(first_cells, 0) or _is_integer_range(first_cells, 1))
    ):
        yield TableInterpretation(values, description)
        return
    yield TableInterpretation(values, f"line {first_line.number} contains values")
    # Integers above fractions look like a header; 1, 2 above 3, 4 does not.
    is_likely = bool((values != np.trunc(values)).any()) and (
        first_cells[0] == "0" or len(first_cells) > 2
    )
    if is_likely or first_cells[0] == "0":
        yield TableInterpretation(
            values[1:], f"line {first_line.number} numbers the columns", is_likely, True
        )


def _is_integer_range(cells: list[str], start: int) -> bool:
    """Return whether `cells` are consecutive integers from `start`."""
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _split_cells(line: _TableLine, separator: str) -> list[str]:
    text = line.text.lstrip() if separator == " " else line.text
    try:
        row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise _TableParseError(
            line, "a cell is far too long. Put tabs between the numbers."
        ) from error
    return [cell.strip() for cell in row]


def _split_trimmed_cells(line: _TableLine, separator: str) -> list[str]:
    cells = _split_cells(line, separator)
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_rows(lines: list[_TableLine], separator: str, has_row_labels: bool = False) -> Array:
    first = _split_trimmed_cells(lines[0], separator)
    # Leading columns that are empty in every row are a margin, not missing values.
    margin = next((i for i, cell in enumerate(first) if cell and i >= has_row_labels), 0)
    values, marks = array("d"), set[str]()
    for line in lines:
        cells = _split_trimmed_cells(line, separator)
        if any(cells[has_row_labels:margin]):
            raise _TableParseError(lines[0], "a cell at the start is empty. Fill it in.")
        if len(cells) != len(first):
            raise _TableParseError(
                line,
                f"it has {len(cells)} cells, but line {lines[0].number} has {len(first)}. "
                "Make all rows the same length.",
            )
        cells = cells[margin:]
        _check_numbers(line, cells, margin)
        joined = " ".join(cells)
        marks.update(mark for mark in ".," if mark in joined)
        if len(marks) > 1:
            raise _TableParseError(
                line,
                "numbers with points and with commas are mixed. "
                "Use one decimal mark, and no thousands separators.",
            )
        if separator == "," and not marks and _DECIMAL_COMMA_PATTERN.search(line.text):
            raise _TableParseError(
                line, "commas seem to be both decimal marks and separators. Save it with tabs."
            )
        values.extend(map(float, joined.replace(",", ".").split()))
    if marks == {","}:
        _check_not_thousands(lines, separator)
    numbers: Array = np.frombuffer(values)
    if (np.abs(numbers) >= FLOAT64_INTEGER_LIMIT).any():
        integers = _parse_integers(
            c for line in lines for c in _split_trimmed_cells(line, separator)[margin:]
        )
        numbers = numbers if integers is None else integers
    return numbers.reshape(len(lines), -1)


def _parse_integers(cells: Iterable[str]) -> Array | None:
    """Return `cells` as int64 or uint64, or None if neither type holds them all."""
    integers = []
    for cell in cells:
        if not (match := _INTEGER_PATTERN.fullmatch(cell)):
            return None
        integers.append(int(match[1]))
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= min(integers) and max(integers) <= np.iinfo(dtype).max:
            return np.array(integers, dtype)
    return None


def _check_not_thousands(lines: list[_TableLine], separator: str) -> None:
    """Reject a table of integers in which every comma could be a thousands separator."""
    example, has_integer = None, False
    for line in lines:
        for cell in filter(None, _split_trimmed_cells(line, separator)):
            if "," not in cell:
                has_integer = True
            elif not THOUSANDS_PATTERN.fullmatch(cell):
                return
            else:
                example = example or (line, cell)
    if example and has_integer:
        raise _TableParseError(
            example[0],
            f"the comma in {example[1]} may mark decimals or thousands. "
            "Use a decimal point, and no thousands separators.",
        )


def _check_numbers(line: _TableLine, cells: list[str], margin: int) -> None:
    if all(map(NUMBER_PATTERN.fullmatch, cells)):
        return
    for column, cell in enumerate(cells, margin + 1):
        if not NUMBER_PATTERN.fullmatch(cell):
            content = f"contains {cell[:40]!r}" if cell else "is empty"
            raise _TableParseError(line, f"cell {column} {content}. Enter a number.")


def _parse_pages(data_lines: list[_TableLine], separator: str) -> Array:
    """Parse LabVIEW's format for rank 3 or more, in which each 2D page follows its index."""
    pages: list[tuple[_TableLine, Shape, list[_TableLine]]] = []
    for line in data_lines:
        if page := _PAGE_INDEX_PATTERN.fullmatch(line.text):
            pages.append((line, tuple(map(int, page[1].split(","))), []))
        else:
            pages[-1][2].append(line)
    last, last_index, _ = pages[-1]
    leading, height = [index + 1 for index in last_index], len(pages[0][2])
    if len(leading) + 2 > limits.MAX_RANK:
        raise _TableParseError(last, f"the limit is {limits.MAX_RANK} axes. Save it with fewer.")
    if math.prod(leading) != len(pages):
        raise _TableParseError(
            last, f"this index does not fit the {len(pages)} pages found. Write every page once."
        )
    for (line, index, rows), expected in zip(pages, product(*map(range, leading)), strict=True):
        if index != expected:
            raise _TableParseError(
                line, f"page {[*expected, 0, 0]} belongs here. Put them in order."
            )
        if not rows or len(rows) != height:
            raise _TableParseError(
                line, f"this page has {len(rows)} rows. Give every page the same rows of numbers."
            )
    values = _parse_rows([row for _, _, rows in pages for row in rows], separator)
    return values.reshape(*leading, height, -1)
