"""Geodesic shooting as a transform: map = affine o shooting(momentum).

The unknowns are those of the affine part, and then for each axis the Fourier coefficients of the initial velocity, from
the longest wave to the shortest. One geodesic is shot at a time.
"""

import math
from collections.abc import Callable
from copy import copy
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
from ..geometry.grid import Axes, Grid
from .affine import Affine, AffineWarp
from .barrier import Barrier, Guard
from .modes import Synthesis
from .transform import Transform, Warp

FINER = 1.5
"""Results are traced on this many times the solver's nodes: by the three-halves rule, products do not alias."""
PHASE = 2.8
"""Radians that the shortest mode may turn in one time step: the limit of classical Runge-Kutta's stability."""


@dataclass(frozen=True)
class Shooting(Transform):
    """The maps that the modes of `synthesis` reach in `steps` time steps, at the points of `affine`.

    The `defect`, on any cells, is the gap to a finer shooting. It is added to the displacement, so that the solver's
    minimum is the finer one's.
    """

    affine: Affine
    synthesis: Synthesis
    steps: int = 1
    defect: Tensor | None = None
    guard: Guard = Guard()  # noqa: RUF009  # it is frozen

    @property
    def grid(self) -> Grid:
        return self.affine.grid

    @property
    def band(self) -> Band:
        return self.synthesis.band

    @property
    def size(self) -> int:
        return self.affine.size + self.grid.dim * self.synthesis.count

    def __call__(self, unknowns: Float[Tensor, "1 size"]) -> "Shot":
        return Shot(self, unknowns)

    def split(self, unknowns: Tensor) -> tuple[Float[Tensor, "n affine"], Float[Tensor, "n d modes"]]:
        return unknowns[:, : self.affine.size], unknowns[:, self.affine.size :].unflatten(1, (self.grid.dim, -1))

    def matrix(self, unknowns: Tensor) -> Float[Tensor, "d+1 d+1"]:
        """The whole affine part."""
        return self.affine.expand(self.split(unknowns)[0])[0][0]

    def momentum(self, unknowns: Tensor, cells: tuple[int, ...] | None = None) -> Float[Tensor, "d *cells"]:
        """The initial momentum on the nodes, or on other cells."""
        return self.synthesis.momentum(self.split(unknowns)[1][0], cells)

    def geodesic(self, unknowns: Tensor) -> Geodesic:
        """The shooting alone, by the scheme that the solvers differentiate."""
        return Geodesic(self.band, self.steps, self.momentum(unknowns))

    def characteristics(self, unknowns: Tensor) -> Characteristics:
        """The same geodesic on a finer band, which is what results are made of."""
        band = self.synthesis.refined(FINER).band
        return Characteristics(band, resample(self.momentum(unknowns), band.nodes))

    def quadrature(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        """Cells fine enough for products of two fields on the nodes, and no finer than `cells`."""
        return tuple(min(n, 2 * m) for m, n in zip(self.band.nodes, cells, strict=True))

    def at(self, axes: Axes) -> Self:
        """Read at other points."""
        return self if axes is self.affine.axes else replace(self, affine=replace(self.affine, axes=axes))

    def with_stable_steps(self, unknowns: Tensor) -> Self:
        """With as many time steps as these unknowns need, and no fewer than before."""
        speed = float(self.band.smooth(self.momentum(unknowns)).square().sum(0).max().sqrt())
        steps = math.ceil(2 * math.pi * self.synthesis.modes.radius[self.synthesis.count - 1] * speed / PHASE)
        return self if steps <= self.steps else replace(self, steps=steps)

    def refined(self, factor: float) -> Self:
        """With `factor` times the nodes along each axis, up to the voxels, and of time steps."""
        return replace(self, synthesis=self.synthesis.refined(factor), steps=math.ceil(factor * self.steps))

    def unrefined(self, unknowns: Tensor) -> Self:
        """On the modes' own band again. A covariance needs the flow to a few per cent, not to a fraction of a voxel."""
        own = Synthesis.of(self.synthesis.modes, self.synthesis.count, unknowns)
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


class Shot(Warp):
    """The `geodesic` takes the points to `landed`, and the `affine` part follows."""

    def __init__(self, shooting: Shooting, unknowns: Tensor) -> None:
        self.shooting, self.geodesic, self.dim = shooting, shooting.geodesic(unknowns), shooting.grid.dim
        self.landed = separable.apply(shooting.reader, self.geodesic.end).add_(shooting.corrections[0])
        self.affine = AffineWarp(*shooting.affine.expand(shooting.split(unknowns)[0]), self.landed)
        self.linear, self.points = self.affine.matrix[0, : self.dim, : self.dim], self.affine.points

    @cached_property
    def barrier(self) -> Barrier:
        shooting = self.shooting
        return Barrier(self.geodesic.end + shooting.corrections[1], shooting.band.spectral, shooting.guard)

    def guarded(self, shooting: Shooting) -> Self:
        """The same shot for a shooting that differs only in its guard."""
        shot = copy(self)
        shot.shooting = shooting
        vars(shot).pop("barrier", None)
        return shot

    @property
    def penalty(self) -> float:  # type: ignore[override]
        return self.barrier.energy

    def jvp(self, changes: Tensor) -> Tensor:
        return self._tangent(changes)[0]

    def vjp(self, forces: Tensor, on_nodes: Tensor | None = None) -> Tensor:
        """`on_nodes` is a further gradient, in the geodesic's displacement."""
        coarse = separable.apply(separable.transposed(self.shooting.reader), forces)
        coarse = separable.along(self.linear.mT, coarse, -self.dim - 1)
        to_momentum = self.geodesic.adjoint(_squeezed(coarse if on_nodes is None else coarse.add_(on_nodes)))
        to_modes = self.shooting.synthesis.adjoint(to_momentum).reshape(len(forces), -1)
        return torch.cat([self.affine.vjp(forces), to_modes], 1)

    def gradient(self, forces: Tensor) -> Tensor:
        return self.vjp(forces, self.barrier.gradient())

    def curvature(self, changes: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        moves, coarse = self._tangent(changes)
        return self.vjp(weigh(moves), self.barrier.curvature(coarse))

    def _tangent(self, changes: Tensor) -> tuple[Tensor, Tensor]:
        """The changes of the points, and of the geodesic's displacement."""
        of_affine, of_modes = self.shooting.split(changes)
        coarse = self.geodesic.tangent(self.shooting.synthesis.momentum(_squeezed(of_modes)))
        moves = separable.apply(self.shooting.reader, separable.along(self.linear, coarse, -self.dim - 1))
        return self.affine.jvp(of_affine).add_(moves), coarse


def _squeezed(batch: Tensor) -> Tensor:
    """A single field goes through the equations without a batch axis, which is quicker."""
    return batch.squeeze(0)
