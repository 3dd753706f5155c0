"""`sepda estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..api.estimate import estimate
from ..errors import InputError
from ..plugin.image_io import Cohort, Scan
from ..plugin.image_io.cohort import Align
from ..plugin.image_io.finding import Search, Source
from ..plugin.image_io.gaps import read_with_gaps, with_nan
from ..registration.affine import Motion
from ..report.fit import EXAMPLES, TITLE, add_fit
from ..report.folder import ResultFolder
from ..report.model_figures import Presentation
from ..report.progress import Journal
from ..report.record import MODEL, describe
from ..report.studies import add_regions
from ..report.subjects import add_subject_maps
from .cluster import connected
from .console import finish, progress, tracked
from .covariates import listed
from .labels import cohort_labels, label_files
from .options import SettingsFile, described, mask_on, on_device, voxel_of
from .remarks import remarks
from .subject_table import SubjectTable
from .unused import SMOOTHER
from .visits import read_pairs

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
NO_TEMPLATE = "holds several images, so it is no template. To estimate one, add --no-template."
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
    search, visits = Search(suffix), read_pairs(pairs) if pairs else None
    rows, files, columns = SubjectTable.read(table) if table else None, list(files or ()), listed(covariates)
    while rows and columns and files and not files[-1].exists() and rows.has(str(files[-1])):
        columns.insert(len(listed(covariates)), str(files.pop()))  # they were typed with spaces between them
    named, own_labels = search.named(files), label_files(labels)
    first_is_subject = rows is not None and len(named) > 1 and rows.lists(str(named[0]))
    template = _template(search, named.pop(0)) if len(named) > 1 and not (no_template or first_is_subject) else None
    if visits:
        subjects = [_visit(search, visit, pairs) for visit in (*visits.baselines, *visits.followups)]
    elif rows and not named:
        subjects = [_visit(search, file, table) for file in rows.files()]
    else:  # the template and the mask often lie among the scans
        search.skip(template, mask, labels, folder.path)
        subjects = list({Path(source).resolve(): source for source in search.images(named)}.values())
    results = ["amplitudes.csv", "subjects.csv", "modes.csv", MODEL, *(name + folder.suffix for name in IMAGES)]
    read = [template, pairs, table, mask, *own_labels, *chosen.files(noise, momentum), *subjects]
    if not folder.begin(read, results):
        return

    reference = None if template is None else _one_image(template)
    cohort = Cohort(subjects, reference, align, tracked)
    if not named and len(cohort) != len(subjects):
        raise InputError(f"{pairs or table} names a file or folder that holds several images.")
    geometry, grid, first = cohort.geometry, cohort.geometry.grid, len(visits.baselines) if visits else 0
    notes = ({str(template): reference.notes} if reference else {}) | cohort.notes
    inside, layout = mask_on(mask, geometry, np.ones(geometry.shape, bool), notes), chosen.noise(noise, geometry)
    if noise is None and wanted.noise.learned and wanted.estimation.method in (None, "likelihood"):
        layout = None
    drift = chosen.momentum(momentum, geometry)
    if drift is None and wanted.momentum.freeze:
        drift = np.zeros((grid.dim, *grid.shape), np.float32)
    given: Any = None if reference is None or wanted.estimation.template == "estimate" else with_nan(reference)
    years, through = visits.years if visits else None, voxel_of(slices, geometry)
    rows = rows and rows.matched(cohort.names)
    people, when, yearly = (rows and rows.visits(times)) or (None, None, visits is not None)
    known = rows.covariates(columns) if rows and columns else None
    regions = labels and cohort_labels(labels, own_labels, cohort, notes)
    _check_registered(wanted.estimation, layout, bool(visits or people), subject_maps, regions, bool(columns))
    terms = [x for term in (layout.terms if layout else ()) for x in (term.name, *term.arguments().values())]
    kept = folder.progress(chosen.model, *cohort.contents(), inside, drift, years, people, when, *terms)

    shown = Presentation(geometry, cohort.names[first:], through=through, yearly=yearly)
    with connected(scheduler) as cluster, progress("Fitting") as report:
        given = None if given is None else on_device(given, device)
        fit = estimate(
            (on_device(cohort.with_gaps(i), device) for i in range(first)) if visits else given,
            (on_device(cohort.with_gaps(i), device) for i in range(first, len(cohort))),
            layout,
            drift,
            grid.spacing,
            inside,
            covariates=known,
            subjects=people,
            times=when,
            intervals=years,
            kernel=chosen.kernel(grid),
            pose=POSES.get(align, wanted.estimation.pose),
            names=shown.short_names,
            progress=report,
            client=Journal(kept, on_device(0, device), cluster),
            **chosen.estimator(),
        )

    if people and fit.change is None:  # a layout is fitted to the visits that follow another
        earliest = {
            person: i for _, person, i in sorted(zip(when or (), people, range(len(people)), strict=True), reverse=True)
        }
        shown = replace(shown, names=[name for i, name in enumerate(shown.names) if earliest[people[i]] != i])
    summary = {
        "Images": f"{fit.count} {'pairs' if visits else 'visits' if people else 'subjects'} on {described(geometry)}"
    }
    if not visits:
        summary["Template"] = "estimated from the subjects" if given is None else Path(cohort.reference.name).name
    if preparation := _preparation(cohort):
        summary["Preparation"] = preparation
    if rows and rows.spare:
        summary["Rows without a scan"] = f"{len(rows.spare)}, on lines {', '.join(map(str, rows.spare[:20]))}"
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
    inputs = {
        "template": Path(template) if template else None,
        "pairs": pairs,
        "table": table,
        "labels": labels,
        "mask": mask,
        "noise": noise,
        "momentum": momentum,
    }
    record = describe("estimate", geometry, fit.noise, inputs, settings=chosen.model, seed=chosen.seed(seed))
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


def _template(search: Search, named: Source) -> Source:
    """`--suffix` is for the subjects alone."""
    own = Search()
    found = own.images([named])
    if len(found) > 1:
        raise InputError(f"{named} {NO_TEMPLATE}")
    search.passed_over |= own.passed_over
    return found[0]


def _one_image(template: Source) -> Scan:
    scans = read_with_gaps(template)
    if len(scans) > 1:
        raise InputError(f"{template} {NO_TEMPLATE}")
    return scans[0]


def _visit(search: Search, path: Path, table: Path | None) -> Source:
    found = search.images(search.named([path]))
    if len(found) != 1:
        raise InputError(f"{table} names {path}, which gives {len(found)} images where one is needed.")
    return found[0]


def _preparation(cohort: Cohort) -> str:
    steps = ["intensities brought to one scale"] if cohort.rescaled else []
    if moved := sum(not placement.identical for placement in cohort.placements):
        steps.append(f"{moved} placed on the grid of {Path(cohort.reference.name).name} {PLACED[cohort.align]}")
    return "; ".join(steps)
