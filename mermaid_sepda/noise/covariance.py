"""How much the noise fields move each point, leaving the drift aside."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from .families import Noise


def field_covariance(noise: Noise, grid: Grid) -> Tensor:
    """sum(sigma sigma^T) `[*grid, d, d]` in physical units, averaged over the phases. The data determine this."""
    like = torch.empty(0)
    squares = noise.profiles(grid, grid.axes, like).square()
    return torch.diag_embed(torch.tensordot(squares, noise.table(like, grid.dim).square().mean(0), ([0], [0]))) * (
        grid.scale**2
    )


def summed_norm(noise: Noise, grid: Grid) -> Tensor:
    """|sum(sigma)| `[*grid]` in units, which the paper compares. It depends on signs that no data can tell."""
    like = torch.empty(0)
    profiles = noise.profiles(grid, grid.axes, like)
    return torch.tensordot(profiles, noise.table(like, grid.dim).mean(0), ([0], [0])).square().sum(-1).sqrt()
