"""Images, and maps over anatomy.

Figures are made without pyplot, so no window opens. They are laid out by hand: matplotlib's layout engines take
longer than the drawing.
"""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ..plugin.image_io import Geometry
from ..plugin.image_io.scan import AXES, thinned

SIDES = ("RL", "AP", "IS")  # the two ends of the world's x, y and z
PLANES = {2: [(0, 1)], 3: [(1, 2), (0, 2), (0, 1)]}  # the axes along each panel's rows and columns
PANEL, WIDEST, GAP, MARGIN = 3.4, 9.0, 0.08, 0.33  # inches


def viewing(geometry: Geometry) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """For each array axis, the nearest world axis, and whether it runs against the way that it is viewed."""
    axes = np.arange(len(geometry.shape))
    choices = np.array(list(permutations(range(3), len(axes))))
    world = choices[abs(geometry.directions[choices, axes]).sum(1).argmax()]
    return world, geometry.directions[world, axes] * np.where(world == 2, -1, 1) < 0


def plane_axes(geometry: Geometry) -> list[tuple[int, int]]:
    """The array axes along the rows and the columns of each panel."""
    order = np.argsort(-viewing(geometry)[0]).tolist()
    return [(order[rows], order[columns]) for rows, columns in PLANES[len(order)]]


def side_names(geometry: Geometry, axis: int) -> str:
    """Of the left and right of a panel whose columns run along `axis`, if the header can be believed."""
    known = len(geometry.size) == 3 and geometry.unit == "mm"
    return " \u2194 ".join(SIDES[viewing(geometry)[0][axis]]) if known else ""


def plane(array: NDArray[Any], rows: int, columns: int, at: Sequence[int]) -> NDArray[Any]:
    """Through the voxel `at`. Axes past those of `at` are kept."""
    cut = array[tuple(slice(None) if i in (rows, columns) else place for i, place in enumerate(at))]
    return cut.swapaxes(0, 1) if rows > columns else cut


def planes(array: NDArray[Any], geometry: Geometry, at: Sequence[int]) -> list[tuple[NDArray[Any], Any, str]]:
    """The slice, or three planes through the voxel `at`, as radiologists view them: pixels, size and a caption."""
    steps, sides = np.where(viewing(geometry)[1], -1, 1), geometry.spacing * array.shape
    return [
        (plane(array, a, b, at)[:: steps[a], :: steps[b]], sides[[b, a]], side_names(geometry, b))
        for a, b in plane_axes(geometry)
    ]


def plot_maps(
    maps: Mapping[str, NDArray[Any]],
    geometry: Geometry,
    label: str,
    anatomy: NDArray[Any] | None = None,
    region: NDArray[np.bool_] | None = None,
    colours: str = "viridis",
    *,
    through: Sequence[int] | None = None,
    across: int | None = None,
    signed: bool | float = False,
    backdrop: bool = False,
) -> Figure:
    """Scalar maps on one colour scale and one scale of length, within `region` only, and with grey for NaN.

    The edges of `anatomy` are drawn over them as thin lines, which leave the colours true. With `backdrop`, the anatomy
    itself shows where a map has no value. A volume is cut `through` a voxel, or else through the middle. Slices stand
    `across` to a row. `signed` centres the colours on zero; a number is their least range.
    """
    shown = np.broadcast_to(True, geometry.shape) if region is None else region
    box, middle = _frame(shown, through)
    at = [i - part.start for i, part in zip(middle, box, strict=True)]
    low, high = _limits([thinned(field)[thinned(shown)] for field in maps.values()], colours, signed)
    masks, sides, captions = zip(*planes(shown[box], geometry, at), strict=True)
    if len(at) == 3:
        cuts = [3 - sum(axes) for axes in plane_axes(geometry)]
        captions = tuple(f"{x}  {AXES[i]} {middle[i]}".strip() for x, i in zip(captions, cuts, strict=True))
    if anatomy is not None:
        under = [pixels for pixels, _, _ in planes(anatomy[box], geometry, at)]
        greys = np.nanquantile(thinned(anatomy[box]), [0.01, 0.99])
    per_row = 1 if len(at) == 3 else across or len(maps)
    figure, panels, bar = _panels(np.tile(sides, (per_row, 1)), -(-len(maps) // per_row))
    palette = colormaps[colours].with_extremes(bad="none" if backdrop else "0.85")
    for row, (title, field) in zip(panels.reshape(-1, len(sides)), maps.items(), strict=False):
        for i, (panel, (pixels, _, _)) in enumerate(zip(row, planes(field[box], geometry, at), strict=True)):
            pixels = np.where(masks[i], pixels, np.nan)
            if backdrop:
                panel.imshow(under[i], "gray", aspect="auto", vmin=greys[0], vmax=greys[1])
            image = panel.imshow(pixels, palette, aspect="auto", vmin=low, vmax=high)
            if anatomy is not None:
                edges = np.where(np.isnan(pixels), np.nan, under[i]) if backdrop else under[i]
                draw_edges(panel, edges, greys, colors="k", linewidths=0.35, alpha=0.6)
            if captions[i]:
                panel.annotate(captions[i], (0.5, 0), (0, -4), "axes fraction", "offset points", ha="center", va="top")
        row[len(row) // 2].set_title(title, y=1, parse_math=False, fontsize=11 if per_row < 4 else 9)
    figure.colorbar(image, cax=bar, label=label).ax.ticklabel_format(scilimits=(-3, 5))
    return figure


def plot_volume_change(
    logs: Mapping[str, NDArray[Any]], geometry: Geometry, unit: str, anatomy: Any, region: Any, **options: Any
) -> Figure:
    """Log-Jacobians, labelled in per cent: a halving is as blue as a doubling is red. The rest is for `plot_maps`."""
    figure = plot_maps(logs, geometry, f"change of volume (%{unit})", anatomy, region, "RdBu_r", signed=True, **options)
    bar = figure.axes[-1]
    low, high = 100 * np.expm1(bar.get_ylim())
    ticks = np.union1d(*(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(*ends) for ends in ((low, 0), (0, high))))
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    bar.set_yticks(np.log1p(ticks / 100), [f"{tick:.4g}".replace("-", "\u2212") for tick in ticks])
    return figure


def peak_of(values: NDArray[Any], region: NDArray[np.bool_]) -> list[int]:
    """The voxel of the `region` where `values` are furthest from zero."""
    return list(map(int, np.unravel_index(np.where(region, abs(values), -1).argmax(), values.shape)))


def draw_edges(panel: Axes, pixels: NDArray[Any], greys: NDArray[Any], **style: Any) -> None:
    """Contours at two levels between the darkest and the brightest of `greys`."""
    known = pixels[np.isfinite(pixels)]
    if known.size and np.ptp(known) > 0:
        panel.contour(pixels, np.unique(greys @ [[0.7, 0.3], [0.3, 0.7]]), linestyles="solid", **style)


def _frame(shown: NDArray[np.bool_], through: Sequence[int] | None) -> tuple[tuple[slice, ...], list[int]]:
    """A box with a margin around what is `shown`, and the voxel in it through which volumes are cut."""
    axes = set(range(shown.ndim))
    ends = np.array([np.flatnonzero(shown.any(tuple(axes - {i})))[[0, -1]] + [0, 1] for i in range(shown.ndim)])
    margin, middle = 2 + np.diff(ends).max() // 12, ends.sum(1) // 2 if through is None else np.array(through)
    starts, stops = np.minimum(ends[:, 0] - margin, middle).clip(0), np.maximum(ends[:, 1] + margin, middle + 1)
    return tuple(map(slice, starts.tolist(), stops.tolist())), middle.tolist()


def _limits(parts: Sequence[NDArray[Any]], colours: str, signed: bool | float) -> tuple[float, float]:
    """Of the colours, which a few extreme voxels may exceed. They reach to zero, unless they are an image's greys."""
    values = np.concatenate([part[np.isfinite(part)] for part in parts])
    values = values if values.size and colours == "gray" else np.append(values, np.float32(0))
    sizes = abs(values) if signed else values
    high = float(np.quantile(sizes[sizes >= min(sizes.mean(), sizes.max())], 0.998))
    if signed:
        high = (high if signed is True else max(high, signed)) or 1.0
        return -high, high
    low = float(values.min())
    return low, high if high > low else low + 1


def _panels(sides: NDArray[Any], rows: int) -> tuple[Figure, NDArray[Any], Axes]:
    """Rows of panels whose widths and heights are `sides` `[columns, 2]` on one scale, and a colour bar's axes."""
    tallest = PANEL * (1.4 if rows * len(sides) == 1 else 1 if rows < 4 else 0.6)
    inches = sides * min(tallest / sides[:, 1].max(), WIDEST / sides[:, 0].sum())
    lefts, high = np.cumsum([GAP, *(inches[:, 0] + GAP)]), inches[:, 1].max()
    size = np.array([lefts[-1] + 1.1, rows * (high + 2 * MARGIN)] * 2)
    figure = Figure(tuple(size[:2]))
    bottoms = MARGIN + (high + 2 * MARGIN) * np.arange(rows)[::-1]
    boxes = [(x, bottom + (high - h) / 2, w, h) for bottom in bottoms for x, (w, h) in zip(lefts, inches, strict=False)]
    boxes.append((lefts[-1] + GAP, MARGIN, 0.16, size[1] - 2 * MARGIN))
    *panels, bar = (figure.add_axes(tuple(box / size)) for box in boxes)
    for panel in panels:
        panel.set_axis_off()
    return figure, np.array(panels), bar
