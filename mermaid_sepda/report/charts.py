"""Charts of numbers. As in `figures`, they are made without pyplot and laid out by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray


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


def plot_check(real: NDArray[Any], drawn: NDArray[Any]) -> Figure:
    """Scores `[n, k]` of held-out subjects beside those of drawn ones, in the former's standard deviations."""
    figure, axes = chart(top=0.4)
    rng, scale = np.random.default_rng(0), real.std(0, ddof=1).clip(1e-12)
    for scores, offset, colour, name in ((real, -0.17, "k", "held-out subjects"), (drawn, 0.17, "C1", "drawn")):
        places = np.arange(1, real.shape[1] + 1) + offset + rng.uniform(-0.09, 0.09, scores.shape)
        axes.plot(
            places.ravel(), ((scores - scores.mean(0)) / scale).ravel(), ".", color=colour, markersize=4, label=name
        )
    axes.set(xlabel="principal component of the images", ylabel="score (SD)", xticks=range(1, real.shape[1] + 1))
    figure.legend(loc="upper center", ncols=2, frameon=False)
    return figure
