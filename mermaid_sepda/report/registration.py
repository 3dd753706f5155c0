"""A registration and its posterior as images, tables and figures. The source's own file is what gets warped."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtri

from ..geometry.foreground import foreground
from ..geometry.reading import nearest
from ..geometry.spline import Spline
from ..plugin.image_io import Placement, Scan, write_covariance, write_image, write_map, write_vectors
from ..registration.register import Registration
from ..uncertainty.posterior import Posterior
from .figures import PLANES, chart, plain_ticks, plot_convergence, plot_maps, viewing
from .folder import ResultFolder
from .record import plain
from .uncertainty import plot_ellipses, plot_spectrum

Findings: TypeAlias = tuple[dict[str, str], dict[str, Any]]  # in words, and as numbers for the record


def _source_voxels(match: Registration, placement: Placement) -> torch.Tensor:
    """Where each target voxel lies in the source's file, `[d, *grid]`."""
    index = placement(np.moveaxis(plain(match.map), 0, -1) / match.grid.step)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(index, -1, 0), np.float32))


def _within(voxels: torch.Tensor, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Whether `voxels` `[d, *grid]` lie in an image of `shape`. Beyond it there is nothing to carry over."""
    return np.asarray(np.all([abs(x + 0.5 - n / 2) <= n / 2 for x, n in zip(voxels.numpy(), shape, strict=True)], 0))


def _to_source(placement: Placement) -> NDArray[Any]:
    """`[d, d]`: takes errors found on the target's grid to the source's world, if the two have one unit."""
    return placement.linear if placement.own.unit == placement.common.unit else np.eye(len(placement.matrix))


def _inverse_on_source(match: Registration, placement: Placement) -> NDArray[Any]:
    """The inverse map on the grid of the source's file, in that grid's units."""
    inverse, own = torch.as_tensor(match.inverse_map).cpu(), placement.own
    shifts = match.grid.to_index(inverse - match.grid.identity(inverse)).numpy()
    moved = np.stack([placement.inverse.image(shift) for shift in shifts], -1) @ placement.matrix.T
    return np.moveaxis((np.moveaxis(np.indices(own.shape), 0, -1) + moved) * own.grid.step, -1, 0)


def add_match(
    folder: ResultFolder, match: Registration, source: Scan, placement: Placement, mask: NDArray[np.bool_] | None
) -> Findings:
    geometry, target, voxels = placement.common, plain(match.target), _source_voxels(match, placement)
    jacobian = plain(match.jacobian) * np.linalg.det(placement.linear)
    warped = Spline(torch.from_numpy(source.data))(voxels[None])[0].numpy() * _within(voxels, source.data.shape)
    write_image(folder.image("warped"), warped, geometry)
    write_image(folder.image("jacobian"), jacobian, geometry)
    write_map(folder.field("displacement", geometry), plain(match.map), placement)
    write_map(
        folder.field("inverse_displacement", source.geometry), _inverse_on_source(match, placement), placement.inverse
    )
    write_vectors(folder.field("momentum", geometry), plain(match.momentum), geometry)

    moving = {"source": plain(match.source), "warped source": plain(match.warped)}
    shown = {name: match.gain * image + match.offset for name, image in moving.items()} | {"target": target}
    caption = "The source before and after registration, in the target's intensities, and the target."
    folder.add_figure("match.png", plot_maps(shown, geometry, "intensity", colours="gray"), caption)
    if match.history:
        caption = "Convergence: what the map leaves of the target's variance, from coarse to fine resolution."
        folder.add_figure("convergence.png", plot_convergence(match.history, "iteration"), caption)
    counted = np.ones(target.shape, bool) if mask is None else mask
    before, after = (float(np.corrcoef(image[counted], target[counted])[0, 1]) for image in moving.values())
    findings = {
        "Correlation": f"{before:.3f} before, {after:.3f} after",
        "Jacobian": f"{jacobian.min():.3g} to {jacobian.max():.3g}",
    }
    return findings, {"correlation": after, "least_jacobian": float(jacobian.min())}


def add_posterior(
    folder: ResultFolder, post: Posterior, placement: Placement, mask: NDArray[np.bool_] | None
) -> Findings:
    geometry, linear, target = placement.common, _to_source(placement).astype(np.float32), plain(post.match.target)
    covariance = np.einsum("ij,...jk,lk->...il", linear, plain(post.covariance), linear, optimize=True)
    sd = np.sqrt(np.einsum("...ii", covariance) / len(linear))
    region = foreground(target, mask)
    write_image(folder.image("displacement_sd"), sd, geometry)
    write_covariance(folder.image("covariance/covariance"), covariance, geometry)
    figure = plot_maps({"Uncertainty of the map": sd}, geometry, f"SD ({geometry.unit})", target, region)
    folder.add_figure("uncertainty.png", figure, "The posterior standard deviation of the displacement along an axis.")
    ellipses: Any = plot_ellipses(post, chart(5.8, 5.8, top=0.35)[1] if sd.ndim == 2 else None)
    against = viewing(geometry)[1]
    for panel, (rows, columns) in zip(ellipses.get_axes(), PLANES[len(against)], strict=True):
        panel.yaxis.set_inverted(not against[rows])
        panel.xaxis.set_inverted(against[columns])
    folder.add_figure("ellipses.png", ellipses, "Where target points may lie in the source.")
    caption = "Eigenvalues of the Hessian relative to the prior. Above 1, the images say more than the prior does."
    figure, axes = chart(top=0.35)
    plot_spectrum(post, axes)
    plain_ticks(axes)
    folder.add_figure("spectrum.png", figure, caption)
    median, largest = float(np.median(sd[region])), float(sd[region].max())
    findings = {"Displacement SD": f"median {median:.3g}, largest {largest:.3g} {geometry.unit}, over the anatomy"}
    return findings, {"median_sd": median, "largest_sd": largest, "rank": len(post.eigenvalues)}


def add_labels(
    folder: ResultFolder,
    match: Registration,
    post: Posterior | None,
    labels: NDArray[np.signedinteger[Any]],
    placement: Placement,
    seed: int,
) -> None:
    geometry, voxels = placement.common, _source_voxels(match, placement)
    warped = nearest(torch.from_numpy(labels), voxels).numpy() * _within(voxels, labels.shape)
    write_image(folder.image("warped_labels"), warped, geometry, labels=True)
    if post is not None:
        for value, chance in zip(*post.label_probabilities(placement.labels(labels), seed=seed), strict=True):
            write_image(folder.image(f"label_probabilities/label_{int(value)}"), plain(chance), geometry)


def add_landmarks(
    folder: ResultFolder,
    match: Registration,
    post: Posterior | None,
    placement: Placement,
    names: Sequence[str],
    points: NDArray[Any],
    known: NDArray[Any] | None,
    placement_sd: float,
) -> Findings:
    """Where target `points` lie in the source, with their 95% ellipses, and against `known` places if there are any."""
    source, target, unit = placement.own, placement.common, placement.common.unit
    found, linear = plain(match.transform(points)), _to_source(placement)
    columns: dict[str, Any] = {"name": names}
    for side, geometry, index in (("target", target, points), ("source", source, placement(found))):
        columns |= {f"{side}_{'xyz'[i]}": geometry.to_world(index)[:, i] for i in geometry.world_axes}
    findings, figures = {}, {}
    if known is not None:
        misses = (placement.inverse(known) - found) * target.spacing @ linear.T
        columns[f"error_{unit}"] = errors = np.linalg.norm(misses, axis=1)
        findings["Landmarks"] = f"mean error {errors.mean():.3g} {unit}"
        figures["mean_landmark_error"] = float(errors.mean())
    if post is not None:
        ellipses = post.ellipses(points)
        covariances = linear @ plain(ellipses.covariances) @ linear.T + placement_sd**2 * np.eye(len(linear))
        variances, axes = (part[..., ::-1] for part in np.linalg.eigh(covariances))
        radii = np.sqrt(variances.clip(0) * chdtri(len(linear), 1 - ellipses.level))
        columns |= {f"radius_{i + 1}_{unit}": radius for i, radius in enumerate(radii.T)}
        columns |= {f"long_axis_{'xyz'[i]}": axes[:, :, 0] @ target.directions[i] for i in target.world_axes}
        if known is not None:
            columns["inside_ellipse"] = inside = np.square(np.einsum("ni,nij->nj", misses, axes) / radii).sum(1) <= 1
            findings["Landmarks"] += f"; {inside.sum()} of {len(inside)} inside their 95% ellipse"
    folder.add_table("landmarks.csv", columns)
    return findings, figures
