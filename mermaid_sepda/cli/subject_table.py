"""The table of `--table`: a row for each scan, with its covariates, and for visits its person and time."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..report.cells import as_number
from ..report.reading_tables import BLANKS, Table, column_name, read_table
from .names import candidates
from .visits import FILE, LONGEST, SPAN, UNITS, YEARS, files_in, named

PERSON = "(subject|participant|person|patient|sub)s?(id|name|no|number|code)?|(p|pt|r)?id"
SCAN = "(file|path|image|scan|mri|nifti)s?(name|path|file|id)?|name"
DATE = "(scan|visit|mri|acq|acquisition|exam|study)?dates?(of)?(scan|visit)?|acqtime"
EXPECTED = "a column that names each scan, such as file or subject"


@dataclass(frozen=True)
class SubjectTable:
    """Once it is `matched`, the table has the images' rows alone, in their order. `spare` are the lines of others."""

    table: Table
    spare: tuple[int, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_table(path, lambda header: bool(_identifying(header)), EXPECTED))

    def files(self) -> list[Path]:
        """Relative to the table."""
        if not (columns := named(self.table.header, FILE, "file|path|image|scan|files|images|scans")):
            raise InputError(f"{self.table.path} has no column file. Add one, or name the images in the command.")
        found, lines = files_in(self.table, columns), dict[Path, int]()
        for line, file in zip(self.table.rows, found, strict=True):
            if (first := lines.setdefault(file.resolve(), line)) != line:
                raise InputError(f"{self.table.path}, lines {first} and {line} both name {file}.")
        return found

    def has(self, name: str) -> bool:
        return column_name(_plain(name)) in self.table.header

    def lists(self, image: str) -> bool:
        return any(found[0] for found in self._candidates([image]))

    def matched(self, images: Sequence[str]) -> Self:
        """By the column that finds a single row for the most images."""
        table, path = self.table, self.table.path
        each = self._candidates(images)
        found, owners = max(each, key=lambda rows: len({x[0] for x in rows if len(x) == 1})), dict[int, str]()
        for image, lines in zip(images, found, strict=True):
            if len(lines) != 1:
                cause = f"the lines {', '.join(map(str, lines[:5]))} all fit" if lines else "no row names"
                raise InputError(f"{path}: {cause} {image}. Give each scan one row, with its file in a column file.")
            if (other := owners.setdefault(lines[0], image)) != image:
                raise InputError(f"{path}, line {lines[0]} fits both {other} and {image}. Give each scan its own row.")
        spare = tuple(line for line in table.rows if line not in owners)
        return replace(self, table=replace(table, rows={line: table.rows[line] for line in owners}), spare=spare)

    def covariates(self, names: Sequence[str]) -> dict[str, list[Any]]:
        """A column is numeric if most of its cells are numbers, unless it is named as C(column)."""
        return {_plain(name): self._column(_plain(name), name != _plain(name)) for name in names}

    def visits(self, column: str | None) -> tuple[list[str], list[float], bool] | None:
        """The person and the time of each row, and whether that is in years. None if no person has two rows."""
        table, persons = self.table, named(self.table.header, "", PERSON)
        columns = [_one_spelling(list(table.texts(name).values())) for name in persons]
        people = min(columns, key=lambda names: len(set(names)), default=[])
        if len(set(people)) == len(people):
            if column:
                raise InputError(f"--times needs a column subject in {table.path}, with several rows for each person.")
            return None
        spans = {name: unit for unit, word in UNITS.items() for name in named(table.header, SPAN, word)}
        dates = named(table.header, "", DATE)
        options = [self._known(column)] if column else list(spans) or dates or named(table.header, "", "times?")
        if len(options) != 1:
            person = Counter(people).most_common(1)[0][0]
            raise InputError(
                f"{table.path} has several rows for {person}, and {len(options)} columns of times such as days, years "
                "or date. Name the one to use with --times."
            )
        if (name := options[0]) in dates:
            (when,) = table.dates(name)
            return (
                people,
                [(x - min(when.values())).total_seconds() / 86_400 * YEARS["days"] for x in when.values()],
                True,
            )
        unit = spans.get(name) or ("years" if name.startswith("age") else None)
        scale = YEARS[unit] if unit else 1.0
        return (
            people,
            [x * scale for x in table.numbers(name, LONGEST / scale if unit else math.inf).values()],
            bool(unit),
        )

    def _candidates(self, images: Sequence[str]) -> list[list[list[int]]]:
        table = self.table
        return [candidates(images, table.texts(name, True), table.path.parent) for name in _identifying(table.header)]

    def _known(self, name: str) -> str:
        if not self.has(name):
            raise InputError(f"{self.table.path} has no column {name}. It has: {', '.join(self.table.header)}.")
        return column_name(name)

    def _column(self, name: str, categorical: bool) -> list[Any]:
        table, column = self.table, self._known(name)
        texts = table.texts(column, True)
        for line in (line for line, text in texts.items() if text.lower() in (*BLANKS, "#n/a", "?")):
            raise InputError(f"{table.path}, line {line}: {name} is missing.")
        numbers = sum(any(math.isfinite(as_number(text, mark)) for mark in ".,") for text in texts.values())
        if categorical or 2 * numbers <= len(texts):
            return _one_spelling(list(texts.values()))
        return list(table.numbers(column).values())


def _identifying(header: Sequence[str]) -> list[str]:
    return [name for name in header if re.fullmatch(f"{SCAN}|{PERSON}", name)]


def _plain(name: str) -> str:
    return re.sub(r"^C\((.*)\)$", r"\1", name)


def _one_spelling(texts: list[str]) -> list[str]:
    """Words that differ only in case are one, spelt in the commonest way."""
    spellings = {text.casefold(): text for text, _ in reversed(Counter(texts).most_common())}
    return [spellings[text.casefold()] for text in texts]
