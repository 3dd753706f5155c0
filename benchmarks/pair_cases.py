"""Pairs with a known answer: hard ones made from two contrasts of a head, and real ones with labels or landmarks."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from .cases import data_folder

STAINS = ("CD31", "Cc10", "Ki67", "proSPC")
HARD_BOUNDS = {
    "same contrast": 0.04,
    "other contrast": 0.3,
    "other contrast, moved": 0.3,
    "stripped to whole head": 0.06,
    "whole head to stripped": 0.06,
    "lesion in the target": 0.06,
    "lesion in the source": 0.06,
    "source half blank": 0.1,
    "turned 90 degrees": 0.05,
    "turned 180 degrees": 0.05,
}
"""The mean error in pixels that each hard pair is held to."""


@dataclass(frozen=True)
class Case:
    """`truth` is the map in voxels, judged on `where`; or else landmarks `[n, d]` in the source, and in the target."""

    source: np.ndarray
    target: np.ndarray
    truth: np.ndarray | None = None
    where: np.ndarray | None = None
    labels: np.ndarray | None = None  # of the source and of the target

    def misses(self, found):
        """`[n, d]`, of a map in voxels."""
        if self.where.dtype == bool:
            return (found - self.truth)[:, self.where].T
        return np.stack([ndimage.map_coordinates(x, self.where.T, order=1) for x in found], 1) - self.truth


def grey(name):
    return np.float32(Image.open(data_folder() / name).convert("L")) / 255


def hard_pairs(first=None, second=None, seed=0, lesion=(100, 140, 18), smooth=20, size=3, skull=14):
    """By name. `first` and `second` are two aligned contrasts in 2D or 3D; the other lengths are in voxels."""
    if first is None:
        first, second = (grey(f"contrasts/Brain{name}SliceBorder20.png") for name in ("T1", "ProtonDensity"))
    rng, points, dim = np.random.default_rng(seed), np.indices(first.shape).astype(float), first.ndim
    bend = ndimage.gaussian_filter(rng.standard_normal(points.shape), (0, *[smooth] * dim), mode="wrap")
    bent, column = points + size * bend / np.sqrt(np.square(bend).sum(0).mean()), (-1, *[1] * dim)
    head = ndimage.binary_fill_holes(ndimage.gaussian_filter(np.maximum(first, second), 2) > 0.15)
    brain, top = ndimage.binary_erosion(head, iterations=skull), points[0] < len(first) / 2
    hole = np.linalg.norm(points - np.reshape(lesion[:-1], column), axis=0) < lesion[-1]
    around = brain & ndimage.binary_dilation(hole, iterations=12) & ~ndimage.binary_dilation(hole, iterations=2)

    def turned(degrees, shift=(0, 0)):
        cos, sin, turn = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(dim)
        turn[:2, :2], centre = [[cos, -sin], [sin, cos]], (np.reshape(first.shape, column) - 1) / 2
        return np.tensordot(turn, bent - centre, 1) + centre + np.reshape([*shift, 0][:dim], column)

    def pair(source, unmoved, truth=bent, where=brain):
        images = source, ndimage.map_coordinates(unmoved, truth)
        judged = ndimage.map_coordinates(np.float32(where), truth, order=1) > 0.5
        return Case(*[np.float32(x + rng.normal(0, 0.01, x.shape)) for x in images], truth, judged)

    cases = [
        pair(first, first),
        pair(first, second),
        pair(second, first, turned(10, np.multiply((13, 17), size / 3))),
        pair(first * brain, first),
        pair(first, first * brain),
        pair(first, np.where(hole, 0.1, first), where=around),
        pair(np.where(hole, 0.1, first), first, where=around),
        pair(first * top, first, where=brain & top),
        pair(first, first, turned(90)),
        pair(first, first, turned(180)),
    ]
    return dict(zip(HARD_BOUNDS, cases, strict=True))


def hearts():
    """Diastole onto systole, for 50 patients."""
    stored = np.load(data_folder() / "hearts/hearts.npz")
    return [Case(*np.float32(x), labels=y) for x, y in zip(stored["images"], stored["labels"], strict=True)]


def hippocampi(file="common_grid"):
    """Each crop onto the next: 30 pairs, or 20 of the "unseen" crops."""
    stored = np.load(data_folder() / f"hippocampus3d/{file}_32x48x32.npz")
    images, labels = (stored[name].reshape(-1, 2, 32, 48, 32) for name in ("images", "labels"))
    return [Case(*[np.float32(x / x.mean()) for x in pair], labels=y) for pair, y in zip(images, labels, strict=True)]


def _marks(name):
    return np.loadtxt(data_folder() / f"histology/{name}.csv", delimiter=",", skiprows=1)[:, ::-1] / 2 - 0.25


def sections():
    """Each of `STAINS` onto HE, at half size."""
    halved = {x: grey(f"histology/{x}.jpg")[:660, :892].reshape(330, 2, 446, 2).mean((1, 3)) for x in (*STAINS, "HE")}
    return [Case(halved[stain], halved["HE"], _marks(stain), _marks("HE")) for stain in STAINS]


def rater_scatter():
    """The standard deviation along an axis of the gap between two raters on proSPC, in pixels at half size.

    It comes from the median gap, which a few gross slips leave alone. On HE the raters differ three times as much.
    """
    return float(np.median(np.linalg.norm(_marks("proSPC") - _marks("proSPC_second_rater"), axis=1)) / np.log(4) ** 0.5)
