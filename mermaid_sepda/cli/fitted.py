"""The folder of an estimate, as the commands that hold new scans against it read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..api.fit import Fit, load_fit
from ..plugin.image_io import Cohort, Scan
from ..plugin.image_io.finding import Source
from ..report.record import MODEL, RECORD, plain
from ..report.result import Result, load_result
from .console import tracked


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    result: Result

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(load_fit(folder), load_result(folder))

    @property
    def files(self) -> list[Path]:
        return [file for name in (RECORD, MODEL) if (file := self.result.folder / name).exists()]

    @property
    def template(self) -> Scan:
        return Scan(plain(self.fit.template), self.result.geometry, str(self.result.file("template")))

    def cohort(self, scans: Sequence[Source]) -> Cohort:
        """Placed on the template's grid as the fitted scans were."""
        record = self.result.record
        align = record.get("align", "world")
        return Cohort(
            scans, self.template, record.get("options", {}).get("align", "auto") if align == "world" else align, tracked
        )
