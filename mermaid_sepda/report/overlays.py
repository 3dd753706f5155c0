"""Figures by which to judge a registration: a checkerboard, the target's edges over the source, the deformed grid."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage

from ..plugin.image_io import Geometry
from .figures import PLANES, planes, plot_maps, viewing

SQUARES, LINES = 8, 24  # along the longest side
EDGE_BLUR = 0.005  # of the longest side: finer edges would only clutter the figure
COLOUR = "#ff9f1c"


def alike(image: NDArray[Any], target: NDArray[Any]) -> NDArray[Any]:
    """With the target's range of intensities, so that the two can share a grey scale."""
    (low, high), wanted = np.quantile(image, [0.005, 0.995]), np.quantile(target, [0.005, 0.995])
    return np.asarray(np.interp(image, [low, high], wanted) if high > low else image, np.float32)


def plot_overlay(warped: NDArray[Any], target: NDArray[Any], geometry: Geometry) -> Figure:
    """Two images `[*grid]` on one grey scale, as a checkerboard, and as the `target`'s edges over the `warped`."""
    grid = geometry.grid
    squares = sum(
        np.meshgrid(*[(x * SQUARES / max(grid.period)).astype(int) for x in grid.axes], sparse=True, indexing="ij")
    )
    shown = {"checkerboard": np.where(squares % 2, warped, target), "target's edges on the warped source": warped}
    figure, levels = plot_maps(shown, geometry, "intensity", colours="gray"), np.quantile(target, [0.01, 0.99])
    views = _middle(ndimage.gaussian_filter(target, EDGE_BLUR / np.array(grid.step)), geometry)
    for panel, pixels in zip(figure.axes[len(views) :], views, strict=False):
        if np.ptp(pixels) > 0:
            panel.contour(pixels, np.unique(levels @ [[0.7, 0.3], [0.3, 0.7]]), colors=COLOUR, linewidths=0.5)
    return figure


def plot_grid(deformation: NDArray[Any], warped: NDArray[Any], geometry: Geometry) -> Figure:
    """A square grid as a map `[d, *grid]` in units carries it along with the source, over the `warped` image."""
    figure = plot_maps({"Deformed grid": warped}, geometry, "intensity", colours="gray")
    order, levels = np.argsort(-viewing(geometry)[0]), (np.arange(-LINES, 2 * LINES) + 0.5) / LINES
    views = [_middle(component, geometry) for component in deformation]
    for i, (panel, plane) in enumerate(zip(figure.axes, PLANES[warped.ndim], strict=False)):
        for axis in order[list(plane)]:
            panel.contour(views[axis][i], levels, colors=COLOUR, linewidths=0.5, linestyles="solid")
    return figure


def _middle(array: NDArray[Any], geometry: Geometry) -> list[NDArray[Any]]:
    """The planes that `plot_maps` shows."""
    return [pixels for pixels, _, _ in planes(array, geometry, [n // 2 for n in array.shape])]
