"""What the numbers and dates in a table's cells mean. 1.096 and 01/02/2024 each have two readings."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from typing import Any, TypeVar

Key = TypeVar("Key")

SPELLING = str.maketrans("\N{MINUS SIGN}", "-", "'\N{RIGHT SINGLE QUOTATION MARK}")
SPACED = re.compile(r"(?<=\d)\s(?=\d{3}\b)")  # thousands, as in 1 096
OTHER = {".": ",", ",": "."}
USUAL = {",": ".", "\t": ".", "|": ".", "": ".", ";": ","}  # the decimal mark that goes with a delimiter


class Ambiguous(Exception):
    def __init__(self, line: Any, advice: str) -> None:
        self.line, self.advice = line, advice


def as_number(cell: Any, mark: str) -> float:
    """With `mark` before the decimals, and the other of point and comma between thousands. NaN if it is no number."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) and not isinstance(cell, bool) else math.nan
    text, thousands = SPACED.sub("", cell.translate(SPELLING)), OTHER[mark]
    whole = rf"(\d*|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d){whole}([{mark}]\d*)?([eE][+-]?\d+)?", text):
        return math.nan
    return float(text.replace(thousands, "").replace(mark, "."))


def decimal_mark(column: Mapping[int, str], table: Iterable[str], delimiter: str, limit: float) -> str:
    """The point or the comma, by the first of these that tells.

    The column's own cells; which reading stays within `limit`; the rest of the `table`, and whole numbers in the
    hundreds beside what would be thousands, if those two agree; and the delimiter, unless that would make thousands.
    """
    if marks := _unmistakable(column.values()):
        return marks[0]
    doubtful = [line for line, text in column.items() if "," in text or "." in text]
    if not doubtful:
        return "."
    found = "," if "," in column[doubtful[0]] else "."
    if any(abs(as_number(text, OTHER[found])) > limit for text in column.values()):
        return found
    signs = set(_unmistakable(table))
    signs = signs if len(signs) == 1 else set()
    if (delimiter, found) != (",", ".") and any(re.fullmatch(r"\d{3}", text) for text in column.values()):
        signs.add(OTHER[found])
    if len(signs) == 1:
        return signs.pop()
    if (not signs and found == USUAL[delimiter]) or math.isnan(as_number(column[doubtful[0]], found)):
        return found
    thousands, decimal = (as_number(column[doubtful[0]], mark) for mark in (OTHER[found], found))
    advice = f"Write {thousands:.0f}, or {column[doubtful[0]]}0 for the fraction."
    raise Ambiguous(doubtful[0], f"which may mean {thousands:.0f} or {decimal:g}. {advice}")


def _unmistakable(texts: Iterable[str]) -> list[str]:
    """The mark of each cell that is a number in one reading only."""
    readings = ([mark for mark in OTHER if math.isfinite(as_number(text, mark))] for text in texts)
    return [marks[0] for marks in readings if len(marks) == 1]


def as_dates(cells: Mapping[Key, Any]) -> dict[Key, datetime]:
    """Day or month first, as those dates show that can be read one way only. With points, it is the day."""
    readings = {key: _readings(key, cell) for key, cell in cells.items()}
    orders = {"day", "month"}
    for key, found in readings.items():
        if not (orders := orders & found.keys()):
            raise Ambiguous(key, "with the day and the month in another order than before. Write dates as 2024-01-31.")
    for key, found in readings.items():
        if len({found[order] for order in orders}) > 1:
            raise Ambiguous(key, "which may have the day or the month first. Write dates as 2024-01-31.")
    return {key: found[min(orders)] for key, found in readings.items()}


def _readings(key: Any, cell: Any) -> dict[str, datetime]:
    """The date for each order of day and month that it can have."""
    from dateutil.parser import parse

    if isinstance(cell, date):
        return dict.fromkeys(("day", "month"), cell if isinstance(cell, datetime) else datetime.combine(cell, time()))
    text = f"{cell:.15g}" if isinstance(cell, float) else str(cell)
    numeric = re.match(r"(\d\d?)([./-]) ?(\d\d?)\2 ?\d\d", text)
    try:
        day_first, month_first = (
            parse(text, default=datetime(year, month, month), dayfirst=first, ignoretz=True)
            for year, month, first in ((2000, 1, bool(numeric)), (2004, 3, False))
        )
    except (ValueError, OverflowError):
        raise Ambiguous(key, "not a date like 2024-01-31.") from None
    if not numeric:
        if day_first != month_first or re.fullmatch(r"\d{1,7}", text):  # the defaults filled in what it lacks
            raise Ambiguous(key, "not a whole date like 2024-01-31.")
        return {"day": day_first, "month": day_first}
    one, two = int(numeric[1]), int(numeric[3])
    found = {"day": day_first} if (day_first.day, day_first.month) == (one, two) else {}
    if numeric[2] != "." and (month_first.month, month_first.day) == (one, two):
        found["month"] = month_first
    return found
