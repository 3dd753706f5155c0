"""Which files `sepda estimate` fits, in which roles, and what its tables say of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..plugin.image_io import Scan
from ..plugin.image_io.finding import Search, Source
from ..plugin.image_io.gaps import read_with_gaps
from .subject_table import SubjectTable
from .visits import read_pairs

NO_TEMPLATE = "holds several images, so it is no template. To estimate one, add --no-template."


@dataclass(frozen=True)
class Design:
    """The arguments of `estimate` with those names. `spare` are the table's lines that name no scan."""

    covariates: dict[str, list[Any]] | None = None
    subjects: list[str] | None = None
    times: list[float] | None = None
    intervals: list[float] | None = None
    yearly: bool = False
    spare: tuple[int, ...] = ()

    @property
    def baselines(self) -> int:
        """So many of the scans come first as baselines."""
        return len(self.intervals or ())

    @property
    def kind(self) -> str:
        return "pairs" if self.intervals else "visits" if self.subjects else "subjects"

    def followups(self, names: Sequence[str]) -> list[str]:
        """Those of the visits' `names` that follow an earlier visit of their person."""
        visits = list(zip(self.subjects or (), self.times or (), strict=True))
        first = dict(sorted(visits, reverse=True))
        return [name for name, (person, time) in zip(names, visits, strict=True) if time > first[person]]


@dataclass(frozen=True)
class CohortInputs:
    """`listing` is the table that names the `scans`, if the command does not. `columns` are the covariates."""

    template: Source | None
    scans: list[Source]
    listing: Path | None = None
    intervals: list[float] | None = None
    table: SubjectTable | None = None
    columns: Sequence[str] = ()

    @classmethod
    def of_pairs(cls, search: Search, path: Path) -> Self:
        pairs = read_pairs(path)
        return cls(None, [_listed(search, x, path) for x in (*pairs.baselines, *pairs.followups)], path, pairs.years)

    @classmethod
    def of_files(
        cls, search: Search, files: list[Path], no_template: bool, path: Path | None, columns: list[str]
    ) -> Self:
        table, given = SubjectTable.read(path) if path else None, len(files)
        while table and columns and given and not files[given - 1].exists() and table.has(str(files[given - 1])):
            given -= 1  # the covariates were typed with spaces between them
        named, columns = search.named(files[:given]), [*columns, *map(str, files[given:])]
        if table and not named:
            return cls(None, [_listed(search, file, path) for file in table.files()], path, None, table, columns)
        template = None
        if len(named) > 1 and not no_template and not (table and table.lists(str(named[0]))):
            template = _template(search, named.pop(0))
        search.skip(template)  # it often lies among the scans
        scans = list({Path(source).resolve(): source for source in search.images(named)}.values())
        return cls(template, scans, None, None, table, columns)

    def reference(self) -> Scan | None:
        if self.template is None:
            return None
        if len(scans := read_with_gaps(self.template)) > 1:
            raise InputError(f"{self.template} {NO_TEMPLATE}")
        return scans[0]

    def design(self, images: Sequence[str], times: str | None) -> Design:
        """For the names of the `images` in the scans. `times` is the column of that, if the user named one."""
        if self.listing and len(images) != len(self.scans):
            raise InputError(f"{self.listing} names a file or folder that holds several images.")
        if self.table is None:
            return Design(intervals=self.intervals, yearly=self.intervals is not None)
        rows = self.table.matched(images)
        subjects, when, yearly = rows.visits(times) or (None, None, False)
        return Design(rows.covariates(self.columns) or None, subjects, when, None, yearly, rows.spare)


def _template(search: Search, named: Source) -> Source:
    """`--suffix` is for the subjects alone."""
    own = Search()
    found = own.images([named])
    if len(found) > 1:
        raise InputError(f"{named} {NO_TEMPLATE}")
    search.passed_over |= own.passed_over
    return found[0]


def _listed(search: Search, path: Path, table: Path | None) -> Source:
    found = search.images(search.named([path]))
    if len(found) != 1:
        raise InputError(f"{table} names {path}, which gives {len(found)} images where one is needed.")
    return found[0]
