"""`sepda register`, and `sepda uncertainty`, which goes on to the posterior."""

from pathlib import Path
from typing import Any

from ..errors import ConvergenceError, InputError
from ..plugin.image_io import Cohort, Scan, read_image
from ..plugin.image_io.cohort import Align
from ..registration.register import register
from ..report.folder import ResultFolder
from ..report.record import describe
from ..report.registration import add_labels, add_landmarks, add_match, add_posterior
from ..uncertainty.posterior import posterior
from .console import finish, progress
from .landmarks import Landmarks, read_landmarks
from .options import SettingsFile, described, labels_on, mask_on, on_device
from .remarks import remarks
from .unused import SMOOTHER

IMAGES = ("warped", "jacobian", "displacement", "inverse_displacement", "momentum")


def run(
    folder: ResultFolder,
    source: Path,
    target: Path,
    mask: Path | None,
    labels: Path | None,
    landmarks: Path | None,
    affine: bool | None,
    align: Align,
    settings: Path | None,
    seed: int | None,
    device: str,
    placement_sd: float = 0.0,
) -> None:
    chosen = SettingsFile.read(settings)
    unused = _unused(chosen, affine, seed)
    results = [name + folder.suffix for name in IMAGES + ("warped_labels",) * bool(labels)]
    if not folder.begin(
        [source, target, mask, labels, landmarks, settings], results + ["landmarks.csv"] * bool(landmarks)
    ):
        return
    seed, moving, fixed = chosen.seed(seed), read_image(source), read_image(target)
    pair, notes = Cohort([source], fixed, align), {scan.name: scan.notes for scan in (moving, fixed)}
    placement, geometry, grid = pair.placements[0], fixed.geometry, fixed.geometry.grid
    inside = mask_on(mask, geometry, pair.coverage(), notes)
    regions = None if labels is None else labels_on(labels, moving, notes)
    points = None if landmarks is None else _landmarks(landmarks, fixed, moving)
    options: dict[str, Any] = chosen.registration(grid) | ({} if affine is None else {"affine": affine})

    first, second = (on_device(image, device) for image in (placement.image(moving.data), fixed.data))
    with progress("Registering") as report:
        match = register(first, second, grid.spacing, inside, progress=report, **options)
    post = None
    if folder.command == "uncertainty" and match.converged:
        with progress("Posterior") as report:
            post = posterior(match, seed=seed, progress=report)

    lines, entries = remarks(notes, unused)
    summary = {"Images": f"{source.name} onto {target.name}, {described(geometry)}", **lines, "Solver": match.message}
    figures = {"converged": match.converged, "alpha": match.alpha, "noise_sd": match.noise_sd}
    parts = [add_match(folder, match, moving, placement, inside)]
    if post is not None:
        parts.append(add_posterior(folder, post, placement, inside))
    if regions is not None:
        add_labels(folder, match, post, regions, placement, seed)
    if points is not None:
        parts.append(
            add_landmarks(folder, match, post, placement, points.names, points.target, points.source, placement_sd)
        )
    for findings, numbers in parts:
        summary |= findings
        figures |= numbers
    inputs = {"source": source, "target": target, "mask": mask, "labels": labels, "landmarks": landmarks}
    record = describe(folder.command, geometry, None, inputs, settings=chosen.model, seed=seed, figures=figures)
    finish(folder, record | entries, "Registration" if post is None else "Uncertainty of a registration", summary)
    if not match.converged:
        raise ConvergenceError(f"The registration has not converged, so it has no error bars. {match.message}")


def _unused(chosen: SettingsFile, affine: bool | None, seed: int | None) -> list[str]:
    laplace: Any = chosen.all_sections()["laplace"]
    sobolev = laplace.prior == "sobolev"
    passed = {"affine" if affine is not None else None, None if sobolev else "operator"}
    read = [f"laplace.{key}" for key in type(laplace).model_fields if key not in passed]
    return chosen.unused(
        *read, "similarity_measure.type", None if sobolev else SMOOTHER, "sampling.seed" if seed is None else None
    )


def _landmarks(path: Path, target: Scan, source: Scan) -> Landmarks:
    points = read_landmarks(path, target.geometry, source.geometry)
    for scan, in_voxels in zip((target, source), points.in_voxels, strict=True):
        if scan.resampled and in_voxels:
            raise InputError(
                f"{path} counts voxels of {scan.name}, which was resampled since its slices are uneven or tilted. "
                "Give the points as x, y and z."
            )
    return points
