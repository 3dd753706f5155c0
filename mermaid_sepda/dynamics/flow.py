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
from ..geometry.fields import Field, is_small, quietly, same_as, tensor
from ..geometry.grid import Axes, Grid, mesh, per_axis
from ..geometry.kernel import Kernel
from ..geometry.separable import partials
from ..geometry.spline import Spline
from ..noise.base import Noise, Synthesis, phase_shares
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

    @property
    def processes(self) -> int:
        """The number of Wiener processes."""
        return len(self.noise.owners(self.grid.dim))

    def scaled_increments(self, increments: Float[Tensor, "n steps w"]) -> Float[Tensor, "n steps w"]:
        """Wiener increments times the amplitudes of their time steps."""
        table = self.noise.weights(self.like, self.grid.dim)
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
        self.synthesise = model.noise.synthesis(model.grid, self.band.axes, model.like)
        self.momentum = None if model.momentum is None else self.band.restrict(model.momentum)

    @quietly
    def displacements(self, scaled: Float[Tensor, "n steps w"], synthesise: Synthesis | None = None) -> Tensor:
        """The final displacement `[n, d, *nodes]` of each path. `scaled` weigh the model's fields, or these others."""
        synthesise = synthesise or self.synthesise
        still = synthesise(scaled[:1, 0]).expand(len(scaled), -1, *self.band.nodes)
        traced = still.requires_grad or (self.momentum is not None and self.momentum.requires_grad)
        still = torch.zeros_like(still, memory_format=torch.contiguous_format)
        band = self.band.in_numpy if is_small(still) and not traced else self.band
        moved = same_as(still, band.symbol)
        for step, (early, late) in enumerate(self._fields(scaled, band, synthesise)):
            first = advection(early, moved, band.local, plus=early) if step else early
            moved = _heun(moved, first, advection(late, moved - first, band.local, plus=late))
        return tensor(moved)

    def at(self, scaled: Float[Tensor, "n steps w"], axes: Axes) -> Tensor:
        """The same on the tensor product of `axes`."""
        return self.band.read(self.displacements(scaled), axes)

    def _fields(self, scaled: Tensor, band: Band, synthesise: Synthesis) -> Iterator[tuple[Field, Field]]:
        """Steps the momentum, and gives w at the start and the predicted end of each step."""
        # Where the fields outweigh their sums, one pass over them serves many steps.
        chunks = (scaled / self.substeps).transpose(0, 1).split(max(1, scaled.shape[2] // (4 * len(scaled))))
        noises = (same_as(noise, band.symbol) for steps in chunks for noise in synthesise(steps))
        noises = (noise for noise in noises for _ in range(self.substeps))
        if self.momentum is None:
            yield from ((noise, noise) for noise in noises)
            return
        steps = scaled.shape[1] * self.substeps
        m, symbol = same_as(self.momentum, band.symbol), band.symbol * float(self.model.time / steps)
        for step, noise in enumerate(noises, 1):
            early = band.filter(m, symbol) + noise
            first = coadjoint(early, m, band.spectral, partials(band.local, early))
            predicted = m - first
            late = band.filter(predicted, symbol) + noise
            if step < steps:
                m = _heun(m, first, coadjoint(late, predicted, band.spectral, partials(band.local, late)))
            yield early, late


def _heun(start: Field, first: Field, second: Field) -> Field:
    """start - (first + second) / 2, in the memory of `second`."""
    second += first
    second *= -0.5
    second += start
    return second


class TracedFlow(Flow):
    """Follows each point backwards through the same fields, by the same scheme.

    Strong noise draws the map out into filaments that no coarse grid can carry, though the fields stay smooth.
    """

    def at(self, scaled: Float[Tensor, "n steps w"], axes: Axes) -> Tensor:
        band, dim = self.band, self.model.grid.dim
        origin, step = (per_axis(x, scaled) for x in ([x[0] for x in band.axes], band.step))
        start = (mesh(axes, scaled) - origin) / step
        # The nodes stop half a cell short of the border, and the spline that extends them is read a node further out.
        wider = band.reader(
            [np.concatenate([[x[0] - h], x, [x[-1] + h]]) for x, h in zip(band.axes, band.step, strict=True)]
        )
        low, high = ((per_axis(x, scaled) - origin) / step for x in ([0.0] * dim, self.model.grid.extent))

        def read(field: Tensor, points: Tensor) -> Tensor:
            spline = Spline(separable.apply(wider, field / step).flatten(0, 1), dim)
            return spline((points.clamp(low, high) + 1).repeat_interleave(dim, 0)).view_as(points)

        points = start.expand(len(scaled), *start.shape)
        for early, late in reversed(list(self._fields(scaled, band, self.synthesise))):
            first = read(late, points)
            points = points - (first + read(early, points - first)) / 2
        return (points - start) * step
