"""Heun steps of the stochastic EPDiff equation and of the map that it carries, on a coarse grid.

With w = K m dt + sum(sigma dW), the momentum and the displacement u = map - identity obey

    dm = -ad*_w m,    du = -w - (Du) w

in Stratonovich's calculus. Heun's scheme has order 2 along a piecewise linear path, and strong order 1/2 towards
the Wiener path.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.band import Band
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..noise.families import Noise, phase_shares
from .transport import advection, coadjoint


@dataclass(frozen=True)
class Model:
    """The stochastic system from time 0 to `time`. `like` sets the dtype and device; no momentum means no drift."""

    grid: Grid
    kernel: Kernel
    noise: Noise
    momentum: Tensor | None
    like: Tensor
    time: float = 1.0

    def pushes(self, increments: Float[Tensor, "n steps p d"]) -> Float[Tensor, "n steps p d"]:
        """Wiener increments times the amplitudes of their time steps."""
        table = self.noise.table(self.like, self.grid.dim)
        if len(table) == 1:
            return increments * table
        shares = phase_shares(len(table), self.noise.duration, np.linspace(0, self.time, increments.shape[1] + 1))
        variances = torch.tensordot(torch.from_numpy(shares).to(table), table.square(), 1)
        return increments * variances.clamp_min(torch.finfo(table.dtype).tiny).sqrt()


class Flow:
    """A model on a grid of `nodes`, taking `substeps` Heun steps along each increment."""

    def __init__(self, model: Model, nodes: tuple[int, ...], substeps: int = 1) -> None:
        self.model, self.substeps = model, substeps
        self.band = Band(model.grid, nodes, model.kernel, model.like)
        self.profiles = model.noise.profiles(model.grid, self.band.axes, model.like).flatten(1)
        self.momentum = None if model.momentum is None else self.band.restrict(model.momentum)

    def displacements(self, pushes: Float[Tensor, "n steps p d"]) -> Float[Tensor, "n d *nodes"]:
        """The final displacement of each path, where `pushes` weighs the profiles in each time step."""
        count, steps, _, dim = pushes.shape
        shape = count, dim, *self.band.nodes
        symbol = self.band.symbol * (self.model.time / steps / self.substeps)
        state = [pushes.new_zeros(shape)]
        if self.momentum is not None:
            state.append(self.momentum.expand(shape))
        for push in (pushes / self.substeps).permute(1, 0, 3, 2).contiguous():
            noise = (push @ self.profiles).view(shape)
            for _ in range(self.substeps):
                first = self._decrements(state, noise, symbol)
                second = self._decrements([x - a for x, a in zip(state, first, strict=True)], noise, symbol)
                state = [torch.add(x, a + b, alpha=-0.5) for x, a, b in zip(state, first, second, strict=True)]
        return state[0]

    def _decrements(self, state: list[Tensor], noise: Tensor, symbol: Tensor) -> list[Tensor]:
        band, (displacement, *momenta) = self.band, state
        w = sum((band.filter(m, symbol) for m in momenta), noise)
        moved = advection(w, displacement, band.local, plus=w)
        return [moved, *[coadjoint(w, m, band.spectral, band.local) for m in momenta]]
