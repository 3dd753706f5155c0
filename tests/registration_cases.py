"""Small pairs whose true map comes from the independent sampler."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, map_coordinates

import mermaid_sepda as sepda
from benchmarks.baseline import particle_sampler
from mermaid_sepda.geometry.grid import Grid

FLAT, SOLID = (48, 40), (20, 18, 16)
DEFORMATIONS = ("stationary", "geodesic")


@dataclass(frozen=True)
class Known:
    grid: Grid
    source: np.ndarray
    target: np.ndarray
    truth: np.ndarray  # in voxels
    inside: np.ndarray

    def error(self, found):
        """The rms distance in voxels from a map in units to the true one, within the object."""
        return rms((voxels(found, self.grid) - self.truth)[:, self.inside])


def rms(vectors):
    return float(np.sqrt(np.square(vectors).sum(0).mean()))


def voxels(field, grid):
    return grid.to_index(torch.as_tensor(field)).numpy()


def read(image, points):
    return map_coordinates(image, points, order=3, mode="nearest")


def traced(momentum, grid, steps=32):
    """The independent sampler's map without noise, in units."""
    momentum = torch.as_tensor(momentum).float()
    still = torch.zeros(1, *momentum.shape)
    return particle_sampler.inverse_maps(momentum, still, grid.step, torch.zeros(1, steps, 1))[0].numpy()


def bumps(grid, seed, size):
    """A smooth momentum whose largest velocity is `size` units."""
    field = np.random.default_rng(seed).normal(size=(grid.dim, *grid.shape))
    field = gaussian_filter(field, [0, *(0.08 / h for h in grid.step)], mode="wrap")
    field -= field.mean(tuple(range(1, grid.dim + 1)), keepdims=True)
    symbol, axes = particle_sampler.multi_gaussian_symbol(grid.shape, grid.step).numpy(), range(1, grid.dim + 1)
    velocity = np.fft.irfftn(np.fft.rfftn(field, axes=axes) * symbol, grid.shape, axes=axes)
    return (field * size / abs(velocity).max()).astype(np.float32)


@cache
def known(shape=FLAT, spacing=None, seed=0, noise=0.02):
    """A textured ellipsoid on a dark ground, and a noisy, deformed copy."""
    grid, rng = Grid(shape, spacing), np.random.default_rng(seed)
    radius = np.sqrt(sum(x**2 for x in np.meshgrid(*[np.linspace(-1, 1, n) for n in shape], indexing="ij")))
    texture = gaussian_filter(rng.normal(size=shape), 1.3)
    source = ((0.7 + 0.2 * texture / texture.std()) / (1 + np.exp(25 * (radius - 0.75)))).astype(np.float32)
    truth = voxels(traced(bumps(grid, seed, 0.04), grid), grid)
    target = (read(source, truth) + rng.normal(0, noise, shape)).astype(np.float32)
    return Known(grid, source, target, truth, radius < 0.7)


def matched(shape=FLAT, spacing=None, seed=0, dtype=np.float32, **options):
    return _matched(shape, spacing, seed, dtype, **options)


@cache
def _matched(shape, spacing, seed, dtype, **options):
    case = known(shape, spacing, seed)
    return sepda.register(case.source.astype(dtype), case.target.astype(dtype), spacing, **options)


def whitened_stage(transform):
    """A fit in float64, under the likelihood of the unregistered images, whose residual has long waves."""
    stage = matched(dtype=np.float64, similarity="ssd", transform=transform).stage
    likelihood = stage.likelihood.fitted(stage.images.compare(stage.deformation.affine.positions[None]), 1.0)
    assert likelihood.whitening is not None
    return replace(stage, likelihood=likelihood)


@cache
def believed(shape=FLAT, spacing=None, seed=0, dtype=np.float32, **options):
    return sepda.posterior(matched(shape, spacing, seed, dtype, **options))
