"""Tables as people and spreadsheets save them: text with any delimiter and encoding, or a workbook."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import InputError
from .cells import Ambiguous, as_dates, as_number, decimal_mark

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITERS = ",;\t|"
BLANKS = ("", "na", "n/a", "nan", "-")

Rows: TypeAlias = dict[int, list[Any]]  # by line number; a workbook's numbers and dates keep their type


@dataclass(frozen=True)
class Table:
    """Rows by line number, under a header whose names are reduced to lower-case letters and digits."""

    path: Path
    header: list[str]
    rows: Rows
    delimiter: str  # empty for a workbook

    def texts(self, name: str, optional: bool = False) -> dict[int, str]:
        """A column by line number. An empty cell is an error, unless the column is `optional`."""
        cells = self._cells(name, optional).items()
        return {line: f"{cell:.15g}" if isinstance(cell, float) else str(cell) for line, cell in cells}

    def numbers(self, name: str, limit: float = math.inf, optional: bool = False) -> dict[int, float]:
        """`limit` is the largest size that makes sense, which may settle what 1.096 means. Blanks become NaN."""
        cells = self._cells(name, optional)
        known = {line: cell for line, cell in cells.items() if not (optional and str(cell).lower() in BLANKS)}
        texts = {line: cell for line, cell in known.items() if isinstance(cell, str)}
        others = (cell for row in self.rows.values() for cell in row if isinstance(cell, str))
        try:
            mark = decimal_mark(texts, others, self.delimiter, limit)
        except Ambiguous as doubt:
            raise self._fault(doubt.line, name, doubt.advice) from None
        numbers = {line: as_number(cell, mark) for line, cell in known.items()}
        for line, number in numbers.items():
            if not math.isfinite(number):
                raise self._fault(line, name, f"not a plain number like 12{mark}5.")
        return dict.fromkeys(cells, math.nan) | numbers

    def dates(self, *names: str) -> list[dict[int, datetime]]:
        """Columns of dates, which all put the day and the month in one order."""
        cells = {(name, line): cell for name in names for line, cell in self._cells(name).items()}
        try:
            dates = as_dates(cells)
        except Ambiguous as doubt:
            raise self._fault(doubt.line[1], doubt.line[0], doubt.advice) from None
        return [{line: dates[name, line] for line in self.rows} for name in names]

    def _cells(self, name: str, optional: bool = False) -> dict[int, Any]:
        if self.header.count(name) != 1:
            raise InputError(f"{self.path} needs one column named {name}, and has {self.header.count(name)}.")
        column = self.header.index(name)
        cells = {line: row[column] if column < len(row) else "" for line, row in self.rows.items()}
        for line, cell in cells.items():
            if cell == "" and not optional:
                raise InputError(f"{self.path}, line {line}: {name} is missing.")
        return cells

    def _fault(self, line: int, name: str, advice: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {name} is {self.texts(name, True)[line]!r}, {advice}")


def column_name(heading: Any) -> str:
    return re.sub(r"[\W_]", "", str(heading).lower())


def read_text(path: Path) -> str:
    """From UTF-8, UTF-16 or Windows-1252, with any line ends."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark.")
    return io.StringIO(text, newline=None).read()


def read_table(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> Table:
    """The rows under the first line that `is_header` accepts, in a text file or in any one sheet of a workbook."""
    workbook, tables = path.suffix.lower() in WORKBOOKS, []
    for delimiter, cells in _sheets(path) if workbook else _splits(path):
        rows = {n: [c.strip() if isinstance(c, str) else c for c in row] for n, row in enumerate(cells, 1)}
        for start, names in rows.items():
            if is_header(header := list(map(column_name, names))):
                body = {n: row for n, row in rows.items() if n > start and row != names and _has_data(row)}
                tables.append(Table(path, header, body, delimiter))
                break
        if tables and not workbook:
            break
    if not tables:
        raise InputError(f"{path} needs a header line with {expected}.")
    if len(tables) > 1:
        raise InputError(f"{path} has {len(tables)} sheets with {expected}. Save the one to use in a file of its own.")
    return _checked(tables[0])


def _splits(path: Path) -> Iterator[tuple[str, list[list[Any]]]]:
    text = read_text(path)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            yield delimiter, list(reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}.") from error


def _sheets(path: Path) -> list[tuple[str, list[list[Any]]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # about merged cells
            book = CalamineWorkbook.from_filelike(file)
            return [("", book.get_sheet_by_name(name).to_python(skip_empty_area=False)) for name in book.sheet_names]
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from error


def _has_data(row: list[Any]) -> bool:
    """Not if it is empty, a comment, or a spreadsheet's sum of the rows above it."""
    texts = list(map(str, row))
    if texts and texts[0].lower().rstrip(":") in ("total", "sum"):
        return False
    return any(texts[1:]) or bool(texts and texts[0] and not texts[0].startswith(("#", "```")))


def _checked(table: Table) -> Table:
    if not table.rows:
        raise InputError(f"{table.path} has no rows under its header.")
    named = max(i for i, name in enumerate(table.header) if name) + 1
    for line, row in table.rows.items():
        if table.delimiter == "," and any(row[named:]):
            raise InputError(f"{table.path}, line {line}: more cells than named columns. Is a decimal comma unquoted?")
    return table
