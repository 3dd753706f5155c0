"""How much the noise fields move each point, leaving the drift aside."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from .base import Noise

VALUES_AT_ONCE = 2**24
"""Of the fields at the voxels: 64 MB."""


def field_covariance(noise: Noise, grid: Grid) -> Tensor:
    """sum(sigma sigma^T) `[*grid, d, d]` in physical units, averaged over the phases. The data determine this."""
    total = torch.zeros(*grid.shape, grid.dim, grid.dim)
    sd = noise.weights(total, grid.dim).square().mean(0).sqrt() * grid.scale
    synthesise = noise.synthesis(grid, grid.axes, total)
    for weights in torch.diag(sd).split(max(1, VALUES_AT_ONCE // total.numel())):
        fields = synthesise(weights)
        total += torch.stack([(fields * row[:, None]).sum(0) for row in fields.unbind(1)]).movedim((0, 1), (-2, -1))
    return total


def summed_norm(noise: Noise, grid: Grid) -> Tensor:
    """|sum(sigma)| `[*grid]` in units, which the paper compares. It depends on signs that no data can tell."""
    like = torch.empty(0)
    return noise.synthesis(grid, grid.axes, like)(noise.weights(like, grid.dim).mean(0)).square().sum(0).sqrt()
