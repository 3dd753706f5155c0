"""Cohorts with known effects and known change, deformed by SciPy alone."""

import numpy as np
from scipy import ndimage

from tests.phantoms import phantom


def bump(shape, centre, width):
    """Offsets `[d, *shape]` from `centre`, in shares of the sides, and a Gaussian `width` voxels wide there."""
    offsets = np.indices(shape) - (np.multiply(centre, shape) - 0.5).reshape(-1, *[1] * len(shape))
    return offsets, np.exp(-(offsets**2).sum(0) / (2 * width**2))


def swelling(shape, centre, width):
    """A displacement of the map that enlarges the volume at `centre` by a log of 1, to first order."""
    offsets, bell = bump(shape, centre, width)
    return -offsets * bell / len(shape)


def smooth_field(shape, rng, width=6.0):
    """Random, with a standard deviation of one voxel along each axis."""
    white = rng.standard_normal((len(shape), *shape))
    field = ndimage.gaussian_filter(white, (0, *[width] * len(shape)), mode="wrap")
    return field * (2 * np.sqrt(np.pi) * width) ** (len(shape) / 2)


def scanned(template, rng, *moves):
    """The template read through one displacement after another, the last of them first, with pixel noise."""
    points = np.indices(template.shape).astype(float)
    for move in reversed(moves):
        points = points + [ndimage.map_coordinates(x, points, order=1, mode="nearest") for x in move]
    image = ndimage.map_coordinates(template, points, order=3, mode="nearest")
    return np.float32(image + 0.01 * rng.standard_normal(template.shape))


def people(shape, count, seed, extra=lambda i: 0.0, size=lambda i: 0.6):
    """Subject i varies at random by `size` voxels, and then by the displacement `extra`."""
    rng, template = np.random.default_rng(seed), phantom(shape)
    still = np.zeros((len(shape), *shape))
    return np.array(
        [scanned(template, rng, size(i) * smooth_field(shape, rng), still + extra(i)) for i in range(count)]
    )


PLACES = {"rate": (0.3, 0.35), "brownian": (0.7, 0.35), "visit": (0.5, 0.72)}
SIZES = {"rate": 0.25, "brownian": 0.35, "visit": 0.4}
"""In voxels along an axis, at each of `PLACES`."""
GROWING = (0.5, 0.45), 5.0


def visits(shape, count, seed, times=(0, 1, 2.2, 3), sizes=SIZES, growth=lambda i: 0.04):
    """Images, subjects and times. Each part of the change has a place of its own, and `GROWING` grows steadily."""
    rng, template, dim, rows = np.random.default_rng(seed), phantom(shape), len(shape), []
    pad = (0.5,) * (dim - 2)
    bells = {name: sizes[name] * bump(shape, (*place, *pad), shape[0] / 10)[1] for name, place in PLACES.items()}

    def draw(name):
        return np.multiply.outer(rng.standard_normal(dim), bells[name])

    for i in range(count):
        own, when = 0.5 * smooth_field(shape, rng), np.multiply(times, rng.uniform(0.8, 1.2))
        speed, walk = draw("rate") + growth(i) * swelling(shape, GROWING[0] + pad, GROWING[1]), 0.0
        for time, interval in zip(when, np.diff(when, prepend=0), strict=True):
            walk = walk + interval**0.5 * draw("brownian")
            change = speed * (time - when.mean()) + walk + draw("visit")
            rows.append((scanned(template, rng, change, own), f"p{i}", time))
    return [np.array(column) for column in zip(*rows, strict=True)]


def at(shape, place):
    return tuple(round(x * n - 0.5) for x, n in zip((*place, 0.5), shape, strict=False))
