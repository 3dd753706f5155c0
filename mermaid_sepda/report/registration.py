"""A registration and its posterior as images, tables and figures. The source's own file is what gets warped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtri

from ..geometry.foreground import foreground
from ..geometry.reading import inside, resampled
from ..plugin.image_io import Geometry, Placement, Scan, write_covariance, write_image, write_map, write_vectors
from ..plugin.image_io.transforms import write_affine
from ..registration.affine import moved
from ..registration.register import Registration
from ..uncertainty.posterior import Posterior
from .figures import PLANES, chart, plain_ticks, plot_convergence, plot_maps, viewing
from .folder import ResultFolder
from .overlays import alike, plot_grid, plot_overlay
from .record import plain
from .uncertainty import plot_ellipses, plot_spectrum

Findings: TypeAlias = tuple[dict[str, str], dict[str, Any]]  # in words, and as numbers for the record


def source_voxels(match: Registration, placement: Placement) -> torch.Tensor:
    """Where each target voxel lies in the source's file, `[d, *grid]`."""
    index = placement(np.moveaxis(plain(match.map), 0, -1) / match.grid.step)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(index, -1, 0), np.float32))


def _to_source(placement: Placement) -> NDArray[Any]:
    """`[d, d]`: takes errors found on the target's grid to the source's world, if the two have one unit."""
    return placement.linear if placement.own.unit == placement.common.unit else np.eye(len(placement.matrix))


def _inverse_on_source(match: Registration, placement: Placement) -> NDArray[Any]:
    """The inverse map on the grid of the source's file, in that grid's units."""
    own = placement.own
    voxels = placement.inverse(np.indices(own.shape, np.float32).reshape(len(own.shape), -1).T)
    found = placement(plain(match.inverse_transform(voxels))) * own.grid.step
    return found.T.reshape(-1, *own.shape)


def _affine_part(match: Registration, placement: Placement) -> Placement:
    """How the source's file lies on the target under the affine part alone."""
    step = np.array(match.grid.step)
    rows = plain(match.affine)[:-1] / step[:, None]
    return replace(placement, matrix=placement.matrix @ (rows[:, :-1] * step), offset=placement(rows[:, -1]))


def add_match(
    folder: ResultFolder, match: Registration, source: Scan, placement: Placement, mask: NDArray[np.bool_] | None
) -> Findings:
    geometry, target, unmatched = placement.common, plain(match.target), plain(match.unmatched)
    jacobian = plain(match.jacobian) * np.linalg.det(placement.linear)
    voxels = source_voxels(match, placement)
    warped = resampled(torch.from_numpy(source.data), voxels).numpy()
    for name, image in (("warped", warped), ("jacobian", jacobian), ("unmatched", unmatched)):
        write_image(folder.image(name), image, geometry)
    write_map(folder.field("displacement", geometry), plain(match.map), placement)
    write_map(
        folder.field("inverse_displacement", source.geometry), _inverse_on_source(match, placement), placement.inverse
    )
    write_vectors(folder.field("momentum", geometry), plain(match.momentum), geometry)
    write_affine(folder.file("affine.mat"), _affine_part(match, placement))
    _add_figures(folder, match, warped, geometry)

    counted = inside(source.data.shape, voxels).numpy() & (True if mask is None else mask)
    before, after = (float(np.corrcoef(x[counted], target[counted])[0, 1]) for x in (plain(match.source), warped))
    share = float(unmatched[foreground(target, mask)].mean())
    findings = {
        "Model": f"{match.kind} transform, {match.similarity} likelihood",
        "Checks": f"likeness {match.likeness:.2f}, round trip {match.round_trip:.2g} {geometry.unit}",
        "Unmatched": f"{share:.0%} of the target's anatomy",
        "Correlation": f"{before:.3f} before, {after:.3f} after",
        "Jacobian": f"{jacobian.min():.3g} to {jacobian.max():.3g}",
    }
    figures = {name: getattr(match, name) for name in ("kind", "similarity", "likeness", "round_trip")}
    return findings, figures | {"unmatched": share, "correlation": after, "least_jacobian": float(jacobian.min())}


def _add_figures(folder: ResultFolder, match: Registration, warped: NDArray[Any], geometry: Geometry) -> None:
    target = plain(match.target)
    source, warped = alike(np.stack([plain(match.source), warped]), target)
    figure = plot_maps(
        {"source": source, "warped source": warped, "target": target}, geometry, "intensity", colours="gray"
    )
    folder.add_figure(
        "match.png", figure, "The source before and after registration, in the target's range, and the target."
    )
    caption = "Where the match is right, edges run on from square to square, and the lines follow the source's edges."
    folder.add_figure("overlay.png", plot_overlay(warped, target, geometry), caption)
    if match.kind not in ("rigid", "affine"):
        deformation = moved(torch.linalg.inv(torch.as_tensor(match.affine)), torch.as_tensor(match.map), target.ndim)
        caption = "A square grid, deformed along with the source. The affine part is left out."
        folder.add_figure("grid.png", plot_grid(plain(deformation), warped, geometry), caption)
    if (unmatched := plain(match.unmatched)).max() > 0.5:
        figure = plot_maps({"Unmatched": unmatched}, geometry, "from 0 to 1", target, colours="Oranges")
        folder.add_figure("unmatched.png", figure, "What has no counterpart in the source, or lies beyond its data.")
    if match.history:
        caption = "Convergence: what the map leaves of the target's variance, from coarse to fine resolution."
        folder.add_figure("convergence.png", plot_convergence(match.history, "iteration"), caption)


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
    figures = {"median_sd": median, "largest_sd": largest, "rank": len(post.eigenvalues)}
    figures |= {f"median_{x}": float(np.median(plain(getattr(post, x))[region])) for x in ("model_sd", "unresolved_sd")}
    return findings, figures | {"shared_edges": post.shared_edges, "prior_scale": post.prior_scale}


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
