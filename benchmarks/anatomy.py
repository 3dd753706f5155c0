"""Real cohorts, measures of their anatomy that need no registration, and deformations with a known answer."""

import csv
import os
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

DATA = Path(os.environ.get("SEPDA_DATA") or "SEPDA_DATA is not set")
AXIAL_VENTRICLES = np.s_[50:160, 50:126]


def _rows(name):
    return list(csv.DictReader((DATA / name).read_text().splitlines()))


def hippocampi():
    """Images and labels of the 60 crops to fit, and of the 40 to test on."""
    files = (np.load(DATA / f"hippocampus3d/{name}_32x48x32.npz") for name in ("common_grid", "unseen"))
    return [(np.float32(file["images"]), file["labels"]) for file in files]


def knees():
    """Baselines and follow-ups of cartilage labels [60, 160, 384], and the years between them."""
    rows = _rows("knees/pairs.csv")
    visits = [
        [nibabel.load(DATA / "knees" / row[k]).get_fdata().squeeze() for row in rows] for k in ("baseline", "followup")
    ]
    return *np.float32(visits), np.array([float(row["years"]) for row in rows])


@cache
def oasis1():
    """Images [196, 208, 176] and their table's rows."""
    rows = _rows("oasis1/subjects.csv")
    return np.float32([Image.open(DATA / "oasis1" / row["file"]).convert("L") for row in rows]) / 255, rows


def ventricle_areas(images, box=AXIAL_VENTRICLES):
    """Dark pixels in the left and the right half of `box`: [n, 2]."""
    dark = [ndimage.gaussian_filter(x, 1)[box] < 0.3 * np.percentile(x[x > 0.1], 90) for x in np.asarray(images)]
    return np.array([[half.sum() for half in np.array_split(d, 2, axis=1)] for d in dark], float)


def oasis2():
    """Visits at half size on one intensity scale [368, 104, 128], and their table's rows."""

    def read(row):
        image = np.float32(nibabel.load(DATA / "oasis2" / row["file"]).get_fdata()).squeeze()
        image -= np.median(image[:6, :6])
        return ndimage.zoom(ndimage.gaussian_filter(image / np.percentile(image, 85), 0.7), 0.5, order=1)

    rows = _rows("oasis2/visits.csv")
    return np.array([read(row) for row in rows]), rows


def oasis2_ventricle_areas(images):
    """A soft count of dark pixels, which sees changes below a pixel."""
    return (1 / (1 + np.exp(20 * (np.asarray(images)[:, 30:74, 30:98] - 0.35)))).sum((1, 2))


def resemblance(drawn, unseen, box=AXIAL_VENTRICLES):
    """Drawn over real spread of ventricle area, both left-right correlations, and the share inside the 95% range."""
    model, real = ventricle_areas(drawn, box), ventricle_areas(unseen, box)
    low, high = np.percentile(model.sum(1), [2.5, 97.5])
    return {
        "spread": model.sum(1).std() / real.sum(1).std(),
        "left_right": np.corrcoef(model.T)[0, 1],
        "real_left_right": np.corrcoef(real.T)[0, 1],
        "inside": np.mean((low <= real.sum(1)) & (real.sum(1) <= high)),
    }


def enlarge(image, centre, width, rate):
    """The image with the tissue around `centre` expanded by a smooth flow."""
    points, centre = np.indices(image.shape).astype(float), np.reshape(centre, (-1, *[1] * image.ndim))
    for _ in range(20):
        offset = points - centre
        points -= rate / 20 * offset * np.exp(-(offset**2).sum(0) / (2 * width**2))
    return np.float32(ndimage.map_coordinates(image, points, order=3))


ABNORMALITIES = {"strong horn": ((68, 76), 12, 1.1), "mild horn": ((68, 76), 12, 0.5), "thalamus": ((105, 72), 10, 0.6)}
"""Arguments of `enlarge` for oasis1."""
GROUP_EFFECT = (105, 72), 10, 0.2
"""The same, for a difference between two groups."""


def coherent_displacements(inside, count, seed, width=12.0):
    """[count, 2, *shape] in pixels: a central dilation, long against round heads, and a field on two scales."""
    rng, points = np.random.default_rng(seed), np.indices(inside.shape).astype(float)
    offset = points - points[:, inside].mean(1)[:, None, None]
    radius2 = (offset**2).sum(0)
    modes = 0.18 * offset * np.exp(-radius2 / (2 * width**2)), 0.02 * np.stack([offset[0], -offset[1]])

    def field(scale):
        white = rng.standard_normal(offset.shape)
        return ndimage.gaussian_filter(white, (0, scale, scale), mode="wrap") * 2 * np.sqrt(np.pi) * scale

    growing = 0.5 + (radius2 / radius2[inside].max()).clip(0, 1)

    def draw():
        return sum(m * rng.standard_normal() for m in modes) + growing * (0.5 * field(14) + 0.45 * field(6))

    return np.array([draw() for _ in range(count)])


def covariance_errors(template, draw_maps, seed=0, width=12.0):
    """Relative error of the displacements' covariance between points: the model's, and the subjects' own true warps'.

    `draw_maps(images, count)` fits 100 images and returns maps [count, 2, *shape] in pixels.
    """
    inside = ndimage.binary_erosion(ndimage.gaussian_filter(template, 1) > 0.1, iterations=2)
    points, rng = np.indices(template.shape), np.random.default_rng(seed)
    own, population = np.split(coherent_displacements(inside, 1100, seed, width), [100])
    images = [ndimage.map_coordinates(template, points + u, order=3, mode="nearest") for u in own]
    model = draw_maps(np.float32(images + 0.02 * rng.standard_normal(np.shape(images))), 1000) - points

    def covariance(u):
        return np.cov(u[:, :, inside][..., ::12].reshape(len(u), -1).T)

    true = covariance(population)
    return [np.linalg.norm(covariance(u) - true) / np.linalg.norm(true) for u in (model, own)]
