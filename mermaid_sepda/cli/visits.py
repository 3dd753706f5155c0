"""The table of `--pairs`: two visits of a person in each row, and the time between them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from ..errors import InputError
from ..report.reading_tables import Table, read_table

LONGEST = 150  # years
YEARS = {"years": 1.0, "months": 1 / 12, "weeks": 7 / 365.25, "days": 1 / 365.25}
UNITS = {"years": "years?|yrs?", "months": "months?|mos?", "weeks": "weeks?|wks?", "days": "days?"}
VISITS = ("baseline", "followup")
FILE = "(file|name|path|image|scan|mri)*"
SPAN = (  # the words that may stand beside the unit of an interval, so that "age (years)" is not taken for one
    "(interval|time|delay|gap|delta|dt|duration|elapsed|between|since|from|in|to|of|scans?|visits?"
    "|baseline|followup|mr)*"
)
EXPECTED = f"the columns baseline, followup and one of {', '.join(YEARS)}, or else baseline_date and followup_date"


@dataclass(frozen=True)
class Visits:
    baselines: list[Path]
    followups: list[Path]
    years: list[float]


def read_pairs(path: Path) -> Visits:
    """File names are relative to the table. The interval's column names its unit, or each visit has a date."""
    table = read_table(path, lambda names: all(named(names, FILE, visit) for visit in VISITS), EXPECTED)
    baselines, followups = (files_in(table, named(table.header, FILE, visit)) for visit in VISITS)
    (intervals, unit), seen = _intervals(table), set()
    for (line, interval), *pair in zip(intervals.items(), baselines, followups, strict=True):
        if not 0 < interval * YEARS[unit] < LONGEST:
            raise InputError(f"{path}, line {line}: {interval:g} {unit} is not a time between two visits.")
        if pair[0] == pair[1] or tuple(pair) in seen:
            raise InputError(f"{path}, line {line}: this pair repeats a file or an earlier line.")
        seen.add(tuple(pair))
    return Visits(baselines, followups, [interval * YEARS[unit] for interval in intervals.values()])


def named(header: Sequence[str], filler: str, word: str) -> list[str]:
    """The columns whose name is `word`, or else `word` among `filler`."""
    exact = [name for name in header if re.fullmatch(word, name)]
    return exact or [name for name in header if re.fullmatch(f"{filler}({word}){filler}", name)]


def files_in(table: Table, columns: list[str]) -> list[Path]:
    if len(set(columns)) > 1:
        raise InputError(f"{table.path} has the columns {' and '.join(columns)}, where one is needed.")
    return [file_named(table, line, name) for line, name in table.texts(columns[0]).items()]


def file_named(table: Table, line: int, name: str) -> Path:
    """The file that a cell names, relative to its table."""
    name = name.replace("\\", "/")  # from Windows; and macOS writes an accent as a character of its own
    spellings = [table.path.parent / text for text in (name, normalize("NFC", name), normalize("NFD", name))]
    if not (existing := [file for file in spellings if file.exists()]):
        raise InputError(f"{table.path}, line {line}: {spellings[0]} does not exist.")
    return existing[0]


def _intervals(table: Table) -> tuple[dict[int, float], str]:
    spans = [(name, unit) for unit, word in UNITS.items() for name in named(table.header, SPAN, word)]
    spans = [span for span in spans if span[0] in YEARS] or spans
    if len(spans) == 1:
        name, unit = spans[0]
        return table.numbers(name, LONGEST / YEARS[unit]), unit
    dates = [named(table.header, "(scan|visit|of|mri|at)*", f"{v}(scan|visit)?date|date(of|at)?{v}") for v in VISITS]
    if any(len(names) != 1 for names in dates):
        raise InputError(f"{table.path} needs {EXPECTED}.")
    first, second = table.dates(dates[0][0], dates[1][0])
    return {line: (second[line] - first[line]).total_seconds() / 86_400 for line in table.rows}, "days"
