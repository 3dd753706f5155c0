"""Cohorts as they come, whose true displacement has a standard deviation of 2.1 mm along each axis everywhere.

    python -m benchmarks.untidy [--seeds N] [--through function|command|mermaid]

Nothing but the images is given. The warps are SciPy's, and share no code with the package.
"""

import argparse
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.plugin.quiet import quiet

from . import cases
from .measure import row, table
from .mermaid_loop import run_model

SIDE, VOXEL, TRUE_SD, CORRELATION = 64, 3.0, 2.1, 7


@dataclass(frozen=True)
class Outcome:
    """Within the region that is judged: the median SD in mm, and the share of voxels with finite limits that hold
    the truth."""

    sd: float
    covered: float
    left_out: dict[int, str]

    @classmethod
    def of(cls, fit, where, scale=1.0):
        low, high = scale * fit.displacement_sd_interval[where].T
        covered = np.mean((low <= TRUE_SD) & (high >= TRUE_SD) & np.isfinite(high))
        return cls(scale * float(np.median(fit.displacement_sd[where])), float(covered), dict(fit.left_out))


def halved(image):
    """A 128 x 128 slice at half size, with 100 for the brightest tissue."""
    return np.float32(100 * ndimage.zoom(ndimage.gaussian_filter(image, 0.8), 0.5, order=1) / image.max())


def subjects(template, count, rng, noise=1.0):
    """Warped by stationary Gaussian displacements, and then given pixel noise."""

    def displacement():
        white = rng.standard_normal((2, 2 * SIDE, 2 * SIDE))
        smooth = ndimage.gaussian_filter(white, (0, CORRELATION, CORRELATION), mode="wrap")
        return TRUE_SD / VOXEL * 2 * np.sqrt(np.pi) * CORRELATION * smooth[:, :SIDE, :SIDE]

    points = np.indices(template.shape)
    moved = [ndimage.map_coordinates(template, points + displacement(), mode="nearest") for _ in range(count)]
    return [image + rng.normal(0, noise, image.shape) for image in moved]


def cohorts(template, seed=0):
    """By name: the images `[n, 64, 64]`, and where the answer is judged."""
    rng, inside = np.random.default_rng(seed), ndimage.binary_fill_holes(template > 10)
    clean, (rows, columns) = subjects(template, 20, rng), np.indices(template.shape)
    head = np.where(inside, 0.6 * template, np.where(ndimage.binary_dilation(inside, iterations=2), 900, -1000))
    ct, corners = subjects(ndimage.gaussian_filter(head, 0.6), 20, rng, 3), np.hypot(rows - 31.5, columns - 31.5) > 34

    def other_contrast(image):
        return np.where(image > 10, 130 - image, image)

    def placed(image):
        return ndimage.shift(ndimage.rotate(image, rng.normal(0, 4), reshape=False), rng.normal(0, 2, 2))

    found = {
        "clean": clean,
        "eight subjects": clean[:8],
        "one scan stops short": [*clean[:19], np.where(rows < 24, clean[19], np.nan)],
        "not aligned": [placed(x) for x in clean],
        "one T2 among T1s": [*clean[:19], other_contrast(clean[19])],
        "a mask among the scans": [*clean[:19], inside],
        "one upside down": [*clean[:19], clean[19][::-1]],
        "half are T2": [*clean[:10], *map(other_contrast, clean[10:])],
        "ten copies of one scan": [*clean, *[clean[3]] * 10],
        "NaN background": [np.where(x > 5, x, np.nan) for x in clean],
        "one CT padded": [*ct[:19], np.where(corners, -3024, ct[19])],
        "every CT padded": [np.where(corners, -3024, x) for x in ct],
    }
    return {name: (np.float32(x), inside & (rows >= 36 * ("short" in name))) for name, x in found.items()}


def by_function(images, where):
    return Outcome.of(sepda.estimate(None, images, spacing=VOXEL), where)


def by_command(images, where):
    """A scan whose last rows are all NaN is written without them."""
    from typer.testing import CliRunner

    from mermaid_sepda.cli.main import app

    with tempfile.TemporaryDirectory() as folder:
        (scans := Path(folder, "scans")).mkdir()
        for i, image in enumerate(images):
            held = image[:24] if np.isnan(image[24:]).all() else image
            nibabel.save(nibabel.Nifti1Image(held.T, np.diag([VOXEL, VOXEL, VOXEL, 1])), scans / f"s{i:02}.nii.gz")
        CliRunner().invoke(app, ["estimate", str(scans), "--out", f"{folder}/fit"], catch_exceptions=False)
        return Outcome.of(sepda.load_fit(f"{folder}/fit"), where)


def by_mermaid(images, where):
    with quiet(), warnings.catch_warnings(action="ignore"):
        pair = run_model("sepda_moment", images[:1], images, sections={"estimation": {"template": "estimate"}})
    return Outcome.of(sepda.noise_fit(pair), where, VOXEL * (SIDE - 1))


INTERFACES = {"function": by_function, "command": by_command, "mermaid": by_mermaid}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--through", choices=INTERFACES, default="function")
    options, template = parser.parse_args(), halved(cases.scene().template)
    each = [cohorts(template, seed) for seed in range(options.seeds)]
    table(f"Through the {options.through}, {options.seeds} seed(s)", "Cohort", "SD (mm)", "Covered", "Left out")
    for name in each[0]:
        try:
            found = [INTERFACES[options.through](*named[name]) for named in each]
        except sepda.InputError as error:
            row(name, f"refused: {str(error).partition('.')[0]}", "", "")
            continue
        columns = np.array([(x.sd, x.covered) for x in found]).T
        cells = [f"{x.mean():.2f} ({x.min():.2f} to {x.max():.2f})" for x in columns]
        row(name, *cells, " or ".join(sorted({str(len(x.left_out)) for x in found})))


if __name__ == "__main__":
    main()
