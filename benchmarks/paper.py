"""Experiments A and B of the stochastic EPDiff paper, with its Tables 1 and 2 and its kinds of figure.

    python -m benchmarks.paper [--out DIR] [--seeds N]

The template is the paper's brain if SEPDA_DATA is set, and else the shipped MNI152 slice. Each cohort is 500 images
from the independent sampler, which takes most of the time; its maps are kept in SEPDA_CACHE (out/cohorts).
"""

import argparse
import os
from pathlib import Path

import nrrd
import numpy as np

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.noise.covariance import summed_norm
from mermaid_sepda.plugin.quiet import quiet

from . import cases, paper_figures
from .measure import row, table

TITLES = ("Gaussian hexagonal", "B-spline hexagonal", "Gaussian square", "Sinusoidal")
NAMES = dict(zip(TITLES, cases.CASES, strict=True))
TABLE_1 = dict(zip(TITLES, (0.0314, 0.0262, 0.0795, 0.320), strict=True))
LATTICES = ("Gaussian square", "Gaussian hexagonal", "B-spline hexagonal")
TABLE_2 = {"Single Gaussian": (0.227, 0.128, 0.124), "Three Gaussians": (1.21, 0.454, 0.751)}
METHODS = {"mean only": "mean", "default": "likelihood"}


def shipped_scene():
    """The MNI152 slice. With no second image to drift towards, it is squeezed by about two pixels."""
    template = nrrd.read(str(Path(sepda.__file__).parent / "data/mni152_slice.nrrd"), index_order="C")[0].squeeze()
    offsets = np.indices(template.shape) / (len(template) - 1) - 0.5
    momentum = -0.8 * offsets * np.exp(-np.square(offsets).sum(0) / 0.08)
    return cases.Scene(np.float32(template / np.quantile(template, 0.99)), np.float32(momentum))


def true_noise(title):
    with quiet():
        return cases.true_noise(NAMES[title])


def fits(scene, images, layout):
    bare = layout.with_amplitudes(None)
    return {name: sepda.estimate(scene.template, images, bare, scene.momentum, method=m) for name, m in METHODS.items()}


def experiment_a(scene, seeds):
    """Are the amplitudes recovered when the layout is right? The figures are of the first seed."""
    table(f"Table 1: relative amplitude error, mean of {seeds} cohort(s)", "Noise", "Paper", *METHODS)
    shown, figures = {}, {}
    for title, published in TABLE_1.items():
        truth, errors = true_noise(title), []
        for seed in range(seeds):
            images = cases.cohort(scene.template, scene.momentum, truth, seed=seed)
            found = fits(scene, images, truth)
            errors.append([cases.relative_error(fit.noise.amplitudes, truth.amplitudes) for fit in found.values()])
            shown.setdefault(title, (truth.amplitudes, found["default"], found["mean only"]))
            if not figures:
                still = sepda.simulate(scene.template, truth.with_amplitudes(0.0), scene.momentum, seed=0).images[0]
                figures["samples"] = paper_figures.samples(images, still)
        row(title, published, *[f"{error:.4f}" for error in np.mean(errors, 0)])
    return figures | {"amplitudes": paper_figures.amplitudes(shown)}


def experiment_b(scene):
    """How near does a lattice come to noise that it cannot hold? The paper gives no widths or amplitudes for this."""
    truths = sepda.GaussianNoise([(0.5, 0.5)], 0.15, [0.012]), cases.three_gaussians()
    grid, rows = Grid(scene.template.shape), {}
    title = "Table 2: squared difference of the norm fields, summed over pixels (and as a share of the truth's)"
    table(title, "Truth", "Fit", *LATTICES, "Gaussian hexagonal, centres and widths learned")
    for (name, published), truth in zip(TABLE_2.items(), truths, strict=True):
        images, true = cases.cohort(scene.template, scene.momentum, truth), summed_norm(truth, grid).numpy()
        found = {title: fits(scene, images, true_noise(title)) for title in LATTICES}
        start = true_noise("Gaussian hexagonal")
        learned = sepda.estimate(scene.template, images, start, scene.momentum, learn=("centres", "width"))
        found["Learned layout"] = {"default": learned}
        row(name, "paper, on its own scale", *published, "")
        for method in METHODS:
            fields = {title: summed_norm(f[method].noise, grid).numpy() for title, f in found.items() if method in f}
            errors = [np.square(field - true).sum() for field in fields.values()]
            cells = [f"{error:.3g} ({error / np.square(true).sum():.2%})" for error in errors]
            row(name, method, *cells, *[""] * (len(found) - len(cells)))
        rows[name] = {"Truth": true} | fields
    return {"norm_fields": paper_figures.norm_fields(rows)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/paper"), help="the folder for the figures")
    parser.add_argument("--seeds", type=int, default=1, choices=range(1, 21), metavar="N", help="cohorts in Table 1")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    real = bool(os.environ.get("SEPDA_DATA"))
    print("Template:", "the paper's brain" if real else "the MNI152 slice (set SEPDA_DATA for the paper's brain)")
    scene = cases.scene() if real else shipped_scene()
    for name, figure in (experiment_a(scene, options.seeds) | experiment_b(scene)).items():
        figure.savefig(options.out / f"paper_{name}.png", dpi=90)
    print(f"\nThe figures are in {options.out}.")


if __name__ == "__main__":
    main()
