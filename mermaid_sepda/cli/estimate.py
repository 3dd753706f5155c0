"""`sepda estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..api.estimate import estimate
from ..errors import InputError
from ..plugin.image_io import Cohort
from ..plugin.image_io.alignment import Align
from ..plugin.image_io.finding import Search
from ..plugin.image_io.gaps import with_nan
from ..registration.affine import Motion
from ..report.checkpoints import Journal
from ..report.fit import EXAMPLES, TITLE, add_fit
from ..report.folder import ResultFolder
from ..report.model_figures import Presentation
from ..report.record import MODEL, describe
from ..report.studies import add_regions
from ..report.subjects import add_subject_maps
from .cluster import connected
from .cohort_inputs import CohortInputs
from .console import finish, progress, tracked
from .covariates import listed
from .labels import cohort_labels, label_files
from .options import described, mask_on, on_device, voxel_of
from .remarks import remarks
from .settings_file import SettingsFile
from .unused import SMOOTHER

PLACED = {
    "world": "by world coordinates",
    "centre": "by their centres",
    "corner": "by their first pixels",
    "frame": "by scaling to one frame, so differences in overall size do not count as variability",
    "rigid": "by a fitted rigid motion",
    "affine": "by a fitted affine motion",
}
POSES: dict[str, Motion] = {"world": "none", "centre": "none", "affine": "affine"}
"""What each `--align` keeps out of the result, if that is not the rigid pose."""
IMAGES = ("template", "displacement_sd", "displacement_sd_low", "displacement_sd_high")


def run(
    folder: ResultFolder,
    files: list[Path] | None,
    no_template: bool,
    pairs: Path | None,
    table: Path | None,
    covariates: list[str] | None,
    times: str | None,
    labels: Path | None,
    suffix: str | None,
    mask: Path | None,
    noise: Path | None,
    momentum: Path | None,
    align: Align,
    subject_maps: bool,
    slices: str | None,
    settings: Path | None,
    seed: int | None,
    device: str,
    scheduler: str | None,
) -> None:
    chosen = SettingsFile.read(settings)
    wanted = chosen.sections()
    if wanted.estimation.intervals:
        raise InputError(f"{settings}: the command takes intervals from the table of --pairs, not from settings.")
    unused = chosen.unused(
        *(f"estimation.{key}" for key in ("method", "learn", "anisotropic", "phases")),
        SMOOTHER,
        None if align in POSES else "estimation.pose",
        None if mask else "estimation.mask",
        None if pairs else "estimation.template",
        None if noise else "noise",
        None if momentum else "momentum",
        "similarity_measure.type" if wanted.estimation.method == "mean" else None,
        "sampling.seed" if seed is None else None,
    )
    mask = mask or (Path(wanted.estimation.mask) if wanted.estimation.mask else None)
    search, own_labels = Search(suffix), label_files(labels)
    search.skip(mask, labels, folder.path)  # they often lie among the scans
    inputs = (
        CohortInputs.of_pairs(search, pairs)
        if pairs
        else CohortInputs.of_files(search, files or [], no_template, table, listed(covariates))
    )
    template = inputs.template
    results = ["amplitudes.csv", "subjects.csv", "modes.csv", MODEL, *(name + folder.suffix for name in IMAGES)]
    read = [template, pairs, table, mask, *own_labels, *chosen.files(noise, momentum), *inputs.scans]
    if not folder.begin(read, results):
        return

    reference = inputs.reference()
    cohort = Cohort(inputs.scans, reference, align, tracked)
    design = inputs.design(cohort.names, times)
    geometry, grid, first = cohort.geometry, cohort.geometry.grid, design.baselines
    notes = ({str(template): reference.notes} if reference else {}) | cohort.notes
    inside, layout = mask_on(mask, geometry, np.ones(geometry.shape, bool), notes), chosen.noise(noise, geometry)
    if noise is None and wanted.noise.learned and wanted.estimation.method in (None, "likelihood"):
        layout = None
    drift = chosen.momentum(momentum, geometry)
    if drift is None and wanted.momentum.freeze:
        drift = np.zeros((grid.dim, *grid.shape), np.float32)
    given: Any = None if reference is None or wanted.estimation.template == "estimate" else with_nan(reference)
    regions = labels and cohort_labels(labels, own_labels, cohort, notes)
    _check_registered(wanted.estimation, layout, design.kind != "subjects", subject_maps, regions, bool(inputs.columns))
    terms = [x for term in (layout.terms if layout else ()) for x in (term.name, *term.arguments().values())]
    kept = folder.progress(
        chosen.model, *cohort.contents(), inside, drift, design.intervals, design.subjects, design.times, *terms
    )

    shown = Presentation(geometry, cohort.names[first:], through=voxel_of(slices, geometry), yearly=design.yearly)
    with connected(scheduler) as cluster, progress("Fitting") as report:
        given = None if given is None else on_device(given, device)
        fit = estimate(
            (on_device(cohort.with_gaps(i), device) for i in range(first)) if pairs else given,
            (on_device(cohort.with_gaps(i), device) for i in range(first, len(cohort))),
            layout,
            drift,
            grid.spacing,
            inside,
            covariates=design.covariates,
            subjects=design.subjects,
            times=design.times,
            intervals=design.intervals,
            kernel=chosen.kernel(grid),
            pose=POSES.get(align, wanted.estimation.pose),
            names=shown.short_names,
            progress=report,
            client=Journal(kept, on_device(0, device), cluster),
            **chosen.estimator(),
        )

    if design.subjects and fit.change is None:
        shown = replace(shown, names=design.followups(shown.names))
    summary = {"Images": f"{fit.count} {design.kind} on {described(geometry)}"}
    if not pairs:
        summary["Template"] = "estimated from the subjects" if given is None else Path(cohort.reference.name).name
    if preparation := _preparation(cohort):
        summary["Preparation"] = preparation
    if spare := design.spare:
        summary["Rows without a scan"] = f"{len(spare)}, on lines {', '.join(map(str, spare[:20]))}"
    lines, entries = remarks(notes, unused, search.passed_over)
    counted = [i for i in range(len(shown.names)) if i not in fit.left_out]
    findings, figures = add_fit(
        folder, fit, replace(shown, examples=[cohort.with_gaps(first + i) for i in counted[: EXAMPLES[grid.dim]]])
    )
    if regions is not None:
        counting = {i: x for i, x in regions.items() if i not in fit.left_out} if isinstance(regions, dict) else regions
        findings |= add_regions(folder, fit, counting, shown)
    if subject_maps:
        add_subject_maps(folder, fit.subjects, cohort, tracked(counted, "Writing"))
    named = {
        "template": Path(template) if template else None,
        "pairs": pairs,
        "table": table,
        "labels": labels,
        "mask": mask,
        "noise": noise,
        "momentum": momentum,
    }
    record = describe("estimate", geometry, fit.noise, named, settings=chosen.model, seed=chosen.seed(seed))
    record |= {"figures": figures, "align": cohort.align, "rescaled": cohort.rescaled, "images": cohort.names}
    finish(folder, record | entries, TITLE, summary | lines | findings)


def _check_registered(settings: Any, layout: Any, visits: bool, maps: bool, labels: Any, covariates: bool) -> None:
    """Refuses, before the work, an option that this kind of fit cannot serve."""
    learned = layout is None and not settings.learn and settings.phases == 1
    registered = settings.method in (None, "likelihood") and (learned or not visits)
    for option, asked in {"--subject-maps": maps, "--labels": labels is not None, "--covariates": covariates}.items():
        if asked and not registered:
            raise InputError(f"{option} needs subjects that are registered to one template, by the likelihood.")
    if visits and (maps or isinstance(labels, dict)):
        raise InputError("Visits take labels on the template alone, and no --subject-maps.")


def _preparation(cohort: Cohort) -> str:
    steps = ["intensities brought to one scale"] if cohort.rescaled else []
    if moved := sum(not placement.identical for placement in cohort.placements):
        steps.append(f"{moved} placed on the grid of {Path(cohort.reference.name).name} {PLACED[cohort.align]}")
    return "; ".join(steps)
