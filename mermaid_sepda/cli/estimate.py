"""`sepda estimate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..estimation.estimate import estimate
from ..plugin.image_io import Cohort, find_images, read_image
from ..plugin.image_io.cohort import Align
from ..report.fit import add_fit
from ..report.folder import ResultFolder
from ..report.record import describe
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
    images: list[Path],
    template_file: Path | None,
    pairs_file: Path | None,
    mask_file: Path | None,
    noise_file: Path | None,
    momentum_file: Path | None,
    settings_file: Path | None,
    align: Align,
    device: str,
) -> None:
    on_device(0, device)
    settings = SettingsFile.read(settings_file)
    wanted = settings.sections()
    if wanted.estimation.intervals:
        raise InputError(f"{settings_file}: the command takes intervals from the table of --pairs, not from settings.")
    mask_file = mask_file or (Path(wanted.estimation.mask) if wanted.estimation.mask else None)
    visits = read_pairs(pairs_file) if pairs_file else None
    reference = read_image(template_file) if template_file else None
    files = [*visits.baselines, *visits.followups] if visits else _subjects(images, [template_file, mask_file])
    cohort = Cohort(files, reference, align, tracked)
    if visits and len(cohort) != len(files):
        raise InputError(f"{pairs_file} names a file or folder that holds several images.")
    geometry, grid, first = cohort.geometry, cohort.geometry.grid, len(visits.baselines) if visits else 0
    mask = read_mask(mask_file, geometry, cohort.coverage())
    momentum = settings.momentum(momentum_file, geometry)
    if momentum is None and wanted.momentum.freeze:
        momentum = np.zeros((grid.dim, *grid.shape), np.float32)

    template: Any = None if reference is None else on_device(reference.data, device)
    with progress("Fitting") as report:
        fit = estimate(
            (on_device(cohort[i], device) for i in range(first)) if visits else template,
            (on_device(cohort[i], device) for i in range(first, len(cohort))),
            settings.noise(noise_file, geometry),
            momentum,
            grid.spacing,
            mask,
            intervals=visits.years if visits else None,
            kernel=settings.kernel(grid),
            progress=report,
            **settings.estimator(),
        )

    summary = {"Images": f"{fit.count} {'pairs' if visits else 'subjects'} on {described(geometry)}"}
    if preparation := _preparation(cohort):
        summary["Preparation"] = preparation
    findings, figures = add_fit(folder, fit, geometry, cohort.names[first:], mask, yearly=visits is not None)
    inputs = {
        "template": template_file,
        "pairs": pairs_file,
        "mask": mask_file,
        "noise": noise_file,
        "momentum": momentum_file,
    }
    record = describe("estimate", geometry, fit.noise, inputs, settings=settings.model, figures=figures)
    record |= {"align": cohort.align, "rescaled": cohort.rescaled, "images": cohort.names}
    finish(folder, record, "Variability of a cohort", summary | findings)


def _subjects(images: list[Path], others: Sequence[Path | None]) -> list[Path]:
    """Each image once, and without the template and the mask, which often lie in the same folder."""
    files = {file.resolve(): file for file in find_images(images)}
    return [file for real, file in files.items() if real not in [other.resolve() for other in others if other]]


def _preparation(cohort: Cohort) -> str:
    steps = ["intensities brought to one scale"] if cohort.rescaled else []
    if moved := sum(not placement.identical for placement in cohort.placements):
        steps.append(f"{moved} placed on the grid of {Path(cohort.reference.name).name} {PLACED[cohort.align]}")
    return "; ".join(steps)
