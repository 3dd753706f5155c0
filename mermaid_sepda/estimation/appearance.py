"""How subjects differ from the template beyond their shape: in gain and offset, and in a residual texture.

The texture is a Gaussian field with the residuals' size at each voxel and their spectrum, so it copies no subject.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid
from ..geometry.pyramid import Level
from ..registration.spline_velocity import SplineVelocity
from .groupwise import Groupwise, evenly
from .space import observe
from .template import unwarp

POOLED = 48
"""Residuals that each voxel's size is the mean of. What few subjects leave short comes from its neighbours."""
SHELLS = 48


@dataclass(frozen=True)
class Appearance:
    """`levels` are each subject's mean and standard deviation. The texture's `sd` is a share of the latter."""

    levels: Float[Tensor, "n 2"]
    sd: Float[Tensor, "*grid"]
    spectrum: Float[Tensor, " shells"]

    @classmethod
    def of(cls, state: Groupwise, count: int) -> Self:
        """From the residuals of `count` subjects."""
        stack, grid, reference = state.dataset.images, state.dataset.grid, state.references
        assert isinstance(reference, Tensor)
        level, subjects, transform = Level.tiling(grid), evenly(range(len(stack)), count), state.scale.transform
        back = SplineVelocity(transform.basis, level.axes, transform.flows).inverse(state.velocities[subjects])
        images, weight = unwarp(level, *observe(level, stack, subjects), back)
        residuals = images.sub_(reference).mul_(weight)
        width = (POOLED / len(subjects)) ** (1 / grid.dim) / (2 * np.pi**0.5)
        sums = torch.stack([residuals.square().sum(0), weight.square().sum(0)])
        squares, counts = separable.blurred(sums, [width] * grid.dim)
        sd = (squares / counts.clamp_min(1e-3)).clamp_min(0).sqrt()
        waves = torch.fft.rfftn(residuals / (sd + 0.05 * sd.mean() + 1e-12), dim=list(range(1, grid.dim + 1)))
        shells, power = _shells(grid, sd).flatten(), (waves.real.square() + waves.imag.square()).sum(0).flatten()
        total = sd.new_zeros(SHELLS).index_add_(0, shells, power)
        return cls(stack.levels, sd, total / shells.bincount(minlength=SHELLS).clamp_min(1))

    def draw(self, grid: Grid, seed: int, index: int) -> tuple[Tensor, Float[Tensor, "*grid"]]:
        """The levels and the texture of one subject, on the reference's grid."""
        rng = np.random.default_rng([seed, index])
        white = torch.from_numpy(rng.standard_normal(grid.shape, np.float32)).to(self.sd)
        texture = torch.fft.irfftn(torch.fft.rfftn(white) * self.spectrum.sqrt()[_shells(grid, white)], grid.shape)
        return self.levels[int(rng.integers(len(self.levels)))], texture * self.sd / texture.std().clamp_min(1e-20)


def _shells(grid: Grid, like: Tensor) -> Tensor:
    """Of each coefficient of a real Fourier transform. They are narrowest for long waves, where spectra are steep."""
    waves = [np.fft.fftfreq(n, h) for n, h in zip(grid.shape, grid.step, strict=True)]
    waves[-1] = np.fft.rfftfreq(grid.shape[-1], grid.step[-1])
    squares = reduce(np.add.outer, [np.float32(k**2) for k in waves])
    return torch.from_numpy(((squares / squares.max()) ** 0.25 * (SHELLS - 1)).astype(np.int64)).to(like.device)
