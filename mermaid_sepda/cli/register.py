"""`sepda register`, and `sepda uncertainty`, which goes on to the posterior."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import ConvergenceError, InputError
from ..plugin.image_io.alignment import Align
from ..report.folder import ResultFolder
from . import many_pairs
from .console import finish, progress
from .pair_inputs import PairFiles
from .pair_job import Job
from .settings_file import SettingsFile

IMAGES = ("warped", "jacobian", "displacement", "inverse_displacement", "momentum", "unmatched")


def run(
    folder: ResultFolder,
    pairs: Path | None,
    align: Align,
    settings: Path | None,
    seed: int | None,
    device: str,
    scheduler: str | None,
    placement_sd: float = 0.0,
    **options: Any,
) -> None:
    """`options` are the fields of `PairFiles`, and those that replace the settings of the same names."""
    given = {field.name: options.pop(field.name) for field in fields(PairFiles)}
    if pairs and (given["source"] or given["target"]):
        raise InputError("Give either SOURCE and TARGET, or --pairs with a table of them.")
    if not pairs and not (given["source"] and given["target"]):
        raise InputError("Give SOURCE and TARGET, or --pairs with a table of them.")
    if scheduler and not pairs:
        raise InputError("--scheduler shares out the rows of --pairs. One pair runs on one machine.")
    job = Job.of(folder.command, SettingsFile.read(settings), options, align, seed, device, placement_sd)
    if pairs:
        many_pairs.run(folder, job, pairs, {name: path for name, path in given.items() if path}, scheduler)
        return
    files = PairFiles(**given)
    results = [name + folder.suffix for name in IMAGES + ("warped_labels",) * bool(files.labels)]
    tables = {"landmarks.csv": files.landmarks, "volumes.csv": files.labels, "overlap.csv": files.target_labels}
    if not folder.begin([*given.values(), settings], [*results, "affine.mat", *filter(tables.get, tables)]):
        return
    outcome = job.run(folder, *job.read(files), progress)
    finish(folder, **vars(outcome))
    if not outcome.record["figures"]["converged"]:
        raise ConvergenceError(
            f"The registration has not converged, so it has no error bars. {outcome.summary['Solver']}"
        )
