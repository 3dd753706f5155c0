"""A registration and its posterior as images, tables and figures. The source's own file is what gets warped."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtri

from ..geometry.reading import inside, resampled
from ..parallel import in_order
from ..plugin.image_io import Geometry, Placement, Scan, write_covariance, write_image, write_map, write_vectors
from ..plugin.image_io.transforms import write_affine
from ..plugin.image_io.writing import write_points
from ..registration.register import Registration
from ..uncertainty.posterior import Posterior
from .charts import chart, plain_ticks, plot_convergence
from .figures import plot_maps
from .folder import Findings, ResultFolder
from .overlays import alike, plot_grid, plot_overlay
from .record import plain
from .uncertainty import plot_ellipses, plot_spectrum


def _to_source(placement: Placement) -> NDArray[Any]:
    """`[d, d]`: takes errors found on the target's grid to the source's world, if the two have one unit."""
    return placement.linear if placement.own.unit == placement.common.unit else np.eye(len(placement.matrix))


def _inverse_points(match: Registration, placement: Placement) -> NDArray[Any]:
    """Where each voxel of the source's file lies on the target, `[d, *source grid]` in voxels."""
    voxels = placement.inverse.positions()
    found = plain(match.inverse_transform(torch.from_numpy(voxels).flatten(1).T))
    return np.asarray(found.T.reshape(voxels.shape))


def _affine_part(match: Registration, placement: Placement) -> Placement:
    """How the source's file lies on the target under the affine part alone."""
    step = np.array(match.grid.step)
    rows = plain(match.affine)[:-1] / step[:, None]
    return replace(placement, matrix=placement.matrix @ (rows[:, :-1] * step), offset=placement(rows[:, -1]))


def add_match(
    folder: ResultFolder,
    match: Registration,
    source: Scan,
    placement: Placement,
    mask: NDArray[np.bool_] | None,
    anatomy: NDArray[np.bool_],
) -> Findings:
    """`mask` and `anatomy` are the target's."""
    geometry, target, unmatched = placement.common, plain(match.target), plain(match.unmatched)
    jacobian = plain(match.jacobian) * float(np.linalg.det(placement.linear))
    voxels = torch.from_numpy(placement.of_map(plain(match.map)))
    warped = resampled(torch.from_numpy(source.data), voxels).numpy()
    images = {"warped": warped, "jacobian": jacobian, "unmatched": unmatched}

    def write_maps() -> None:
        for name, image in images.items():
            write_image(folder.image(name), image, geometry)
        write_map(folder.field("displacement", geometry), plain(match.map), placement)
        inverse = folder.field("inverse_displacement", source.geometry)
        write_points(inverse, _inverse_points(match, placement), geometry, source.geometry)

    def write_momentum() -> None:
        write_vectors(folder.field("momentum", geometry), plain(match.momentum), geometry)

    _side_by_side(write_momentum, write_maps, partial(_add_figures, folder, match, warped, geometry))
    write_affine(folder.file("affine.mat"), _affine_part(match, placement))

    counted = inside(source.data.shape, voxels).numpy() & (True if mask is None else mask)
    before, after = (_correlation(x[counted], target[counted]) for x in (plain(match.source), warped))
    share = float(unmatched[anatomy].mean())
    findings = {
        "Model": f"{match.kind} transform, {match.similarity} likelihood",
        "Checks": f"likeness {match.likeness:.2f}, round trip {match.round_trip:.2g} {geometry.unit}",
        "Unmatched": f"{share:.0%} of the target's anatomy",
        "Correlation": f"{before:.3f} before, {after:.3f} after",
        "Jacobian": f"{jacobian.min():.3g} to {jacobian.max():.3g}",
    }
    figures = {name: getattr(match, name) for name in ("kind", "similarity", "likeness", "round_trip")}
    return findings, figures | {"unmatched": share, "correlation": after, "least_jacobian": float(jacobian.min())}


def _side_by_side(*jobs: Callable[[], None]) -> None:
    """Packing files and drawing figures use one core each. Only one of the jobs may draw."""
    list(in_order(operator.call, zip(jobs), len(jobs), torch.empty(0)))


def _correlation(one: NDArray[Any], other: NDArray[Any]) -> float:
    x, y = (torch.from_numpy(values - values.mean()) for values in (one, other))
    return float((x * y).sum() / (x.square().sum().sqrt() * y.square().sum().sqrt()))


def _add_figures(folder: ResultFolder, match: Registration, warped: NDArray[Any], geometry: Geometry) -> None:
    target = plain(match.target)
    source, warped = alike([plain(match.source), warped], target)
    figure = plot_maps(
        {"source": source, "warped source": warped, "target": target}, geometry, "intensity", colours="gray"
    )
    folder.add_figure(
        "match.png", figure, "The source before and after registration, in the target's range, and the target."
    )
    caption = "Where the match is right, edges run on from square to square, and the lines follow the source's edges."
    folder.add_figure("overlay.png", plot_overlay(warped, target, geometry), caption)
    if match.kind not in ("rigid", "affine"):
        caption = "A square grid, deformed along with the source. The affine part is left out."
        folder.add_figure("grid.png", plot_grid(plain(match.map), plain(match.affine), warped, geometry), caption)
    if (unmatched := plain(match.unmatched)).max() > 0.5:
        figure = plot_maps({"Unmatched": unmatched}, geometry, "from 0 to 1", target, colours="Oranges")
        folder.add_figure("unmatched.png", figure, "What has no counterpart in the source, or lies beyond its data.")
    if match.history:
        caption = "Convergence: what the map leaves of the target's variance. It steps up at each finer resolution."
        folder.add_figure("convergence.png", plot_convergence(match.history, "iteration"), caption)


def add_posterior(folder: ResultFolder, post: Posterior, placement: Placement, region: NDArray[np.bool_]) -> Findings:
    """`region` is the target's anatomy."""
    geometry, linear, target = placement.common, _to_source(placement), plain(post.match.target)
    covariance = plain(post.covariance)
    sd = np.sqrt(np.tensordot(covariance, (linear.T @ linear / len(linear)).astype(covariance.dtype)))

    def write() -> None:
        write_image(folder.image("displacement_sd"), sd, geometry)
        write_covariance(folder.image("covariance/covariance"), covariance, geometry, linear)

    def draw() -> None:
        figure = plot_maps({"Uncertainty of the map": sd}, geometry, f"SD ({geometry.unit})", target, region)
        caption = "The posterior standard deviation of the displacement along an axis."
        folder.add_figure("uncertainty.png", figure, caption)
        caption = "Where target points may lie in the source."
        folder.add_figure("ellipses.png", plot_ellipses(post, geometry=geometry), caption)
        caption = "Eigenvalues of the Hessian relative to the prior. Above 1, the images say more than the prior does."
        figure, axes = chart(top=0.35)
        plot_spectrum(post, axes)
        plain_ticks(axes)
        folder.add_figure("spectrum.png", figure, caption)

    _side_by_side(write, draw)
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
