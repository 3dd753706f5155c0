"""Maps over anatomy, and the plots that go with a noise fit.

Figures are made without pyplot, so no window opens. They are laid out by hand: matplotlib's layout engines take
longer than the drawing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from ..plugin.image_io import Geometry

SIDES = ("RL", "AP", "IS")  # the two ends of the world's x, y and z
PLANES = {2: [(0, 1)], 3: [(1, 2), (0, 2), (0, 1)]}  # the axes along each panel's rows and columns
PANEL, WIDEST, GAP, MARGIN = 3.4, 9.0, 0.08, 0.33  # inches


def viewing(geometry: Geometry) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """For each array axis, the nearest world axis, and whether it runs against the way that it is viewed."""
    axes, world = linear_sum_assignment(abs(geometry.directions.T), maximize=True)
    return world, geometry.directions[world, axes] * np.where(world == 2, -1, 1) < 0


def planes(array: NDArray[Any], geometry: Geometry, at: Sequence[int]) -> list[tuple[NDArray[Any], Any, str]]:
    """The slice, or three planes through the voxel `at`, as radiologists view them: pixels, size and a caption."""
    world, against = viewing(geometry)
    order = np.argsort(-world)
    at = np.where(against, np.array(array.shape) - 1 - at, at)[order].tolist()
    array = np.flip(array, tuple(np.flatnonzero(against).tolist())).transpose(order)
    sides, world = geometry.spacing[order] * array.shape, world[order]
    views = []
    for rows, columns in PLANES[array.ndim]:
        cut = tuple(slice(None) if i in (rows, columns) else place for i, place in enumerate(at))
        caption = " \u2194 ".join(SIDES[world[columns]]) if len(geometry.size) == 3 and geometry.unit == "mm" else ""
        views.append((array[cut], sides[[columns, rows]], caption))
    return views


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
) -> Figure:
    """Scalar maps on one colour scale and one scale of length, within `region` only, and with grey for NaN.

    The edges of `anatomy` are drawn over them as thin lines, which leave the colours true. A volume is cut `through`
    a voxel, or else through the middle. Slices stand `across` to a row. `signed` centres the colours on zero;
    a number is their least range.
    """
    shown = np.ones(geometry.shape, bool) if region is None else region
    values = np.concatenate([field[shown & np.isfinite(field)] for field in maps.values()] + [np.zeros(1)])
    box = ndimage.find_objects(shown.astype(np.uint8))[0]
    margin = 2 + max(part.stop - part.start for part in box) // 12
    middle = [(part.start + part.stop) // 2 for part in box] if through is None else list(through)
    box = tuple(
        slice(max(0, min(p.start - margin, i)), max(p.stop + margin, i + 1)) for p, i in zip(box, middle, strict=True)
    )
    at = [i - part.start for i, part in zip(middle, box, strict=True)]
    sizes = abs(values) if signed else values
    high = float(np.quantile(sizes[sizes >= sizes.mean()], 0.998)) or 1.0
    high = high if isinstance(signed, bool) else max(high, signed)
    low = -high if signed else float(values.min())
    views = [planes(np.where(shown, field, np.nan)[box], geometry, at) for field in maps.values()]
    under = None if anatomy is None else planes(anatomy[box], geometry, at)
    levels = None if anatomy is None else np.unique(np.quantile(anatomy[box], [0.01, 0.99]) @ [[0.7, 0.3], [0.3, 0.7]])
    sides, per_row = np.array([size for _, size, _ in views[0]]), 1 if geometry.grid.dim == 3 else across or len(maps)
    figure, panels, bar = _panels(np.tile(sides, (per_row, 1)), -(-len(maps) // per_row))
    palette = colormaps[colours].with_extremes(bad="0.85")
    for panel in panels:
        panel.set_axis_off()
    for row, title, view in zip(panels.reshape(-1, len(sides)), maps, views, strict=False):
        for i, (pixels, _, caption) in enumerate(view):
            image = row[i].imshow(pixels, palette, aspect="auto", vmin=low, vmax=high)
            if under is not None and np.ptp(under[i][0]) > 0:
                row[i].contour(under[i][0], levels, colors="k", linewidths=0.35, alpha=0.6)
            row[i].annotate(caption, (0.5, 0), (0, -4), "axes fraction", "offset points", ha="center", va="top")
        row[len(row) // 2].set_title(title, y=1, parse_math=False, fontsize=11 if per_row < 4 else 9)
    figure.colorbar(image, cax=bar, label=label).ax.ticklabel_format(scilimits=(-3, 5))
    return figure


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
    return figure, np.array(panels), bar


def chart(width: float = 8, height: float = 3, top: float = 0.15) -> tuple[Figure, Axes]:
    """Axes with room for their labels, and `top` inches above them."""
    figure = Figure((width, height))
    return figure, figure.add_axes((0.8 / width, 0.55 / height, 1 - 0.95 / width, 1 - (0.55 + top) / height))


def plain_ticks(axes: Axes) -> None:
    """Labels a logarithmic y axis without matplotlib's typesetter of formulae, which is slow to start."""
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def plot_amplitudes(
    amplitudes: NDArray[Any], intervals: NDArray[Any], constrained: NDArray[np.bool_], unit: str
) -> Figure:
    """Each amplitude with its interval `[n, 2]`. Those that the images do not constrain are marked along the top."""
    figure, axes = chart(top=0.4)
    index = np.arange(len(amplitudes))
    axes.vlines(index[constrained], *intervals[constrained].T, label="95% interval", linewidth=1)
    axes.plot(index[constrained], amplitudes[constrained], "k.", label="fitted")
    if not constrained.all():
        top = axes.get_xaxis_transform()
        free = index[~constrained]
        axes.plot(free, np.full(len(free), 0.97), "x", color="0.6", transform=top, label="not constrained")
    axes.set(xlabel="profile, as in amplitudes.csv", ylabel=f"amplitude ({unit})", ylim=(0, None))
    figure.legend(loc="upper center", ncols=3, frameon=False)
    return figure


def plot_convergence(history: Sequence[float], step: str) -> Figure:
    figure, axes = chart(height=2.6)
    axes.plot(np.arange(1, len(history) + 1), 100 * np.asarray(history), "k.-", linewidth=1, markersize=4)
    axes.set(xlabel=step, ylabel="unexplained variance (%)")
    if 0 < 30 * min(history) < max(history):
        axes.set_yscale("log")
        plain_ticks(axes)
    else:
        axes.set_ylim(bottom=0)
    axes.locator_params("x", integer=True)
    return figure


def plot_atypicality(names: Sequence[str], scores: NDArray[Any], named: int = 3) -> Figure:
    """The subjects in rising order of their score, the last few by name."""
    figure, axes = chart()
    order = np.argsort(scores)
    axes.plot(scores[order], "k.")
    for place, i in enumerate(order[::-1][:named]):
        position = (0.7, 0.92 - 0.1 * place)
        options: dict[str, Any] = {
            "ha": "right",
            "parse_math": False,
            "arrowprops": {"arrowstyle": "-", "color": "0.7", "relpos": (1, 0.5)},
        }
        axes.annotate(names[i], (len(order) - 1 - place, scores[i]), position, textcoords="axes fraction", **options)
    axes.set(xlabel="subjects, sorted", ylabel="atypicality")
    return figure
