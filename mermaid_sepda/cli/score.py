"""`sepda score`."""

from pathlib import Path

from ..plugin.image_io.finding import Search
from ..report.folder import ResultFolder
from ..report.model_figures import Presentation
from ..report.record import describe
from ..report.scores import add_scores
from ..report.subjects import add_subject_maps
from .cluster import connected
from .console import finish, tracked
from .covariates import given_covariates
from .fitted import Fitted
from .options import labels_on, voxel_of
from .remarks import remarks
from .subject_table import SubjectTable


def run(
    folder: ResultFolder,
    fit: Path,
    scans: list[Path],
    suffix: str | None,
    table: Path | None,
    covariates: list[str] | None,
    labels: Path | None,
    subject_maps: bool,
    slices: str | None,
    scheduler: str | None,
) -> None:
    fitted, search = Fitted.read(fit), Search(suffix)
    search.skip(folder.path, labels)
    sources, labels = search.images(search.named(scans)), labels or fitted.result.files.get("labels")
    if not folder.begin([*fitted.files, table, labels, *sources], ["scores.csv"]):
        return
    cohort, geometry = fitted.cohort(sources), fitted.result.geometry
    shown, notes = Presentation(geometry, cohort.names, through=voxel_of(slices, geometry)), dict(cohort.notes)
    regions = None if labels is None else labels_on(labels, fitted.template, notes)
    known = given_covariates(fitted.fit, covariates, SubjectTable.read(table).matched(cohort.names) if table else None)
    with connected(scheduler) as client:
        scores = fitted.fit.score(map(cohort.with_gaps, tracked(range(len(cohort)), "Scoring")), known, client=client)
    findings, figures = add_scores(folder, scores, shown, regions, cohort.with_gaps)
    if subject_maps:
        described = [i for i in range(len(cohort)) if i not in scores.problems]
        add_subject_maps(folder, scores, cohort, tracked(described, "Writing"))
    lines, entries = remarks(notes, [], search.passed_over)
    record = describe("score", geometry, None, {"fit": fit, "table": table, "labels": labels}, images=cohort.names)
    finish(folder, record | {"figures": figures} | entries, "Scans held against a cohort", findings | lines)
