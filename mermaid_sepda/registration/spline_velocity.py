"""A velocity v in a spline basis, as a transform: the flow exp(v), or to first order the displacement id + v.

The flow is found on a lattice about as fine as the knots, and is carried to the points by a spline.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.exponential import exponential
from ..geometry import separable
from ..geometry.basis import Basis
from ..geometry.grid import Axes, mesh, per_axis
from ..geometry.reading import read_linearly
from .transform import Transform, Warp

NODES_PER_KNOT = {2: 1.5, 3: 1.3}
"""With fewer, labels overlap less; more only take longer."""
HELD_WAVES = 0.75
"""Of the shortest wave that the points could hold. The images there are too blurred to show shorter ones."""


@dataclass(frozen=True, eq=False)
class SplineVelocity(Transform):
    """At the points on `axes`. The unknowns are the coefficients along one axis after another, in units."""

    basis: Basis
    axes: Axes
    flows: bool = True

    @property
    def size(self) -> int:
        return self.basis.grid.dim * len(self.basis)

    @cached_property
    def matrices(self) -> list[Tensor]:
        """The basis at the points."""
        if not self.flows:
            return self.basis.at(self.axes)
        return [reader @ waves for reader, waves in zip(self._to_points, self._at_nodes, strict=True)]

    @cached_property
    def positions(self) -> Float[Tensor, "d *points"]:
        return mesh(self.axes, self.basis.like)

    def __call__(self, unknowns: Float[Tensor, "n size"]) -> Warp:
        return (_Flow if self.flows else _Displacement)(self, unknowns)

    def inverse(self, unknowns: Float[Tensor, "n size"]) -> Float[Tensor, "n d *points"]:
        """The inverse maps: exp(-v), or for a displacement the limit of a damped fixed-point iteration."""
        if self.flows:
            return self(-unknowns).points
        gaps = per_axis(self._gaps, unknowns)
        forward = self.basis.vectors(unknowns, self._at_nodes).div_(gaps)
        back = -forward
        for _ in range(8):
            back = back.lerp(-read_linearly(forward, back), 0.6)
        return separable.apply(self._to_points, back.mul_(gaps)).add_(self.positions)

    @property
    def shown(self) -> int:
        """How many coefficients along each axis the points can show."""
        return int((self._top_waves >= self.basis.rows.T).all(1).sum())

    @cached_property
    def _top_waves(self) -> list[float]:
        parts = zip(self.axes, self.basis.bounds, strict=True)
        return [HELD_WAVES * (high - low) / (x[1] - x[0]) if self.flows else math.inf for x, (low, high) in parts]

    @cached_property
    def _nodes(self) -> list[int]:
        return [
            min(max(4, len(x)), math.ceil(NODES_PER_KNOT[len(self.axes)] * m))
            for x, m in zip(self.axes, self.basis.knots, strict=True)
        ]

    @cached_property
    def _at_nodes(self) -> list[Tensor]:
        parts = zip(self.basis.at(self.basis.lattice(self._nodes)), self._top_waves, strict=True)
        return [waves * (torch.arange(waves.shape[1], device=waves.device) <= top) for waves, top in parts]

    @cached_property
    def _to_points(self) -> list[Tensor]:
        parts = zip(self._nodes, self.axes, self.basis.bounds, strict=True)
        return separable.tensors([separable.spline_within(*part) for part in parts], self.basis.like)

    @cached_property
    def _gaps(self) -> list[float]:
        return [(high - low) / (m - 1) for m, (low, high) in zip(self._nodes, self.basis.bounds, strict=True)]


class _Displacement(Warp):
    def __init__(self, transform: SplineVelocity, unknowns: Tensor) -> None:
        self.transform = transform
        self.points = transform.basis.vectors(unknowns, transform.matrices).add_(transform.positions)

    def jvp(self, changes: Tensor) -> Tensor:
        return self.transform.basis.vectors(changes, self.transform.matrices)

    def vjp(self, forces: Tensor) -> Tensor:
        return self.transform.basis.adjoint(forces, self.transform.matrices).flatten(1)


class _Flow(Warp):
    def __init__(self, transform: SplineVelocity, unknowns: Tensor) -> None:
        self.transform = transform
        self.flow = exponential(transform.basis.vectors(unknowns, transform._at_nodes), transform._gaps)
        self.points = separable.apply(transform._to_points, self.flow.end).add_(transform.positions)

    def jvp(self, changes: Tensor) -> Tensor:
        velocity = self.transform.basis.vectors(changes, self.transform._at_nodes)
        return separable.apply(self.transform._to_points, self.flow.tangent(velocity))

    def vjp(self, forces: Tensor) -> Tensor:
        on_nodes = separable.apply(separable.transposed(self.transform._to_points), forces)
        return self.transform.basis.adjoint(self.flow.adjoint(on_nodes), self.transform._at_nodes).flatten(1)
