"""`sepda register`, and `sepda uncertainty`, which goes on to the posterior."""

from pathlib import Path
from typing import Any

from ..errors import ConvergenceError
from ..plugin.image_io import Cohort, read_image
from ..plugin.image_io.cohort import Align
from ..registration.register import register
from ..report.folder import ResultFolder
from ..report.record import describe
from ..report.registration import add_labels, add_landmarks, add_match, add_posterior
from ..uncertainty.posterior import posterior
from .console import finish, progress
from .options import SettingsFile, described, on_device, read_labels, read_mask
from .tables import read_landmarks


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
    seed, moving, fixed = chosen.seed(seed), read_image(source), read_image(target)
    placement = Cohort([source], fixed, align).placements[0]
    geometry, grid = fixed.geometry, fixed.geometry.grid
    inside = read_mask(mask, geometry, placement.covered())
    regions = None if labels is None else read_labels(labels, moving)
    points = None if landmarks is None else read_landmarks(landmarks, geometry, moving.geometry)
    options: dict[str, Any] = chosen.registration(grid) | ({} if affine is None else {"affine": affine})

    first, second = (on_device(image, device) for image in (placement.image(moving.data), fixed.data))
    with progress("Registering") as report:
        match = register(first, second, grid.spacing, inside, progress=report, **options)
    post = None
    if folder.command == "uncertainty" and match.converged:
        with progress("Posterior") as report:
            post = posterior(match, seed=seed, progress=report)

    summary = {"Images": f"{source.name} onto {target.name}, {described(geometry)}", "Solver": match.message}
    figures = {"converged": match.converged, "alpha": match.alpha, "noise_sd": match.noise_sd}
    parts = [add_match(folder, match, moving, placement, inside)]
    if post is not None:
        parts.append(add_posterior(folder, post, geometry, inside))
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
    finish(folder, record, "Registration" if post is None else "Uncertainty of a registration", summary)
    if not match.converged:
        raise ConvergenceError(f"The registration has not converged, so it has no error bars. {match.message}")
