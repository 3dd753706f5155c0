"""A folder of results. Files are gathered aside and moved in only when the run has succeeded."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..plugin.image_io import Geometry
from ..plugin.image_io.writing import holds_fields
from .page import write_page
from .record import RECORD, read_record
from .tables import Columns, write_table


class ResultFolder:
    """Refuses at once a folder that holds anything, unless `overwrite` is set.

    Then the files of an earlier run of the same command are replaced, and other files are left alone.
    """

    def __init__(self, path: Path, command: str, overwrite: bool = False, suffix: str = ".nii.gz") -> None:
        self.path, self.command, self.overwrite, self.suffix = path, command, overwrite, suffix
        self.figures: dict[Path, str] = {}
        self.tables: dict[str, Columns] = {}
        self._earlier_files()

    def __enter__(self) -> Self:
        self._created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._aside = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=self.path))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._aside, ignore_errors=True)
        if self._created and not any(self.path.iterdir()):
            self.path.rmdir()

    def file(self, name: str) -> Path:
        (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
        return self._aside / name

    def image(self, stem: str) -> Path:
        return self.file(stem + self.suffix)

    def field(self, stem: str, geometry: Geometry) -> Path:
        """The file for a vector field: NRRD where NIfTI cannot hold it."""
        return self.image(stem) if holds_fields(self.suffix, geometry) else self.file(f"{stem}.nrrd")

    def add_table(self, name: str, columns: Columns) -> None:
        self.tables[name] = {heading: list(values) for heading, values in columns.items()}
        write_table(self.file(name), self.tables[name])

    def add_figure(self, name: str, figure: Any, caption: str) -> None:
        figure.savefig(self.file(name), dpi=130, bbox_inches="tight")
        self.figures[self.file(name)] = caption

    def finish(self, record: dict[str, Any], title: str, summary: dict[str, str]) -> None:
        """Write the page and the record, and move everything in, the record last."""
        write_page(self.file("report.html"), title, summary, self.figures, self.tables)
        names = sorted(file.relative_to(self._aside).as_posix() for file in self._aside.rglob("*") if file.is_file())
        self.file(RECORD).write_text(json.dumps({**record, "files": names}, indent=1, allow_nan=False))
        for file in self._earlier_files():
            file.unlink(missing_ok=True)
        for name in [*names, RECORD]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._aside / name).replace(self.path / name)

    def _earlier_files(self) -> list[Path]:
        """What the last run here wrote. Left behind, its surplus images would pass for part of the new result."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but --out names a folder.")
        if not self.path.exists() or all(entry.name.startswith(".") for entry in self.path.iterdir()):
            return []
        if not self.overwrite:
            raise InputError(f"{self.path} is not empty. Name another folder, or add --overwrite.")
        if not (self.path / RECORD).exists():
            return []
        record = read_record(self.path / RECORD)
        if record.get("command") != self.command:
            raise InputError(f"{self.path} holds the results of sepda {record.get('command')}. Name another folder.")
        files = [self.path / str(name) for name in record.get("files", [])]
        return [file for file in files if file.parent.resolve().is_relative_to(self.path.resolve())]
