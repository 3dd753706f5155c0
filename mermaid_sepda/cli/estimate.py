"""`sepda estimate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..api.estimate import estimate
from ..errors import InputError
from ..plugin.image_io import Cohort, Scan, find_images, read_images
from ..plugin.image_io.cohort import Align
from ..report.fit import add_fit
from ..report.folder import ResultFolder
from ..report.progress import Journal
from ..report.record import describe
from .cluster import connected
from .console import finish, progress, tracked
from .options import SettingsFile, described, on_device, read_mask
from .tables import read_pairs

PLACED = {
    "world": "by world coordinates, so differences in position count as variability (--align rigid removes them)",
    "centre": "by their centres",
    "rigid": "by a fitted rigid motion",
    "affine": "by a fitted affine motion",
}


def run(
    folder: ResultFolder,
    files: list[Path] | None,
    no_template: bool,
    pairs: Path | None,
    mask: Path | None,
    noise: Path | None,
    momentum: Path | None,
    align: Align,
    settings: Path | None,
    seed: int | None,
    device: str,
    scheduler: str | None,
) -> None:
    chosen = SettingsFile.read(settings)
    wanted = chosen.sections()
    if wanted.estimation.intervals:
        raise InputError(f"{settings}: the command takes intervals from the table of --pairs, not from settings.")
    mask = mask or (Path(wanted.estimation.mask) if wanted.estimation.mask else None)
    images = list(files or [])
    template = images.pop(0) if len(images) > 1 and not no_template else None
    reference = None if template is None else _template(template)
    visits = read_pairs(pairs) if pairs else None
    subjects = [*visits.baselines, *visits.followups] if visits else _subjects(images, [template, mask])
    cohort = Cohort(subjects, reference, align, tracked)
    if visits and len(cohort) != len(subjects):
        raise InputError(f"{pairs} names a file or folder that holds several images.")
    geometry, grid, first = cohort.geometry, cohort.geometry.grid, len(visits.baselines) if visits else 0
    inside, layout = read_mask(mask, geometry, cohort.coverage()), chosen.noise(noise, geometry)
    drift = chosen.momentum(momentum, geometry)
    if drift is None and wanted.momentum.freeze:
        drift = np.zeros((grid.dim, *grid.shape), np.float32)
    given: Any = None if reference is None or wanted.estimation.template == "estimate" else reference.data
    years, centres = visits.years if visits else None, vars(layout).values() if layout else ()
    kept = folder.progress(chosen.model, *cohort.contents(), inside, drift, years, type(layout), *centres)

    with connected(scheduler) as cluster, progress("Fitting") as report:
        given = None if given is None else on_device(given, device)
        fit = estimate(
            (on_device(cohort[i], device) for i in range(first)) if visits else given,
            (on_device(cohort[i], device) for i in range(first, len(cohort))),
            layout,
            drift,
            grid.spacing,
            inside,
            intervals=years,
            kernel=chosen.kernel(grid),
            progress=report,
            client=Journal(kept, on_device(0, device), cluster),
            **chosen.estimator(),
        )

    summary = {"Images": f"{fit.count} {'pairs' if visits else 'subjects'} on {described(geometry)}"}
    if not visits:
        summary["Template"] = "estimated from the subjects" if given is None else Path(cohort.reference.name).name
    if preparation := _preparation(cohort):
        summary["Preparation"] = preparation
    findings, figures = add_fit(folder, fit, geometry, cohort.names[first:], inside, yearly=visits is not None)
    inputs = {"template": template, "pairs": pairs, "mask": mask, "noise": noise, "momentum": momentum}
    record = describe("estimate", geometry, fit.noise, inputs, settings=chosen.model, seed=chosen.seed(seed))
    record |= {"figures": figures, "align": cohort.align, "rescaled": cohort.rescaled, "images": cohort.names}
    finish(folder, record, "Variability of a cohort", summary | findings)


def _template(path: Path) -> Scan:
    found = find_images([path])
    scans = read_images(found[0])
    if len(found) > 1 or len(scans) > 1:
        raise InputError(f"{path} holds several images, so it is no template. To estimate one, add --no-template.")
    return scans[0]


def _subjects(images: list[Path], others: Sequence[Path | None]) -> list[Path]:
    """Each image once, and without the template and the mask, which often lie in the same folder."""
    files = {file.resolve(): file for file in find_images(images)}
    excluded = {other.resolve() for other in others if other}
    return [file for real, file in files.items() if real not in excluded]


def _preparation(cohort: Cohort) -> str:
    steps = ["intensities brought to one scale"] if cohort.rescaled else []
    if moved := sum(not placement.identical for placement in cohort.placements):
        steps.append(f"{moved} placed on the grid of {Path(cohort.reference.name).name} {PLACED[cohort.align]}")
    return "; ".join(steps)
