"""`--pairs`: a table of pairs, each with a result folder of its own, and one summary that puts the doubtful first."""

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import starmap
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from ..errors import ConvergenceError, InputError, SepdaError
from ..parallel import in_order
from ..plugin.image_io.finding import files_of
from ..plugin.image_io.formats import stem_of
from ..report.checkpoints import digest_files, load_arrays, save_arrays
from ..report.folder import ResultFolder
from ..report.reading_tables import read_table
from ..report.record import describe
from .cluster import connected
from .console import finish, progress
from .pair_inputs import PairFiles, PairInputs
from .pair_job import Job
from .remarks import remarks
from .visits import file_named

SPELLINGS = {"source": "source|moving", "target": "target|fixed", "mask": "(target|fixed)?mask"}
SPELLINGS |= {
    "source_mask": "(source|moving)mask",
    "labels": "(source|moving)?labels?",
    "initial": "initial(transform)?",
}
SPELLINGS |= {"target_labels": "(target|fixed)labels?", "landmarks": "landmarks?", "name": "name|id"}
EXPECTED = "the columns source and target"
FIGURES = ("likeness", "round_trip", "unmatched", "least_jacobian", "median_sd", "mean_dice", "mean_landmark_error")
STATES = ("failed", "not converged", "unusual", "converged")
UNUSUAL, FEWEST = 3.5, 8
"""A likeness is unusual this many robust standard deviations below the median (Iglewicz and Hoaglin), among so many."""

Row = dict[str, Any]


def run(folder: ResultFolder, job: Job, table: Path, shared: dict[str, Path], scheduler: str | None) -> None:
    """`shared` are the files that options name. They serve each row that has none of its own."""
    pairs = read_pair_table(table, shared)
    paths = [table, job.settings.path, *(path for files in pairs.values() for path in vars(files).values())]
    if not folder.begin(paths, ["pairs.csv", *(f"pairs/{name}/*.*" for name in pairs)]):
        return
    kept = folder.progress(digest_files(dict.fromkeys(file for path in paths if path for file in files_of(path))))
    marks = {name: kept / f"{i}.npz" for i, name in enumerate(pairs)}
    left = [name for name in pairs if not marks[name].exists()]
    tasks = _tasks(job, folder.suffix, [pairs[name] for name in left])
    with connected(scheduler) as client, progress("Registering") as report:
        results = in_order(_solved, tasks, len(left), torch.empty(0), client) if client else starmap(_solved, tasks)
        for done, (name, (row, contents)) in enumerate(zip(left, results, strict=True), 1):
            for file, content in contents.items():
                folder.file(f"pairs/{name}/{file}").write_bytes(content)
            folder.sync()
            save_arrays(marks[name], [np.array(json.dumps(row))])
            report(done / len(left))
    rows = [
        {"name": name, "source": str(files.source), "target": str(files.target)}
        | json.loads(str(load_arrays(marks[name])[0]))
        for name, files in pairs.items()
    ]
    _summarise(folder, job, table, _ranked(rows))


def read_pair_table(path: Path, shared: dict[str, Path]) -> dict[str, PairFiles]:
    """By the name of each pair's folder. File names are relative to the table."""

    def named(header: Sequence[str], role: str) -> list[str]:
        return [name for name in header if re.fullmatch(f"({SPELLINGS[role]})(file|name|path|image|scan)*", name)]

    table = read_table(path, lambda header: all(named(header, x) for x in ("source", "target")), EXPECTED)
    cells = {}
    for role in SPELLINGS:
        if len(columns := named(table.header, role)) > 1:
            raise InputError(f"{path} has the columns {' and '.join(columns)}, where one is needed.")
        cells[role] = table.texts(columns[0], optional=role not in ("source", "target")) if columns else {}
    pairs: dict[str, PairFiles] = {}
    taken = set()
    for number, line in enumerate(table.rows, 1):
        texts = {field.name: text for field in fields(PairFiles) if (text := cells[field.name].get(line))}
        files = PairFiles(**shared | {role: file_named(table, line, text) for role, text in texts.items()})
        name = cells["name"].get(line) or f"{number:04}_{stem_of(files.source)}"
        name = re.sub(r"[^\w-]+", "_", normalize("NFC", name))[:60]
        if name.casefold() in taken:
            raise InputError(f"{path}, line {line}: the name {name} repeats that of an earlier pair.")
        taken.add(name.casefold())
        pairs[name] = files
    return pairs


def _tasks(job: Job, suffix: str, pairs: list[PairFiles]) -> Iterator[tuple[Any, ...]]:
    """Files are read and written here, so workers need no shared disk."""
    for files in pairs:
        try:
            yield job, suffix, job.read(files)
        except InputError as error:
            yield job, suffix, str(error)


def _solved(job: Job, suffix: str, read: tuple[PairInputs, dict[str, Any]] | str) -> tuple[Row, dict[str, bytes]]:
    """A row of the summary, and the files of the pair's folder. `read` is the cause if the pair could not be read."""
    if isinstance(read, str):
        return {"state": "failed", "message": read}, {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with ResultFolder(Path(scratch), job.command, suffix=suffix) as folder:
                outcome = job.run(folder, *read)
                folder.finish(**vars(outcome))
        except SepdaError as error:
            return {"state": "failed", "message": str(error)}, {}
        files = {x.relative_to(scratch).as_posix(): x.read_bytes() for x in Path(scratch).rglob("*") if x.is_file()}
    figures = outcome.record["figures"]
    row = {"state": "converged" if figures["converged"] else "not converged", "message": outcome.summary["Solver"]}
    return row | {name: figures[name] for name in FIGURES if name in figures}, files


def _ranked(rows: list[Row]) -> list[Row]:
    """From the failures, through the converged pairs that are least alike, to the best."""
    if len(converged := [row for row in rows if row["state"] == "converged"]) >= FEWEST:
        likeness = np.array([row["likeness"] for row in converged])
        spread = max(1.4826 * float(np.median(abs(likeness - np.median(likeness)))), 0.01)
        for row in converged:
            if row["likeness"] < np.median(likeness) - UNUSUAL * spread:
                row |= {"state": "unusual", "message": "It matches far less well than the other pairs."}
    return sorted(rows, key=lambda row: (STATES.index(row["state"]), row.get("likeness", 0)))


def _summarise(folder: ResultFolder, job: Job, table: Path, rows: list[Row]) -> None:
    headings = ["name", "state", *(x for x in FIGURES if any(x in row for row in rows)), "source", "target", "message"]
    folder.add_table("pairs.csv", {name: [row.get(name, math.nan) for row in rows] for name in headings})
    counts, (lines, entries) = Counter(row["state"] for row in rows), remarks({}, job.unused)
    summary = {"Pairs": ", ".join(f"{count} {state}" for state, count in counts.items()), **lines}
    summary["Look first at"] = ", ".join(f"{row['name']} ({row['state']})" for row in rows[:3])
    record = describe(
        job.command, None, None, {"pairs": table}, settings=job.settings.model, seed=job.seed, figures=counts
    )
    finish(folder, record | entries, "Registered pairs", summary)
    if bad := counts["failed"] + counts["not converged"]:
        raise ConvergenceError(f"{bad} of {len(rows)} pairs have no converged result: see {folder.path / 'pairs.csv'}.")
