"""The spectrum of the Hessian, and credible ellipses over the image. Figures are made without pyplot."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure, FigureBase
from scipy.special import chdtri

from ..plugin.image_io import Geometry
from ..plugin.image_io.scan import AXES, thinned
from ..uncertainty.posterior import Posterior
from .figures import PLANES, plane, plane_axes, side_names, viewing
from .record import plain

ACROSS = 22  # ellipses along the longest side
TALLEST, WIDEST, MARGIN = 5.0, 10.0, 0.6  # inches


def plot_spectrum(posteriors: Posterior | Sequence[Posterior], ax: Axes | None = None) -> FigureBase:
    """One curve for each posterior, labelled by its alpha. Above 1 the images say more than the prior."""
    ax = ax or Figure((5.5, 4), layout="constrained").subplots()
    for post in [posteriors] if isinstance(posteriors, Posterior) else posteriors:
        values = plain(post.eigenvalues)
        ax.semilogy(
            np.arange(1, len(values) + 1), values, label=f"\N{GREEK SMALL LETTER ALPHA} = {post.match.alpha:.3g}"
        )
    ax.axhline(1, color="0.5", linewidth=0.8, linestyle=":")
    ax.set(xlabel="index", ylabel="eigenvalue", title="Prior-preconditioned Hessian")
    ax.legend(frameon=False)
    return ax.figure


def plot_ellipses(
    post: Posterior, ax: Axes | None = None, level: float = 0.95, geometry: Geometry | None = None
) -> FigureBase:
    """Credible ellipses on a lattice over the target, enlarged by a stated factor so that they can be seen.

    A volume is shown in its three middle planes, or in the first of them on a given `ax`, with in-plane ellipses.
    With the target's `geometry`, they are turned as radiologists view them.
    """
    grid, target, covariance = post.grid, plain(post.match.target), plain(post.covariance)
    planes = (PLANES[grid.dim] if geometry is None else plane_axes(geometry))[: 1 if ax else 3]
    axes = [ax] if ax else _panels([(grid.period[b], grid.period[a]) for a, b in planes])
    middle, greys = [n // 2 for n in grid.shape], np.quantile(thinned(target), [0, 0.999])
    pitch = grid.scale / ACROSS
    strides = [max(1, round(pitch / h)) for h in grid.spacing]
    reach = math.sqrt(chdtri(2, 1 - level))
    informed = np.quantile(thinned(plain(post.sd)), 0.1)  # Sizes are set where the images say something.
    zoom = float(f"{0.22 * pitch / (reach * informed):.1g}")
    for panel, (a, b) in zip(axes, planes, strict=True):
        (down, across), pixels = (grid.spacing[a], grid.spacing[b]), plane(target, a, b, middle)
        extent = -across / 2, (pixels.shape[1] - 0.5) * across, (len(pixels) - 0.5) * down, -down / 2
        panel.imshow(pixels, "gray", vmin=greys[0], vmax=greys[1], extent=extent)
        rows, columns = (
            x.ravel() for x in np.meshgrid(*[np.arange(strides[i] // 2, grid.shape[i], strides[i]) for i in (a, b)])
        )
        variances, directions = np.linalg.eigh(plane(covariance, a, b, middle)[rows, columns][:, [b, a]][:, :, [b, a]])
        short, long = 2 * zoom * reach * np.sqrt(variances.clip(0)).T
        shown = long <= max(1.3 * pitch, np.quantile(long, 0.15))
        angles = np.degrees(np.arctan2(directions[:, 1, 1], directions[:, 0, 1]))
        centres = np.stack([columns * across, rows * down], 1)
        ellipses = EllipseCollection(
            long[shown],
            short[shown],
            angles[shown],
            units="xy",
            offsets=centres[shown],
            offset_transform=panel.transData,
        )
        ellipses.set(facecolor="none", edgecolor="#ff9f1c", linewidth=0.9)
        panel.add_collection(ellipses, autolim=False)
        panel.plot(*centres[~shown].T, "x", color="#ff9f1c", markersize=2.5, markeredgewidth=0.6)
        if geometry is None:
            panel.set(xlabel=f"axis {b}", ylabel=f"axis {a}")
            continue
        against = viewing(geometry)[1]
        panel.yaxis.set_inverted(not against[a])
        panel.xaxis.set_inverted(against[b])
        cut = "".join(f"  {AXES[i]} {middle[i]}" for i in range(grid.dim) if i not in (a, b))
        panel.set(xticks=[], yticks=[], xlabel=(side_names(geometry, b) + cut).strip())
    times = "\N{MULTIPLICATION SIGN}"
    axes[len(axes) // 2].set_title(
        f"{level:.0%} ellipses at {zoom:g} times their size ({times}: too large to draw)", fontsize=10
    )
    return axes[0].figure


def _panels(sides: Sequence[tuple[float, float]]) -> list[Axes]:
    """In a row and on one scale, for these widths and heights."""
    widths, heights = np.transpose(sides)
    scale = min(TALLEST / heights.max(), WIDEST / widths.sum())
    lefts = np.cumsum([MARGIN, *(scale * widths + MARGIN)])
    size = np.array([max(lefts[-1], TALLEST), scale * heights.max() + 2 * MARGIN] * 2)
    figure, lefts = Figure(tuple(size[:2])), lefts + (size[0] - lefts[-1]) / 2
    boxes = ((x, (size[1] - scale * h) / 2, scale * w, scale * h) for x, (w, h) in zip(lefts, sides, strict=False))
    return [figure.add_axes(tuple(box / size)) for box in boxes]
