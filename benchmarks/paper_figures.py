"""The paper's three kinds of figure. Lengths are in its units, where the image's side is 1."""

import numpy as np
from matplotlib.figure import Figure

DEFAULT, MEAN = "#1f6fb2", "#d9730d"


def _panels(rows, columns, side):
    figure = Figure((side * columns + 1, side * rows + 0.4), layout="compressed")
    return figure, figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})


def samples(images, deterministic):
    """Three samples and the cohort's mean, over their differences from the image that the drift alone gives."""
    shown = {f"sample {i}": images[i] for i in range(3)} | {f"mean of {len(images)}": images.mean(0)}
    figure, panels = _panels(2, len(shown), 2)
    reach = np.quantile(abs(images[:3] - deterministic), 0.995)
    for (top, bottom), (title, image) in zip(panels.T, shown.items(), strict=True):
        grey = top.imshow(image, "gray", vmin=0, vmax=deterministic.max())
        signed = bottom.imshow(image - deterministic, "RdBu_r", vmin=-reach, vmax=reach)
        top.set_title(title)
    figure.colorbar(grey, ax=panels[0], label="intensity")
    figure.colorbar(signed, ax=panels[1], label="less the drift alone")
    return figure


def amplitudes(results):
    """For each title, the true amplitudes, the default fit, and the match of the mean."""
    figure = Figure((9, 5.5), layout="constrained")
    for axes, (title, (true, fit, mean)) in zip(figure.subplots(2, 2).flat, results.items(), strict=True):
        index, known = np.arange(1, len(true) + 1), fit.constrained
        axes.hlines(abs(true), index - 0.45, index + 0.45, "black", linewidth=1.2, label="true")
        low, high = fit.amplitude_intervals[known].T
        fitted = fit.noise.amplitudes[known]
        style = {"fmt": "o", "markersize": 3, "linewidth": 1, "color": DEFAULT, "label": "default, with 95% interval"}
        axes.errorbar(index[known] - 0.15, fitted, (fitted - low, high - fitted), **style)
        axes.plot(index + 0.15, mean.noise.amplitudes, "^", markersize=4, color=MEAN, label="mean only")
        for place in index[~known]:
            axes.text(place, 0, " not constrained", rotation=90, ha="right", color=DEFAULT, fontsize=7)
        axes.set(title=title, xlabel="profile", ylabel="amplitude", ylim=(0, None), xticks=index[::3])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def norm_fields(rows):
    """A row of fields |sum(sigma)| for each ground truth, on one colour scale a row."""
    figure, panels = _panels(len(rows), max(map(len, rows.values())), 1.8)
    for line, (name, fields) in zip(panels, rows.items(), strict=True):
        top = max(field.max() for field in fields.values())
        for axes, (title, field) in zip(line, fields.items(), strict=True):
            image = axes.imshow(field, "viridis", vmin=0, vmax=top)
            axes.set_title(title, fontsize=9)
        line[0].set_ylabel(name)
        figure.colorbar(image, ax=line, label="norm")
    return figure
