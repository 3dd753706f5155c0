"""Both figures of Kim and Mang's paper on registration uncertainty, on the hands of FAIR.

    python -m demos.hands FOLDER [--out DIR]

FOLDER holds hands-T.jpg and hands-R.jpg. The model is the paper's, a geodesic under the Sobolev kernel with white
noise, after an affine part. Figure 1 sets the stationary velocity of its earlier formulation beside that.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from PIL import Image

import mermaid_sepda as sepda

SPACING = 25 / 128, 20 / 128
ALPHAS = 1e5, 3e5, 1e6
NOISE_SD = 0.05


def show(block, match, name, field):
    """The eight panels of one registration. In a vector `field`, hue is the direction and brightness the length."""
    source, target, length = match.source, match.target, np.hypot(*field)
    hue = np.arctan2(*field) / (2 * np.pi) % 1
    coloured = hsv_to_rgb(np.dstack([hue, np.ones_like(hue), (length / np.quantile(length, 0.99)).clip(0, 1)]))
    panels = {
        "reference": (target, "gray"),
        "template": (source, "gray"),
        "residual before": (abs(source - target), "gray_r"),
        "residual after": (abs(match.warped - target), "gray_r"),
        "deformed template": (match.warped, "gray"),
        name: (coloured, None),
        "map": (0 * target, "gray_r"),
        "log2 of the determinant": (np.log2(match.jacobian), "RdBu_r"),
    }
    axes = block.subplots(2, 4).ravel()
    for panel, (title, (image, colours)) in zip(axes, panels.items(), strict=True):
        low, high = (-1.5, 1.5) if colours == "RdBu_r" else (0, target.max())
        drawn = panel.imshow(image, colours, vmin=low, vmax=high, aspect=SPACING[0] / SPACING[1])
        panel.set(title=title, xticks=[], yticks=[])
    for coordinate in match.map:
        axes[6].contour(coordinate, np.arange(-10, 40) / 30, colors="k", linewidths=0.5, linestyles="solid")
    block.colorbar(drawn, shrink=0.8)
    block.suptitle(f"{match.kind.capitalize()} flow")


def main(folder, out):
    source, target = (np.float32(Image.open(folder / f"hands-{role}.jpg")) / 255 for role in "TR")
    model = {"kernel": sepda.SobolevKernel(), "noise_sd": NOISE_SD}
    match, *others = (sepda.register(source, target, SPACING, alpha=alpha, **model) for alpha in ALPHAS)
    flow = sepda.register(source, target, SPACING, similarity="ssd", transform="stationary")
    first = Figure((20, 6.6), layout="constrained")
    left, right = first.subfigures(1, 2)
    show(left, match, "initial momentum", match.momentum)
    show(right, flow, "displacement", flow.map - np.array(np.meshgrid(*flow.grid.axes, indexing="ij")))

    posteriors = [sepda.posterior(fit) for fit in (match, *others)]
    second = Figure((11, 5.8), layout="constrained")
    spectrum, ellipses = second.subplots(1, 2)
    sepda.plot_spectrum(posteriors, spectrum)
    sepda.plot_ellipses(posteriors[0], ellipses)

    out.mkdir(parents=True, exist_ok=True)
    for name, figure in (("registration", first), ("uncertainty", second)):
        figure.savefig(out / f"hands_{name}.png", dpi=90)
    return match, posteriors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out/hands"))
    main(**vars(parser.parse_args()))
