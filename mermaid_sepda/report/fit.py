"""A noise fit as images, tables and figures, in physical units."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.resemblance import drawn_scores
from ..analysis.sampling import sample
from ..errors import ConvergenceError, InputError
from ..estimation.fit import FittedModel
from ..estimation.storage import to_arrays
from ..noise.base import Noise
from ..noise.families import RadialNoise
from ..plugin.image_io import Geometry, write_covariance, write_image, write_vectors
from ..plugin.image_io.scan import AXES
from .charts import plot_amplitudes, plot_atypicality, plot_check, plot_convergence
from .figures import plot_maps
from .folder import Findings, ResultFolder
from .model_figures import Presentation, anatomy_of, geometry_for, plot_modes, plot_variability
from .record import MODEL, describe, plain
from .studies import add_change, add_effects

TITLE = "Variability of a cohort"
WRITTEN_MODES, MODE_VOXELS = 10, 2**24
"""As images, and fewer if together they would have more voxels. The model file has them all."""
EXAMPLES = {2: 4, 3: 1}
"""Drawn subjects in the report, and as many real ones."""


def save_fit(fit: FittedModel, path: Path, geometry: Geometry | None, overwrite: bool) -> None:
    geometry = geometry_for(fit, geometry)
    if geometry.shape != fit.grid.shape or not np.allclose(geometry.spacing, fit.grid.spacing, rtol=1e-4):
        raise InputError(f"geometry must have the fit's shape {fit.grid.shape} and spacing {fit.grid.spacing}.")
    with ResultFolder(path, "estimate", overwrite) as folder:
        folder.begin([])
        names = [f"images[{i}]" for i in range(fit.count + len(fit.left_out))]
        findings, figures = add_fit(folder, fit, Presentation(geometry, names))
        record = describe("estimate", geometry, fit.noise, {}, settings={}, figures=figures)
        folder.finish(record, TITLE, {"Images": f"{fit.count} subjects"} | findings)


def profile_columns(noise: Noise, geometry: Geometry) -> dict[str, Any]:
    """What tells the noise's amplitudes apart, in their flattened order: the profile, its place, the phase and axis."""
    grid, unit, dim = geometry.grid, geometry.unit, len(geometry.shape)
    shape = np.shape(noise.amplitudes) or (noise.count(dim),)
    phase, profile, axis = np.indices((1,) * (len(shape) < 3) + shape + (1,) * (len(shape) < 2)).reshape(3, -1)
    columns: dict[str, Any] = {"profile": profile}
    if isinstance(noise, RadialNoise):
        centres = geometry.to_world(plain(noise.centres) / grid.step)
        columns |= {f"{'xyz'[i]}_{unit}": centres[profile, i] for i in geometry.world_axes}
        columns[f"width_{unit}"] = np.broadcast_to(plain(noise.width) * grid.scale, len(centres))[profile]
    if phase.any():
        columns["phase"] = phase
    if axis.any():
        columns["along"] = np.array(AXES[-dim:])[axis]
    return columns


def add_fit(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    """Writes the fit."""
    np.savez(folder.file(MODEL), **to_arrays(fit))  # type: ignore[arg-type]
    findings: dict[str, str] = {}
    figures = {"subjects": fit.count}
    for part in (add_effects, add_change, _add_variability, _add_modes, _add_draws, _add_diagnostics, _add_subjects):
        words, numbers = part(folder, fit, shown)
        findings |= words
        figures |= numbers
    return findings, figures


def _add_variability(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    geometry, template, sd = shown.geometry, plain(fit.template), plain(fit.displacement_sd)
    low, high = np.moveaxis(plain(fit.displacement_sd_interval), -1, 0)
    images = {"template": template, "displacement_sd": sd, "displacement_sd_low": low}
    for name, image in (
        images | {"displacement_sd_high": high.clip(max=max(geometry.grid.scale, 2 * sd.max()))}
    ).items():
        write_image(folder.image(name), image, geometry)
    for name, image in {"measured": fit.measured, "subject_counts": fit.subject_counts}.items():
        write_image(folder.image(name), plain(image).astype(np.int32), geometry, labels=True)
    write_covariance(folder.image("covariance/covariance"), plain(fit.displacement_covariance), geometry)
    if plain(fit.momentum).any():
        write_vectors(folder.field("momentum", geometry), plain(fit.momentum), geometry)

    figure = plot_maps({"Template": template}, geometry, "intensity", colours="gray", through=shown.through)
    folder.add_figure("template.png", figure, "The anatomy that every subject is a deformation of.")
    unit = geometry.unit + f" after {shown.unit_time}" * (shown.yearly or fit.change is not None)
    caption = (
        "How far a point of the template moves at random between subjects: the standard deviation along an axis, "
        "between its 95% limits. Lines are the template's edges. Grey is not measured."
    )
    folder.add_figure("variability.png", plot_variability(fit, geometry, shown.through, unit), caption)
    anatomy = anatomy_of(fit)
    region = anatomy & plain(fit.measured) if (anatomy & plain(fit.measured)).any() else anatomy
    median, largest, missing = (
        float(np.median(sd[region])),
        float(sd[region].max()),
        1 - plain(fit.measured)[anatomy].mean(),
    )
    findings = {"Displacement SD": f"median {median:.3g}, largest {largest:.3g} {unit}, over the anatomy"}
    if missing > 0.005:
        findings["Not measured"] = f"{missing:.0%} of the anatomy"
    if any(fit.pose_sd):
        shift, turn = fit.pose_sd
        findings["Pose"] = f"kept out: shifts of {shift:.2g} {geometry.unit} and turns of {turn:.2g} degrees SD"
    return findings, {"median_sd": median, "largest_sd": largest, "pose_sd": list(fit.pose_sd)}


def _add_modes(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    geometry, shares = shown.geometry, plain(fit.mode_shares)
    count = min(WRITTEN_MODES, max(1, MODE_VOXELS // int(np.prod(geometry.shape))))
    for i, mode in enumerate(plain(fit.mode_fields(count)), 1):
        write_vectors(folder.field(f"modes/mode_{i:02}", geometry), mode * fit.grid.scale, geometry)
    folder.add_table("modes.csv", {"mode": range(1, len(shares) + 1), "share": shares, "cumulative": shares.cumsum()})
    caption = (
        "The template, deformed by two standard deviations along the leading modes, with their shares of the variance."
    )
    folder.add_figure("modes.png", plot_modes(fit, geometry, shown.through), caption)
    count, constrained = plain(fit.constrained).size, plain(fit.constrained).sum()
    if fit.change is not None:
        words = f"{count} learned fields of the change that lasts"
    elif fit.rank is None:
        words = f"{count} amplitudes, {constrained} of them constrained by the images"
    else:
        words = f"{count} learned fields, from {fit.rank} components of the cohort and a smooth remainder"
    return {"Noise": words}, {"rank": fit.rank}


def _add_draws(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    if fit.check is None:
        return {}, {}
    try:
        drawn = plain(sample(fit, EXAMPLES[fit.grid.dim], 0, None, False, tolerance=0.3).images)
    except ConvergenceError as error:
        return {"Draws": str(error)}, {}
    real = {f"Subject {i + 1}": _like(image, drawn[0]) for i, image in enumerate(shown.examples)}
    images = {f"Drawn {i + 1}": image for i, image in enumerate(drawn)} | real
    figure = plot_maps(images, shown.geometry, "intensity", colours="gray", through=shown.through, across=len(drawn))
    folder.add_figure("samples.png", figure, "Subjects drawn from the model" + ", and real ones" * bool(real) + ".")
    if len(held_out := plain(fit.check.scores)) < 3:
        return {}, {}
    scores = plain(drawn_scores(fit))
    ratios = scores.std(0, ddof=1) / held_out.std(0, ddof=1).clip(1e-12)
    caption = (
        "Do drawn subjects vary as real ones do? The main ways in which two thirds of the images differ, found with no "
        "registration, and the spread along them of the other third and of draws. It should be alike. Draws fall short "
        "where the images differ by more than deformation, or the noise cannot make the anatomy."
    )
    folder.add_figure("check.png", plot_check(held_out, scores), caption)
    words = f"draws spread {', '.join(f'{x:.2f}' for x in ratios)} times as far as {len(held_out)} held-out subjects"
    return {"Held-out check": f"{words} along the images' leading components"}, {"drawn_over_real": ratios.tolist()}


def _like(image: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    known = np.isfinite(image)
    return np.asarray((image - image[known].mean()) * (other[known].std() / image[known].std()) + other[known].mean())


def _add_diagnostics(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    geometry, findings = shown.geometry, {}
    figures = {
        "explained_variance": fit.explained_variance,
        "history": list(fit.history),
        "corrections": fit.corrections,
    }
    _add_amplitudes(folder, fit, geometry, geometry.unit + "/\u221ayear" * shown.yearly)
    if variances := fit.variance_images():
        observed, predicted = map(plain, variances)
        share = _add_variances(folder, observed, predicted, shown, plain(fit.subject_counts) > 0)
        findings["Image variance"] = f"the fitted noise predicts {share:.0%} of what is observed"
        figures["predicted_over_observed"] = share
    if fit.explained_variance is not None:
        findings["Explained"] = f"{fit.explained_variance:.0%} of held-out subjects' difference from their reference"
    if fit.corrections:
        findings["Corrections"] = ", ".join(fit.corrections).replace("_", " ")
    if fit.history:
        caption = (
            "Convergence: what the subjects' registrations leave of the images' variance. "
            "It steps up wherever the fit moves on to a finer resolution."
        )
        folder.add_figure("convergence.png", plot_convergence(fit.history, "round of registration"), caption)
    return findings, figures


def _add_subjects(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    names, findings = shown.short_names, {}
    left_out = {names[i]: reason for i, reason in fit.left_out.items()}
    if left_out:
        findings["Left out"] = "; ".join(f"{name} ({reason})" for name, reason in left_out.items())
    if fit.atypicality is not None:
        scores, counts = plain(fit.atypicality), np.array([i not in fit.left_out for i in range(len(names))])
        columns: dict[str, Any] = {"image": names, "atypicality": np.where(np.isfinite(scores), scores, np.nan)}
        columns["left_out"] = [fit.left_out.get(i, "") for i in range(len(names))]
        loadings = [] if fit.loadings is None else plain(fit.loadings).T[:WRITTEN_MODES]
        folder.add_table("subjects.csv", columns | {f"mode_{i}": x for i, x in enumerate(loadings, 1)})
        kept, scores = np.array(names)[counts].tolist(), scores[counts]
        caption = "Each subject's squared deformation over what the model expects. Typical subjects are near 1."
        folder.add_figure("subjects.png", plot_atypicality(kept, scores), caption)
        findings["Most atypical"] = f"{kept[scores.argmax()]} ({scores.max():.3g}; typical is 1)"
    return findings, {"left_out": left_out}


def _add_variances(
    folder: ResultFolder, observed: NDArray[Any], predicted: NDArray[Any], shown: Presentation, inside: NDArray[Any]
) -> float:
    """Returns the predicted variance over the observed, summed `inside`."""
    geometry = shown.geometry
    write_image(folder.image("variance_observed"), observed, geometry)
    write_image(folder.image("variance_predicted"), predicted, geometry)
    maps = {"Observed": np.sqrt(observed.clip(0)), "Predicted by the fitted noise": np.sqrt(predicted.clip(0))}
    caption = (
        "The variance of intensity between subjects, shown as its square root. What is observed beyond the prediction "
        "is pixel noise, a difference in contrast, or anatomy too fine for the noise fields."
    )
    figure = plot_maps(maps, geometry, "SD of intensity", region=inside, colours="magma", through=shown.through)
    folder.add_figure("variance.png", figure, caption)
    return float(predicted[inside].sum() / observed[inside].sum().clip(np.finfo(np.float32).tiny))


def _add_amplitudes(folder: ResultFolder, fit: FittedModel, geometry: Geometry, unit: str) -> None:
    scale, constrained = geometry.grid.scale, plain(fit.constrained).ravel()
    amplitudes, errors = (plain(values).ravel() * scale for values in (fit.noise.amplitudes, fit.standard_errors))
    limits = plain(fit.amplitude_intervals).reshape(-1, 2) * scale
    measured = {"amplitude": amplitudes, "standard_error": errors, "low": limits[:, 0], "high": limits[:, 1]}
    columns = profile_columns(fit.noise, geometry)
    columns |= {f"{name}_{geometry.unit}": np.where(constrained, values, np.nan) for name, values in measured.items()}
    folder.add_table("amplitudes.csv", columns | {"constrained": constrained})
    if fit.rank is not None:
        return
    caption = "The amplitude of each noise profile. The images say nothing of one that lies over flat background."
    folder.add_figure("amplitudes.png", plot_amplitudes(amplitudes, limits, constrained, unit), caption)
