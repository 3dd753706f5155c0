"""`--labels` of a cohort: one file on the template, or a folder with files for some of the scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..errors import InputError
from ..plugin.image_io import Cohort
from ..plugin.image_io.finding import Search
from .names import candidates
from .options import labels_on


def label_files(labels: Path | None) -> list[Path]:
    if labels is None:
        return []
    search = Search()
    return [Path(source) for source in search.images(search.named([labels]))]


def cohort_labels(
    labels: Path, files: Sequence[Path], cohort: Cohort, notes: dict[str, tuple[str, ...]]
) -> NDArray[Any] | dict[int, NDArray[Any]]:
    """On the cohort's grid. A file in a folder belongs to the scan whose name it holds, or that holds its name."""
    if not labels.is_dir():
        return labels_on(labels, cohort.reference, notes)
    names, found = [Path(name).name for name in cohort.names], dict[int, NDArray[Any]]()
    holding = candidates(cohort.names, {file: file.name for file in files}, labels)
    for file, own in zip(files, candidates(list(map(str, files)), dict(enumerate(names)), labels), strict=True):
        if len(own := own or [i for i, held in enumerate(holding) if file in held]) != 1 or own[0] in found:
            raise InputError(f"{file} must be named after one scan, which has no other file of labels.")
        found[own[0]] = cohort.placements[own[0]].labels(labels_on(file, cohort.scan(own[0]), notes))
    return found
