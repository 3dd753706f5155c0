"""CSV tables in and out."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import InputError

Columns: TypeAlias = Mapping[str, Iterable[Any]]


def write_table(path: Path, columns: Columns) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> str:
        text = as_text(value, 6)
        return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(tuple("=+-@")) else text

    with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([columns, *(map(cell, row) for row in zip(*columns.values(), strict=True))])


def as_text(value: Any, digits: int = 3) -> str:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{float(f'{value:.{digits}g}'):g}"
    return str(value)


def aligned(columns: Columns) -> str:
    """The table for a terminal."""
    cells = [[name, *map(as_text, values)] for name, values in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True))


@dataclass(frozen=True)
class Table:
    """Rows by line number, under a header whose names are reduced to lower-case letters and digits."""

    path: Path
    header: list[str]
    rows: dict[int, list[str]]
    delimiter: str

    def texts(self, name: str) -> dict[int, str]:
        if self.header.count(name) != 1:
            raise InputError(f"{self.path} needs one column named {name}, and has {self.header.count(name)}.")
        column = self.header.index(name)
        for line, row in self.rows.items():
            if len(row) <= column or not row[column]:
                raise InputError(f"{self.path}, line {line}: {name} is missing.")
        return {line: row[column] for line, row in self.rows.items()}

    def numbers(self, name: str) -> dict[int, float]:
        texts, numbers = self.texts(name), {}
        # 1,234 alone could mean thousands, but no spreadsheet that writes semicolons means that.
        unmistakable = any("," in t and not re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", t) for t in texts.values())
        commas = any("," in text for text in texts.values()) and (self.delimiter == ";" or unmistakable)
        for line, text in texts.items():
            try:
                numbers[line] = float(
                    text.translate(str.maketrans(",.", ".,") if commas else {}).replace("\u2212", "-")
                )
            except ValueError:
                numbers[line] = math.nan
            if not math.isfinite(numbers[line]):
                example = "12,5" if commas else "12.5"
                raise InputError(f"{self.path}, line {line}: {name} is {text!r}, not a plain number like {example}.")
        return numbers


def read_table(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> Table:
    """The rows under the first line that `is_header` accepts, split at commas, semicolons or tabs."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = {line: [cell.strip() for cell in row] for line, row in enumerate(reader, 1)}
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
        for start, cells in rows.items():
            if is_header(header := [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]):
                body = {n: row for n, row in rows.items() if n > start and any(row) and row != cells}
                body = {n: row for n, row in body.items() if any(row[1:]) or not row[0].startswith(("#", "```"))}
                return _checked(Table(path, header, body, delimiter))
    raise InputError(f"{path} needs a header line with {expected}.")


def _checked(table: Table) -> Table:
    if not table.rows:
        raise InputError(f"{table.path} has no rows under its header.")
    named = max(i for i, name in enumerate(table.header) if name) + 1
    for line, row in table.rows.items():
        if any(row[named:]):
            raise InputError(f"{table.path}, line {line}: more cells than named columns. Is a decimal comma unquoted?")
    return table
