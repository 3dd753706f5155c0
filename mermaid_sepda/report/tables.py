"""Tables of results, as CSV files and for a terminal."""

import csv
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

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
