"""Heun steps of the stochastic EPDiff equation and of the map that it carries, on a coarse grid.

With w = K m dt + sum(sigma dW), the momentum and the displacement u = map - identity obey

    dm = -ad*_w m,    du = -w - (Du) w

in Stratonovich's calculus. Heun's scheme has order 2 along a piecewise linear path, and strong order 1/2 towards
the Wiener path.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from ..geometry.grid import Axes, Grid, mesh, per_axis
from ..geometry.kernel import Kernel
from ..geometry.spline import Spline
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
        moved = pushes.new_zeros(len(pushes), self.model.grid.dim, *self.band.nodes)
        for early, late in self._fields(pushes):
            first = advection(early, moved, self.band.local, plus=early)
            moved = torch.add(moved, advection(late, moved - first, self.band.local, plus=late + first), alpha=-0.5)
        return moved

    def at(self, pushes: Float[Tensor, "n steps p d"], axes: Axes) -> Tensor:
        """The same on the tensor product of `axes`."""
        return self.band.read(self.displacements(pushes), axes)

    def _fields(self, pushes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Steps the momentum, and gives w at the start and the predicted end of each step."""
        band, (count, steps, _, dim) = self.band, pushes.shape
        symbol = band.symbol * (self.model.time / steps / self.substeps)
        m = self.momentum
        for push in (pushes / self.substeps).permute(1, 0, 3, 2).contiguous():
            early = late = noise = (push @ self.profiles).view(count, dim, *band.nodes)
            for _ in range(self.substeps):
                if m is not None:
                    early = band.filter(m, symbol) + noise
                    first = coadjoint(early, m, band.spectral, separable.partials(band.local, early))
                    predicted = m - first
                    late = band.filter(predicted, symbol) + noise
                    second = coadjoint(late, predicted, band.spectral, separable.partials(band.local, late))
                    m = torch.add(m, first + second, alpha=-0.5)
                yield early, late


class TracedFlow(Flow):
    """Follows each point backwards through the same fields, by the same scheme.

    Strong noise draws the map out into filaments that no coarse grid can carry, though the fields stay smooth.
    """

    def at(self, pushes: Float[Tensor, "n steps p d"], axes: Axes) -> Tensor:
        band, dim = self.band, self.model.grid.dim
        origin, step = (per_axis(x, pushes) for x in ([x[0] for x in band.axes], band.step))
        start = (mesh(axes, pushes) - origin) / step
        # The nodes stop half a cell short of the border, and the spline that extends them is read a node further out.
        wider = band.reader(
            [np.concatenate([[x[0] - h], x, [x[-1] + h]]) for x, h in zip(band.axes, band.step, strict=True)]
        )
        low, high = ((per_axis(x, pushes) - origin) / step for x in ([0.0] * dim, self.model.grid.extent))

        def read(field: Tensor, points: Tensor) -> Tensor:
            spline = Spline(separable.apply(wider, field / step).flatten(0, 1), dim)
            return spline((points.clamp(low, high) + 1).repeat_interleave(dim, 0)).view_as(points)

        points = start.expand(len(pushes), *start.shape)
        for early, late in reversed(list(self._fields(pushes))):
            first = read(late, points)
            points = points - (first + read(early, points - first)) / 2
        return (points - start) * step
