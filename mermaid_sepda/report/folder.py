"""A folder of results. Files are gathered aside and moved in only when the run has succeeded."""

import json
import os
import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from .. import __version__
from ..errors import InputError, SepdaError
from ..plugin.image_io import Geometry
from ..plugin.image_io.finding import files_of
from ..plugin.image_io.writing import holds_fields
from .checkpoints import digest, digest_files
from .durable import lock, sync, written
from .json_files import read_json
from .page import write_page
from .record import RECORD, read_record
from .tables import Columns, write_table

UNFINISHED = ".unfinished"

Findings = tuple[dict[str, str], dict[str, Any]]
"""What a part of a report found: lines of the summary, and numbers for the record."""


class FileInTheWay(InputError):
    """Unlike other faults in the input, this one does not spoil the work that has been done."""


class ResultFolder:
    """Refuses a folder that holds anything, unless `overwrite` is set, or `resume` for a run with the same `options`.

    Then the files that an earlier run of the same command recorded are replaced. No other file is, and no input.
    """

    def __init__(
        self,
        path: Path,
        command: str,
        overwrite: bool = False,
        suffix: str = ".nii.gz",
        resume: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.path, self.command, self.overwrite, self.suffix, self.resume = path, command, overwrite, suffix, resume
        self.figures: dict[Path, str] = {}
        self.tables: dict[str, Columns] = {}
        self.finished = False
        self.resumable = False
        self._run = {"command": command, "options": options or {}}
        self._work = path / UNFINISHED
        self._aside, self._progress = self._work / "files", self._work / "progress"
        self._replaced = self._work / "replaced.json"
        self._resumed = False
        self._inputs: set[tuple[int, int]] = set()
        self._digest = ""
        self._unsynced: list[Path] = []

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but --out names a folder.")
        self._created = not self.path.exists()
        self._work.mkdir(parents=True, exist_ok=True)
        if (held := lock(self._work / "lock")) is None:
            raise InputError(f"Another run is writing to {self.path}.")
        self._lock = held
        try:
            self._open()
        except BaseException:
            self._close(keep=self._has_progress())
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Work is kept after an interruption. It would be no use after a fault in the input, unless it came earlier."""
        self.resumable = self._has_progress() and (isinstance(error, FileInTheWay) or not isinstance(error, SepdaError))
        self._close(keep=self.resumable or (self._resumed and self._has_progress()))

    def begin(self, inputs: Iterable[str | os.PathLike[str] | None], results: Iterable[str] = ()) -> bool:
        """Takes note of the files and images that the run reads. False if the folder has this run's results already.

        `results` are names or patterns of files to come, so that one that is in the way is found before the work.
        """
        files = list(dict.fromkeys(file for source in inputs if source is not None for file in files_of(source)))
        self._inputs, self._digest = set(map(_identity, files)), digest_files(files)
        if self.finished and self._record().get("input_digest") != self._digest:
            if not self.overwrite:
                raise InputError(
                    f"The input files have changed since the run in {self.path} finished, or it did not record them. "
                    "Name another folder, or add --overwrite."
                )
            self.finished = False
        for pattern in () if self.finished else ("report.html", RECORD, *results):
            for file in self.path.glob(pattern):
                self._require_free(file.relative_to(self.path).as_posix())
        return not self.finished

    def progress(self, *inputs: Any) -> Path:
        """The folder in which to keep work for `--resume`. It must have been done on these same `inputs`."""
        own = self._progress / digest(__version__, *inputs)
        if not own.exists() and self._has_progress():
            raise InputError(
                f"The input files have changed since the run in {self.path} began. "
                "Restore them, or start again with --overwrite in place of --resume."
            )
        own.mkdir(parents=True, exist_ok=True)
        return own

    def file(self, name: str) -> Path:
        (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
        self._unsynced.append(self._aside / name)
        return self._aside / name

    def sync(self) -> None:
        """Puts the files written so far on the disk, as must be done before a checkpoint counts on them."""
        sync(filter(Path.exists, self._unsynced))
        self._unsynced.clear()

    def image(self, stem: str) -> Path:
        return self.file(stem + self.suffix)

    def field(self, stem: str, geometry: Geometry) -> Path:
        """The file for a vector field: NRRD where NIfTI cannot hold it."""
        return self.image(stem) if holds_fields(self.suffix, geometry) else self.file(f"{stem}.nrrd")

    def add_table(self, name: str, columns: Columns) -> None:
        self.tables[name] = {heading: list(values) for heading, values in columns.items()}
        write_table(self.file(name), self.tables[name])

    def add_figure(self, name: str, figure: Any, caption: str) -> None:
        figure.savefig(self.file(name), dpi=130, pil_kwargs={"compress_level": 3})
        self.figures[self.file(name)] = caption

    def finish(self, record: dict[str, Any], title: str, summary: dict[str, str]) -> None:
        """Write the page and the record, and move everything in."""
        write_page(self.file("report.html"), title, summary, self.figures, self.tables, record)
        names = sorted(
            file.relative_to(self._aside).as_posix() for file in self._aside.rglob("[!.]*") if file.is_file()
        )
        sync(self._aside / name for name in names)
        spared = [name for name in self._earlier if self._is_input(self.path / name)]
        for name in set(spared) & set(names):
            self._require_free(name)
        if spared:  # they are the user's from now on
            with written(self._work / "spared.json") as partial:
                partial.write_text(json.dumps({"files": spared}))
        whole = record | self._run | {"input_digest": self._digest, "files": names}
        with written(self.file(RECORD)) as partial:
            partial.write_text(json.dumps(whole, indent=1, allow_nan=False))
        self._publish(names)

    def _open(self) -> None:
        begun, complete = self._work / "run.json", self._aside / RECORD
        same = self.resume and begun.exists() and read_json(begun) == self._run
        if complete.exists() and (same or self.overwrite):  # it was cut off while its files were moved in
            self._publish(read_record(complete)["files"])
            del self._earlier
            same = False
        if same:
            self._resumed = True
        elif self._has_progress() and not self.overwrite:
            advice = "Repeat its options" if self.resume else "Add --resume to finish it"
            raise InputError(f"{self.path} holds an unfinished run. {advice}, or add --overwrite to start again.")
        elif self.resume and (self.path / RECORD).exists() and self._run.items() <= self._record().items():
            self.finished = True
        elif any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            if not self.overwrite:
                raise InputError(f"{self.path} is not empty. Name another folder, or add --overwrite.")
            if (self.path / RECORD).exists() and (other := self._record().get("command")) != self.command:
                raise InputError(f"{self.path} holds the results of sepda {other}. Name another folder.")
        if not (same and self._has_progress()):
            for folder in (self._progress, self._aside):
                shutil.rmtree(folder, ignore_errors=True)
            for file in (self._replaced, self._work / "spared.json"):
                file.unlink(missing_ok=True)
            with written(begun) as partial:
                partial.write_text(json.dumps(self._run))

    def _record(self) -> dict[str, Any]:
        return read_record(self.path / RECORD)

    def _has_progress(self) -> bool:
        return (self._aside / RECORD).exists() or any(self._progress.glob("*/*.npz"))

    @cached_property
    def _earlier(self) -> set[str]:
        """The files that the last finished run recorded as its own."""
        file = next(filter(Path.exists, (self.path / RECORD, self._replaced)), None)
        names = [] if file is None else [RECORD, *map(str, read_record(file).get("files", []))]
        return {name for name in names if (self.path / name).parent.resolve().is_relative_to(self.path.resolve())}

    def _is_input(self, file: Path) -> bool:
        return file.exists() and _identity(file) in self._inputs

    def _require_free(self, name: str) -> None:
        file = self.path / name
        if self._is_input(file):
            raise InputError(f"{file} is an input of this run, and a result would replace it. Name another folder.")
        if os.path.lexists(file) and name not in self._earlier:
            raise FileInTheWay(f"{file} has the name of a result, but no earlier run wrote it. Move it away.")

    def _publish(self, names: list[str]) -> None:
        """Can be cut off and run again. The folder has a record only while all of that record's files are there."""
        waiting = [name for name in names if (self._aside / name).exists()]
        for name in waiting:
            self._require_free(name)
        spared = self._work / "spared.json"
        surplus = self._earlier - {RECORD, *names, *(read_json(spared)["files"] if spared.exists() else ())}
        shutil.rmtree(self._progress, ignore_errors=True)
        if (self.path / RECORD).exists():
            (self.path / RECORD).replace(self._replaced)
            sync([self._work])
        for name in surplus:  # left behind, the last run's images would pass for part of this result
            (self.path / name).unlink(missing_ok=True)
        for name in waiting:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._aside / name).replace(self.path / name)
        sync({(self.path / name).parent for name in names})
        (self._aside / RECORD).replace(self.path / RECORD)
        sync([self.path / RECORD])

    def _close(self, keep: bool) -> None:
        self._lock.release()
        if not keep:
            shutil.rmtree(self._work, ignore_errors=True)
            if self._created and not any(self.path.iterdir()):
                self.path.rmdir()


def _identity(file: Path) -> tuple[int, int]:
    """The same for every link to a file, and every spelling of its name."""
    found = file.stat()
    return found.st_dev, found.st_ino
