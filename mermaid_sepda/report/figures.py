"""Maps over anatomy, and the plots that go with a noise fit.

Figures are made without pyplot, so no window opens. They are laid out by hand: matplotlib's layout engines take
longer than the drawing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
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


def planes(array: NDArray[Any], geometry: Geometry) -> list[tuple[NDArray[Any], float, str]]:
    """The slice, or three middle planes, turned as radiologists view them: pixels, aspect ratio and a caption."""
    world, against = viewing(geometry)
    order = np.argsort(-world)
    array = np.flip(array, tuple(np.flatnonzero(against).tolist())).transpose(order)
    spacing, world = geometry.spacing[order], world[order]
    views = []
    for rows, columns in PLANES[array.ndim]:
        middle = tuple(slice(None) if i in (rows, columns) else n // 2 for i, n in enumerate(array.shape))
        caption = " \u2194 ".join(SIDES[world[columns]]) if len(geometry.size) == 3 and geometry.unit == "mm" else ""
        views.append((array[middle], float(spacing[rows] / spacing[columns]), caption))
    return views


def plot_maps(
    maps: Mapping[str, NDArray[Any]],
    geometry: Geometry,
    label: str,
    anatomy: NDArray[Any] | None = None,
    region: NDArray[np.bool_] | None = None,
    colours: str = "viridis",
) -> Figure:
    """Scalar maps side by side on one colour scale; within `region` only, and over `anatomy` if it is given."""
    shown = np.ones(geometry.shape, bool) if region is None else region
    values = np.concatenate([field[shown] for field in maps.values()])
    box = ndimage.find_objects(shown.astype(np.uint8))[0]
    margin = 2 + max(part.stop - part.start for part in box) // 12
    box = tuple(slice(max(0, part.start - margin), part.stop + margin) for part in box)
    low, high = min(0, float(values.min())), float(np.quantile(values[values >= values.mean()], 0.998))
    views = [planes(np.where(shown, field, np.nan)[box], geometry) for field in maps.values()]
    under = None if anatomy is None else planes(anatomy[box], geometry)
    sizes = np.array([(pixels.shape[1], len(pixels) * aspect) for pixels, aspect, _ in views[0]], float)
    flat = len(sizes) == 1
    if flat:
        figure, panels, bar = _panels(sizes.repeat(len(maps), 0), 1)
    else:
        figure, panels, bar = _panels(sizes, len(maps))
    for row, title, view in zip(panels.reshape(len(maps), -1), maps, views, strict=True):
        for i, (pixels, _, caption) in enumerate(view):
            if under is not None:
                row[i].imshow(under[i][0], "gray", aspect="auto")
            image = row[i].imshow(pixels, colours, aspect="auto", vmin=low, vmax=high, alpha=0.7 if under else 1)
            row[i].set_axis_off()
            row[i].annotate(caption, (0.5, 0), (0, -4), "axes fraction", "offset points", ha="center", va="top")
        row[len(row) // 2].set_title(title, y=1, parse_math=False)
    figure.colorbar(image, cax=bar, label=label).ax.ticklabel_format(scilimits=(-3, 5))
    return figure


def _panels(shapes: NDArray[Any], rows: int) -> tuple[Figure, NDArray[Any], Axes]:
    """Rows of equally high panels, whose widths and heights are as `shapes` `[columns, 2]`, and a colour bar's axes."""
    ratios = shapes[:, 0] / shapes[:, 1]
    high = min(PANEL * (1.4 if rows * len(ratios) == 1 else 1), WIDEST / ratios.sum())
    lefts, pitch = np.cumsum([GAP, *(ratios * high + GAP)]), high + 2 * MARGIN
    size = np.array([lefts[-1] + 1.1, rows * pitch] * 2)
    figure = Figure(tuple(size[:2]))
    bottoms = MARGIN + pitch * np.arange(rows)[::-1]
    boxes = [
        (left, bottom, ratio * high, high) for bottom in bottoms for left, ratio in zip(lefts, ratios, strict=False)
    ]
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
