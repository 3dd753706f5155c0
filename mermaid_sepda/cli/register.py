"""`sepda register`."""

from pathlib import Path
from typing import Any

from ..errors import ConvergenceError
from ..plugin.image_io import Cohort, read_image
from ..plugin.image_io.cohort import Align
from ..report.folder import ResultFolder
from ..report.record import describe
from ..report.registration import add_labels, add_landmarks, add_match, add_posterior
from ..uncertainty.posterior import posterior
from ..uncertainty.registration import register
from .console import finish, progress
from .options import SettingsFile, described, on_device, read_labels, read_mask
from .tables import read_landmarks


def run(
    folder: ResultFolder,
    source_file: Path,
    target_file: Path,
    mask_file: Path | None,
    labels_file: Path | None,
    landmarks_file: Path | None,
    placement_sd: float,
    with_posterior: bool,
    affine: bool | None,
    settings_file: Path | None,
    align: Align,
    seed: int,
    device: str,
) -> None:
    settings = SettingsFile.read(settings_file)
    source, target = read_image(source_file), read_image(target_file)
    placement = Cohort([source_file], target, align).placements[0]
    geometry, grid = target.geometry, target.geometry.grid
    mask = read_mask(mask_file, geometry, placement.covered())
    labels = None if labels_file is None else read_labels(labels_file, source)
    landmarks = None if landmarks_file is None else read_landmarks(landmarks_file, geometry, source.geometry)
    options: dict[str, Any] = settings.registration(grid) | ({} if affine is None else {"affine": affine})

    moving, fixed = (on_device(image, device) for image in (placement.image(source.data), target.data))
    with progress("Registering") as report:
        match = register(moving, fixed, grid.spacing, mask, progress=report, **options)
    post = None
    if with_posterior and match.converged:
        with progress("Posterior") as report:
            post = posterior(match, seed=seed, progress=report)

    summary = {"Grid": described(geometry), "Solver": match.message}
    figures = {"converged": match.converged, "alpha": match.alpha, "noise_sd": match.noise_sd}
    parts = [add_match(folder, match, source, placement, mask)]
    if post is not None:
        parts.append(add_posterior(folder, post, geometry, mask))
    if labels is not None:
        add_labels(folder, match, post, labels, placement, seed)
    if landmarks is not None:
        points = landmarks.names, landmarks.target, landmarks.source
        parts.append(add_landmarks(folder, match, post, placement, *points, placement_sd))
    for findings, numbers in parts:
        summary |= findings
        figures |= numbers
    inputs = {
        "source": source_file,
        "target": target_file,
        "mask": mask_file,
        "labels": labels_file,
        "landmarks": landmarks_file,
    }
    record = describe("register", geometry, None, inputs, settings=settings.model, seed=seed, figures=figures)
    finish(folder, record, "Registration", summary)
    if not match.converged:
        raise ConvergenceError(f"The registration has not converged, so it has no error bars. {match.message}")
