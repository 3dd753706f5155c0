"""Small synthetic scenes, and cohorts of them from the independent sampler."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from benchmarks.baseline import particle_sampler
from benchmarks.cases import fields
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.noise.families import GaussianNoise


def phantom(shape, seed=0, radius=0.42):
    """A textured ball on a black background."""
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    r = np.sqrt(sum(x**2 for x in np.meshgrid(*[np.linspace(-0.5, 0.5, n) for n in shape], indexing="ij")))
    return ((0.6 + 0.2 * texture / texture.std()) / (1 + np.exp((r - radius) * 80))).astype(np.float32)


def swirl(shape, size=0.25, seed=1):
    """A smooth momentum that is zero near the border."""
    rng = np.random.default_rng(seed)
    field = np.stack([gaussian_filter(rng.normal(size=shape), np.array(shape) / 9) for _ in shape])
    r2 = sum(x**2 for x in np.meshgrid(*[np.linspace(-0.5, 0.5, n) for n in shape], indexing="ij"))
    field = field * np.exp(-((r2 / 0.12) ** 2))
    return (size * field / abs(field).max()).astype(np.float32)


def corners(grid, width=0.14, size=0.012):
    """2^d Gaussian profiles of different amplitudes."""
    centres = (np.indices([2] * grid.dim).reshape(grid.dim, -1).T * 0.34 + 0.33) * grid.extent
    return GaussianNoise(centres, width, size * np.linspace(0.7, 1.5, len(centres)))


def independent_cohort(template, noise, momentum=None, count=60, seed=0, spacing=None):
    """Images, and the amplitudes `[profiles, d]` that these very draws realise, which no estimator can improve on."""
    grid = Grid(template.shape, spacing)
    drift = torch.zeros(grid.dim, *grid.shape) if momentum is None else torch.from_numpy(momentum)
    images, ends = particle_sampler.sample(template, drift, fields(noise, grid), grid.step, count, seed, 8, 20)
    table = noise.table(torch.empty(0), grid.dim)[0].numpy()
    return images, abs(table) * ends.std(0, ddof=1).reshape(-1, grid.dim)


def pooled(realised):
    """One amplitude for each profile."""
    return np.sqrt((realised**2).mean(1))


def voxel_rms(difference, grid):
    """The rms length of a difference of maps `[..., d, *grid]`, in voxels."""
    return float(grid.to_index(torch.as_tensor(difference)).square().sum(-grid.dim - 1).mean().sqrt())
