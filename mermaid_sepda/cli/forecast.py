"""`sepda forecast`."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from ..plugin.image_io.finding import Search
from ..report.cells import as_number
from ..report.folder import ResultFolder
from ..report.forecast import add_forecast
from ..report.model_figures import Presentation
from ..report.record import describe
from .console import finish
from .covariates import given_covariates, listed
from .fitted import Fitted
from .options import labels_on, voxel_of
from .remarks import remarks


def run(
    folder: ResultFolder,
    fit: Path,
    scans: list[Path],
    times: str,
    at: float,
    count: int,
    covariates: list[str] | None,
    labels: Path | None,
    slices: str | None,
    seed: int | None,
) -> None:
    fitted, search = Fitted.read(fit), Search()
    sources, labels = search.images(search.named(scans)), labels or fitted.result.files.get("labels")
    if not folder.begin([*fitted.files, labels, *sources], [f"expected{folder.suffix}"]):
        return
    cohort, geometry, seed = fitted.cohort(sources), fitted.result.geometry, seed or 0
    when = [as_number(word, ".") for word in listed([times])]
    if len(when) != len(cohort) or not np.isfinite(when).all():
        raise InputError(f"--times needs a number for each of the {len(cohort)} scans, between commas, as in 0,1.5.")
    shown, notes = Presentation(geometry, cohort.names, through=voxel_of(slices, geometry)), dict(cohort.notes)
    regions = None if labels is None else labels_on(labels, fitted.template, notes)
    images = np.stack([cohort.with_gaps(i) for i in range(len(cohort))])
    drawn = fitted.fit.forecast(images, when, at, count, seed, given_covariates(fitted.fit, covariates))
    findings = add_forecast(folder, fitted.fit, images[int(np.argmax(when))], drawn, shown, regions)
    summary = {"Forecast": f"{count} draws at time {at:g}, from {len(cohort)} visits, the last at {max(when):g}"}
    lines, entries = remarks(notes, [], search.passed_over)
    record = describe("forecast", geometry, None, {"fit": fit, "labels": labels}, images=cohort.names, seed=seed)
    finish(folder, record | entries, "One person's future", summary | findings | lines)
