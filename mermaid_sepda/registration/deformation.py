"""What the transforms of a pair share: map = affine o (identity + displacement), with the displacement made of waves.

The unknowns are those of the affine part, and then for each axis the coefficients of the waves, from the longest to
the shortest. To first order the displacement is minus their sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..geometry.fields import Field
from ..geometry.grid import Axes, Grid
from .affine import Affine, AffineWarp
from .barrier import Barrier, Guard
from .transform import Transform, Warp


class Waves(ABC):
    """Products of one wave along each axis of `grid`, each with a mean square of 1, from the longest to the shortest.

    `rows` `[d, waves]` says which along each axis, and `radius` how many waves there are to a unit of length.
    """

    grid: Grid
    rows: NDArray[np.intp]
    radius: NDArray[np.float64]
    shortest: float
    """In steps between compared points: the shortest wave that a pyramid level fits."""

    def __len__(self) -> int:
        return len(self.radius)

    def within(self, radius: float) -> int:
        """How many are no shorter than 1 / `radius`."""
        return int(np.searchsorted(self.radius, radius * (1 + 1e-9), "right"))

    @abstractmethod
    def box(self, count: int) -> tuple[int, ...]:
        """How many rows along each axis the first `count` use."""

    @abstractmethod
    def synthesis(self, box: tuple[int, ...], cells: tuple[int, ...], like: Tensor) -> list[Tensor]:
        """Matrices from coefficients to values on `cells` that tile the image."""


@dataclass(frozen=True)
class Deformation(Transform):
    """The maps that the first `count` of `modes` reach, at the points of `affine`. It takes one row at a time."""

    affine: Affine
    guard: Guard = field(default=Guard(), kw_only=True)

    @property
    @abstractmethod
    def modes(self) -> Waves: ...

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def nodes(self) -> tuple[int, ...]:
        """The cells on which the barrier sees the map."""

    @abstractmethod
    def __call__(self, unknowns: Float[Tensor, "1 size"]) -> "Deformed": ...

    @abstractmethod
    def with_modes(self, count: int) -> Self: ...

    @abstractmethod
    def quadrature(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        """Cells fine enough for products of two changes of the map, and no finer than `cells`."""

    @property
    def grid(self) -> Grid:
        return self.affine.grid

    @property
    def size(self) -> int:
        return self.affine.size + self.grid.dim * self.count

    def split(self, unknowns: Tensor) -> tuple[Float[Tensor, "n affine"], Float[Tensor, "n d modes"]]:
        first = self.affine.size
        return unknowns[:, :first], unknowns[:, first:].unflatten(1, (self.grid.dim, self.count))

    def truncated(self, unknowns: Tensor, count: int) -> Tensor:
        """For another `count` of modes: cut short, or with zeros."""
        of_affine, of_modes = self.split(unknowns)
        return torch.cat([of_affine, torch.nn.functional.pad(of_modes, (0, count - self.count)).flatten(1)], 1)

    def matrix(self, unknowns: Tensor) -> Float[Tensor, "d+1 d+1"]:
        """The whole affine part."""
        return self.affine.expand(self.split(unknowns)[0])[0][0]

    def at(self, axes: Axes) -> Self:
        """Read at other points."""
        return self if axes is self.affine.axes else replace(self, affine=replace(self.affine, axes=axes))

    def with_stable_steps(self, unknowns: Tensor) -> Self:
        """With any time steps that these unknowns need."""
        return self

    def traced(self, unknowns: Tensor) -> Self:
        """Without the error of any numerical scheme, at these unknowns."""
        return self

    def refined(self, factor: float) -> Self:
        """With any numerical scheme that many times finer."""
        return self

    def unrefined(self, unknowns: Tensor) -> Self:
        """With the cheapest scheme that a covariance can bear."""
        return self


Carry = Callable[[Tensor], Tensor]


class Deformed(Warp):
    """The displacement takes the points to `landed`, and the `affine` part follows."""

    def __init__(self, deformation: Deformation, unknowns: Tensor, landed: Float[Tensor, "d *points"]) -> None:
        self.deformation, self.landed, self.dim = deformation, landed, len(landed)
        self.affine = AffineWarp(*deformation.affine.expand(deformation.split(unknowns)[0]), landed)
        self.linear, self.points = self.affine.matrix[0, : self.dim, : self.dim], self.affine.points

    @abstractmethod
    def on_nodes(self) -> tuple[Float[Tensor, "d *nodes"], Sequence[Field]]:
        """The displacement, and the matrices that differentiate it."""

    @abstractmethod
    def tangent(self, changes: Float[Tensor, "n d modes"]) -> tuple[Tensor, Callable[[], Tensor]]:
        """The changes of the points, and a function that gives those of the displacement on the nodes."""

    @abstractmethod
    def adjoint(self, forces: Float[Tensor, "n d *points"], on_nodes: Tensor | None) -> Float[Tensor, "n d modes"]:
        """Of `tangent`."""

    @abstractmethod
    def gathered(self, fields: Float[Tensor, "c *points"], cells: tuple[int, ...]) -> Float[Tensor, "c *cells"]:
        """The sums over the points, each in the cell where the waves act on it."""

    def carriers(self) -> tuple[Carry, Carry] | None:
        """For gradients in the modes and for steps: to and from coordinates in which the map is nearer to linear."""
        return None

    @cached_property
    def barrier(self) -> Barrier:
        return Barrier(*self.on_nodes(), self.deformation.guard)

    def guarded(self, deformation: Deformation) -> Self:
        """The same map for a deformation that differs only in its guard."""
        warp = copy(self)
        warp.deformation = deformation
        vars(warp).pop("barrier", None)
        return warp

    @property
    def penalty(self) -> float:  # type: ignore[override]
        return self.barrier.energy

    def jvp(self, changes: Tensor) -> Tensor:
        return self._moves(changes)[0]

    def vjp(self, forces: Tensor, on_nodes: Tensor | None = None) -> Tensor:
        """`on_nodes` is a further gradient, in the displacement there."""
        return torch.cat([self.affine.vjp(forces), self.adjoint(forces, on_nodes).flatten(1)], 1)

    def gradient(self, forces: Tensor) -> Tensor:
        return self.vjp(forces, self.barrier.gradient())

    def curvature(self, changes: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        moves, on_nodes = self._moves(changes)
        return self.vjp(weigh(moves), self.barrier.curvature(on_nodes()) if self.barrier.active else None)

    def _moves(self, changes: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        of_affine, of_modes = self.deformation.split(changes)
        moves, on_nodes = self.tangent(of_modes)
        return self.affine.jvp(of_affine).add_(moves), on_nodes
