"""Figures by which to judge a registration: a checkerboard, the target's edges over the source, the deformed grid."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage

from ..plugin.image_io import Geometry
from ..plugin.image_io.placement import transformed
from ..plugin.image_io.scan import thinned
from .figures import draw_edges, plane_axes, planes, plot_maps

SQUARES, LINES = 8, 24  # along the longest side
EDGE_BLUR = 0.005  # of the longest side: finer edges would only clutter the figure
COLOUR = "#ff9f1c"


def alike(images: Sequence[NDArray[Any]], target: NDArray[Any]) -> list[NDArray[Any]]:
    """Mapped together onto the target's range of intensities, so that all can share a grey scale."""
    (low, high), (dark, bright) = (np.quantile([*map(thinned, x)], [0.005, 0.995]).tolist() for x in (images, [target]))
    if high <= low:
        return list(images)
    return [(image.clip(low, high) - low) * ((bright - dark) / (high - low)) + dark for image in images]


def plot_overlay(warped: NDArray[Any], target: NDArray[Any], geometry: Geometry) -> Figure:
    """Two images `[*grid]` on one grey scale, as a checkerboard, and as the `target`'s edges over the `warped`."""
    grid = geometry.grid
    odd = reduce(np.logical_xor, np.ix_(*[(x * SQUARES / max(grid.period)).astype(int) % 2 for x in grid.axes]))
    shown = {"checkerboard": np.where(odd, warped, target), "target's edges on the warped source": warped}
    figure, greys = plot_maps(shown, geometry, "intensity", colours="gray"), np.quantile(thinned(target), [0.01, 0.99])
    views, widths = _middle(target, geometry), EDGE_BLUR / np.array(grid.step)
    for panel, pixels, axes in zip(figure.axes[len(views) :], views, plane_axes(geometry), strict=False):
        draw_edges(panel, ndimage.gaussian_filter(pixels, widths[list(axes)]), greys, colors=COLOUR, linewidths=0.6)
    return figure


def plot_grid(map: NDArray[Any], affine: NDArray[Any], warped: NDArray[Any], geometry: Geometry) -> Figure:
    """A square grid as a `map` `[d, *grid]` in units carries it, but for its `affine` part, over the `warped` image."""
    figure = plot_maps({"Deformed grid": warped}, geometry, "intensity", colours="gray")
    undo, levels = np.linalg.inv(affine)[:-1], (np.arange(-LINES, 2 * LINES) + 0.5) / LINES
    views = zip(*(_middle(component, geometry) for component in map), strict=True)
    for panel, view, axes in zip(figure.axes, views, plane_axes(geometry), strict=False):
        for component in transformed(undo[:, :-1], np.stack(view), undo[:, -1])[list(axes)]:
            panel.contour(component, levels, colors=COLOUR, linewidths=0.5, linestyles="solid")
    return figure


def _middle(array: NDArray[Any], geometry: Geometry) -> list[NDArray[Any]]:
    """The planes that `plot_maps` shows."""
    return [pixels for pixels, _, _ in planes(array, geometry, [n // 2 for n in array.shape])]
