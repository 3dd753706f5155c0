"""A noise fit as images, tables and figures, in physical units."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..estimation.fit import FittedModel
from ..geometry.foreground import foreground
from ..noise.base import Noise
from ..plugin.image_io import Geometry, write_covariance, write_image, write_vectors
from .figures import plot_amplitudes, plot_atypicality, plot_convergence, plot_maps
from .folder import ResultFolder
from .record import StoredNoise, plain


def profile_columns(noise: Noise, geometry: Geometry) -> dict[str, Any]:
    """What tells the noise's amplitudes apart, in their flattened order: the profile, its place, the phase and axis."""
    stored, unit, dim = StoredNoise.of(noise, geometry), geometry.unit, len(geometry.shape)
    shape = np.shape(stored.amplitudes)
    phase, profile, axis = np.indices((1,) * (len(shape) < 3) + shape + (1,) * (len(shape) < 2)).reshape(3, -1)
    columns: dict[str, Any] = {"profile": profile}
    if stored.centres is not None:
        columns |= {f"{'xyz'[i]}_{unit}": np.array(stored.centres)[profile, i] for i in geometry.world_axes}
        columns[f"width_{unit}"] = np.broadcast_to(np.array(stored.width), len(stored.centres))[profile]
    if phase.any():
        columns["phase"] = phase
    if axis.any():
        columns["along"] = np.array(["slice", "row", "col"][-dim:])[axis]
    return columns


def add_fit(
    folder: ResultFolder,
    fit: FittedModel,
    geometry: Geometry,
    names: Sequence[str],
    mask: NDArray[np.bool_] | None = None,
    yearly: bool = False,
) -> tuple[dict[str, str], dict[str, Any]]:
    """Writes the fit. Returns its findings in words, and as numbers for the record."""
    template, sd, scale = plain(fit.template), plain(fit.displacement_sd), geometry.grid.scale
    low, high = np.moveaxis(plain(fit.displacement_sd_interval), -1, 0)
    images = {"template": template, "displacement_sd": sd, "displacement_sd_low": low}
    for name, image in (images | {"displacement_sd_high": high.clip(max=scale)}).items():
        write_image(folder.image(name), image, geometry)
    write_covariance(folder.image("covariance/covariance"), plain(fit.displacement_covariance), geometry)
    if plain(fit.momentum).any():
        write_vectors(folder.field("momentum", geometry), plain(fit.momentum), geometry)

    region, unit = foreground(template, mask), geometry.unit + " after a year" * yearly
    figure = plot_maps({"Random displacement": sd}, geometry, f"SD ({unit})", template, region)
    caption = "How far a point of the template moves at random between subjects: the standard deviation along an axis."
    folder.add_figure("variability.png", figure, caption)
    constrained = _add_amplitudes(folder, fit, geometry, geometry.unit + "/\u221ayear" * yearly)

    median, largest = float(np.median(sd[region])), float(sd[region].max())
    findings = {
        "Noise": f"{len(constrained)} amplitudes, {constrained.sum()} of them constrained by the images",
        "Displacement SD": f"median {median:.3g}, largest {largest:.3g} {unit}, over the anatomy",
    }
    figures = {"subjects": fit.count, "median_sd": median, "largest_sd": largest}
    if variances := fit.variance_images():
        observed, predicted = map(plain, variances)
        share = figures["predicted_over_observed"] = _add_variances(folder, observed, predicted, geometry, mask)
        findings["Image variance"] = f"the fitted noise predicts {share:.0%} of what is observed"
    if fit.explained_variance is not None:
        findings["Explained"] = f"{fit.explained_variance:.0%} of held-out subjects' difference from their reference"
    if fit.atypicality is not None:
        scores, start = plain(fit.atypicality), os.path.commonpath([os.path.abspath(os.path.dirname(n)) for n in names])
        short = [os.path.relpath(name, start) for name in names]
        folder.add_table("subjects.csv", {"image": short, "atypicality": scores})
        caption = "Each subject's squared deformation over what the model expects. Typical subjects are near 1."
        folder.add_figure("subjects.png", plot_atypicality(short, scores), caption)
        findings["Most atypical"] = f"{short[scores.argmax()]} ({scores.max():.3g}; typical is 1)"
    if fit.history:
        caption = (
            "Convergence: what the subjects' registrations leave of the images' variance. "
            "It steps up wherever the fit moves on to a finer resolution."
        )
        folder.add_figure("convergence.png", plot_convergence(fit.history, "round of registration"), caption)
    return findings, figures | {"explained_variance": fit.explained_variance, "history": list(fit.history)}


def _add_variances(
    folder: ResultFolder, observed: NDArray[Any], predicted: NDArray[Any], geometry: Geometry, mask: NDArray[Any] | None
) -> float:
    """Returns the predicted variance over the observed, summed within the mask."""
    write_image(folder.image("variance_observed"), observed, geometry)
    write_image(folder.image("variance_predicted"), predicted, geometry)
    maps = {"Observed": np.sqrt(observed.clip(0)), "Predicted by the fitted noise": np.sqrt(predicted.clip(0))}
    caption = (
        "The variance of intensity between subjects, shown as its square root. What is observed beyond the prediction "
        "is pixel noise, a difference in contrast, or anatomy too fine for the noise fields."
    )
    figure = plot_maps(maps, geometry, "SD of intensity", region=mask, colours="magma")
    folder.add_figure("variance.png", figure, caption)
    inside = ... if mask is None else mask
    return float(predicted[inside].sum() / observed[inside].sum().clip(np.finfo(np.float32).tiny))


def _add_amplitudes(folder: ResultFolder, fit: FittedModel, geometry: Geometry, unit: str) -> NDArray[np.bool_]:
    scale, constrained = geometry.grid.scale, plain(fit.constrained).ravel()
    amplitudes, errors = (plain(values).ravel() * scale for values in (fit.noise.amplitudes, fit.standard_errors))
    limits = plain(fit.amplitude_intervals).reshape(-1, 2) * scale
    measured = {"amplitude": amplitudes, "standard_error": errors, "low": limits[:, 0], "high": limits[:, 1]}
    columns = profile_columns(fit.noise, geometry)
    columns |= {f"{name}_{geometry.unit}": np.where(constrained, values, np.nan) for name, values in measured.items()}
    folder.add_table("amplitudes.csv", columns | {"constrained": constrained})
    caption = "The amplitude of each noise profile. The images say nothing of one that lies over flat background."
    folder.add_figure("amplitudes.png", plot_amplitudes(amplitudes, limits, constrained, unit), caption)
    return np.asarray(constrained)
