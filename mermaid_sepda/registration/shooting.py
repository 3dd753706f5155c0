"""Geodesic shooting as a transform: map = affine o shooting(momentum).

The coefficients are those of the initial velocity's Fourier modes. One geodesic is shot at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.characteristics import Characteristics
from ..dynamics.shooting import Geodesic
from ..geometry import separable
from ..geometry.band import Band, periodic_reader, resample
from ..geometry.grid import per_axis
from .deformation import Carry, Deformation, Deformed
from .modes import Modes, Synthesis

FINER = 1.5
"""Results are traced on this many times the solver's nodes: by the three-halves rule, products do not alias."""
PHASE = 2.8
"""Radians that the shortest mode may turn in one time step: the limit of classical Runge-Kutta's stability."""


@dataclass(frozen=True)
class Shooting(Deformation):
    """The maps that the modes of `synthesis` reach in `steps` time steps.

    The `defect`, on any cells, is the gap to a finer shooting. It is added to the displacement, so that the solver's
    minimum is the finer one's.
    """

    synthesis: Synthesis
    steps: int = 1
    defect: Tensor | None = None

    @property
    def modes(self) -> Modes:
        return self.synthesis.modes

    @property
    def count(self) -> int:
        return self.synthesis.count

    @property
    def band(self) -> Band:
        return self.synthesis.band

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.band.nodes

    def __call__(self, unknowns: Float[Tensor, "1 size"]) -> "Shot":
        return Shot(self, unknowns)

    def with_modes(self, count: int) -> Self:
        return replace(self, synthesis=Synthesis.of(self.modes, count, self.affine.start))

    def momentum(self, unknowns: Tensor, cells: tuple[int, ...] | None = None) -> Float[Tensor, "d *cells"]:
        """The initial momentum on the nodes, or on other cells."""
        return self.synthesis.momentum(self.split(unknowns)[1][0], cells)

    def geodesic(self, unknowns: Tensor) -> Geodesic:
        """The shooting alone, by the scheme that the solvers differentiate."""
        return Geodesic(self.band, self.steps, self.momentum(unknowns))

    def quadrature(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(n, 2 * m) for m, n in zip(self.band.nodes, cells, strict=True))

    def with_stable_steps(self, unknowns: Tensor) -> Self:
        speed = float(self.band.smooth(self.momentum(unknowns)).square().sum(0).max().sqrt())
        steps = math.ceil(2 * math.pi * self.modes.radius[self.count - 1] * speed / PHASE)
        return self if steps <= self.steps else replace(self, steps=steps)

    def traced(self, unknowns: Tensor) -> Self:
        """With the defect to the same geodesic on a finer band, transported semi-Lagrangianly."""
        shooting, band = self.with_stable_steps(unknowns), self.synthesis.refined(FINER).band
        cells = self.quadrature(self.grid.shape)
        displacement = Characteristics(band, resample(self.momentum(unknowns), band.nodes)).displacement(cells)
        return replace(shooting, defect=displacement - resample(shooting.geodesic(unknowns).end, cells))

    def refined(self, factor: float) -> Self:
        return replace(self, synthesis=self.synthesis.refined(factor), steps=math.ceil(factor * self.steps))

    def unrefined(self, unknowns: Tensor) -> Self:
        """On the modes' own band again. A covariance needs the flow to a few per cent, not to a fraction of a voxel."""
        own = Synthesis.of(self.modes, self.count, unknowns)
        if own.band.nodes == self.band.nodes:
            return self
        return replace(self, synthesis=own, steps=2).with_stable_steps(unknowns)

    @cached_property
    def reader(self) -> list[Tensor]:
        """Takes fields from the nodes to the points."""
        return periodic_reader(self.grid, self.band.nodes, self.affine.axes, self.affine.start)

    @cached_property
    def corrections(self) -> tuple[Tensor, Tensor | float]:
        """The points moved by the defect, and what the nodes hold of it."""
        if self.defect is None:
            return self.affine.positions, 0.0
        reader = periodic_reader(self.grid, self.defect.shape[1:], self.affine.axes, self.defect)
        return self.affine.positions + separable.apply(reader, self.defect), self.band.restrict(self.defect)


class Shot(Deformed):
    """A single field goes through the equations without a batch axis, which is quicker."""

    def __init__(self, shooting: Shooting, unknowns: Tensor) -> None:
        self.shooting, self.geodesic = shooting, shooting.geodesic(unknowns)
        landed = separable.apply(shooting.reader, self.geodesic.end).add_(shooting.corrections[0])
        super().__init__(shooting, unknowns, landed)

    def on_nodes(self) -> tuple[Tensor, list[Tensor]]:
        return self.geodesic.end + self.shooting.corrections[1], self.shooting.band.spectral

    def tangent(self, changes: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        coarse = self.geodesic.tangent(self.shooting.synthesis.momentum(changes.squeeze(0)))
        turned = separable.along(self.linear, coarse, -self.dim - 1)
        return separable.apply(self.shooting.reader, turned), lambda: coarse

    def adjoint(self, forces: Tensor, on_nodes: Tensor | None) -> Tensor:
        coarse = separable.apply(separable.transposed(self.shooting.reader), forces)
        coarse = separable.along(self.linear.mT, coarse, -self.dim - 1)
        to_momentum = self.geodesic.adjoint((coarse if on_nodes is None else coarse.add_(on_nodes)).squeeze(0))
        return self.shooting.synthesis.adjoint(to_momentum).view(len(forces), self.dim, -1)

    def gathered(self, fields: Tensor, cells: tuple[int, ...]) -> Tensor:
        grid = self.shooting.grid
        density = per_axis(cells, fields) / per_axis(grid.period, fields)
        places = (self.landed + per_axis(grid.step, fields) / 2).mul_(density)
        index = torch.zeros_like(places[0], dtype=torch.int32)
        for place, size in zip(places.floor_(), cells, strict=True):
            index.mul_(size).add_(place.remainder_(size).int())
        sums = [fields.new_zeros(math.prod(cells)).index_add_(0, index.flatten(), x.flatten()) for x in fields]
        return torch.stack(sums).unflatten(-1, cells)

    def carriers(self) -> tuple[Carry, Carry]:
        """The map is nearly linear in the velocity at half time, while the initial one's short waves drive long ones.

        Minus half the momentum at half time retraces half the geodesic, and its linearisation carries changes back.
        """
        synthesis, halfway = self.shooting.synthesis, self.geodesic.halfway
        back = Geodesic(self.shooting.band, math.ceil(self.shooting.steps / 2), halfway / -2, mapped=False)
        gain = synthesis.symbol.square() / halfway[0].numel()  # It makes `adjoint` the inverse of `momentum`.
        return (
            lambda forces: synthesis.adjoint(back.adjoint(synthesis.momentum(forces.squeeze(0) * gain))),
            lambda steps: synthesis.adjoint(back.tangent(synthesis.momentum(steps.squeeze(0)))) * gain,
        )
