"""The flow of a stationary velocity that is a sum of cosines: map = affine o exp(-velocity).

Unlike a geodesic's periodic modes, cosines leave opposite faces free of each other, and no kernel bounds their detail.
The flow is found on a few nodes for each cosine, so a step costs a fraction of a shooting.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.exponential import exponential
from ..geometry import separable
from ..geometry.grid import Axes, Grid
from .deformation import Deformation, Deformed, Waves

SHORTEST = 6.0
"""In points: the shortest wave. Each coefficient then has three points along every axis to decide it."""
MARGIN = 0.03
"""Of the side. Cosines are level at the faces of their box, which the image's own faces need not be."""
MOST_COSINES = 20_000
"""For each component. With more, the solver's own vectors would cost more than the images do."""
NODES_PER_COSINE = 1.5
"""Three to the shortest wave: the barrier sees its slope's peaks to within half."""


class Cosines(Waves):
    """On a box that reaches a `MARGIN` past each face."""

    def __init__(self, grid: Grid, rigid: bool = False) -> None:
        self.grid, self.shortest = grid, SHORTEST
        self.sides = [p * (1 + 2 * MARGIN) for p in grid.period]
        ball = math.pi ** (grid.dim / 2) / math.gamma(grid.dim / 2 + 1)
        reach = min(
            1 / (self.shortest * min(grid.step)), (MOST_COSINES / ball / math.prod(self.sides)) ** (1 / grid.dim)
        )
        waves = [
            np.arange(max(3, 1 + int(2 * side * min(reach, 1 / (self.shortest * h))))) / (2 * side)
            for side, h in zip(self.sides, grid.step, strict=True)
        ]
        radius = np.sqrt(reduce(np.add.outer, [k**2 for k in waves]))
        order = np.argsort(radius, axis=None, kind="stable")
        kept = order[radius.ravel()[order] <= max(reach, 1.5)][: 0 if rigid else None]
        self.rows, self.radius = np.stack(np.unravel_index(kept, radius.shape)), radius.ravel()[kept]

    def box(self, count: int) -> tuple[int, ...]:
        return tuple(int(top) + 1 for top in self.rows[:, :count].max(1, initial=0))

    def synthesis(self, box: tuple[int, ...], cells: tuple[int, ...], like: Tensor) -> list[Tensor]:
        return self.at(box, self.grid.cells(cells), like)

    def at(self, box: tuple[int, ...], axes: Axes, like: Tensor) -> list[Tensor]:
        """Matrices from coefficients to values on the tensor product of `axes`."""
        matrices = []
        for m, x, side, extent in zip(box, axes, self.sides, self.grid.extent, strict=True):
            k = np.arange(m)
            matrices.append(np.cos(np.pi * np.outer((x - extent / 2) / side + 0.5, k)) * np.where(k, 2**0.5, 1))
        return separable.tensors(matrices, like)


@dataclass(frozen=True)
class Stationary(Deformation):
    """With the first `used` of `cosines`. With none, the map is its affine part."""

    cosines: Cosines
    used: int = 0
    density: float = NODES_PER_COSINE

    @property
    def modes(self) -> Cosines:
        return self.cosines

    @property
    def count(self) -> int:
        return self.used

    @cached_property
    def box(self) -> tuple[int, ...]:
        return self.cosines.box(self.used)

    @cached_property
    def nodes(self) -> tuple[int, ...]:
        return tuple(min(n, max(4, round(self.density * m))) for m, n in zip(self.box, self.grid.shape, strict=True))

    def __call__(self, unknowns: Float[Tensor, "1 size"]) -> "Flowed":
        return Flowed(self, unknowns)

    def with_modes(self, count: int) -> Self:
        return replace(self, used=count)

    def refined(self, factor: float) -> Self:
        return replace(self, density=factor * self.density)

    def quadrature(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(n, max(8, 2 * m)) for m, n in zip(self.box, cells, strict=True))

    def velocity(self, coefficients: Float[Tensor, "... modes"]) -> Float[Tensor, "... nodes"]:
        """Of the flow from the target to the source."""
        table = coefficients.new_zeros(*coefficients.shape[:-1], math.prod(self.box))
        return separable.apply(self.to_nodes, table.index_copy_(-1, self.place, -coefficients).unflatten(-1, self.box))

    @cached_property
    def place(self) -> Tensor:
        place = np.ravel_multi_index(tuple(self.cosines.rows[:, : self.used]), self.box)
        return torch.from_numpy(place).to(self.affine.start.device)

    @cached_property
    def to_nodes(self) -> list[Tensor]:
        """The outer nodes lie on the outer voxels, where a fold is likeliest."""
        axes = [np.linspace(0, side, m) for side, m in zip(self.grid.extent, self.nodes, strict=True)]
        return self.cosines.at(self.box, axes, self.affine.start)

    @cached_property
    def reader(self) -> list[separable.Banded]:
        """Takes fields from the nodes to the points."""
        like, parts = self.affine.start, zip(self.nodes, self.affine.axes, self.grid.extent, strict=True)
        return [_reader(m, (x / side).tobytes(), like.dtype, like.device) for m, x, side in parts]

    @cached_property
    def gaps(self) -> list[float]:
        return [side / (m - 1) for side, m in zip(self.grid.extent, self.nodes, strict=True)]

    @cached_property
    def derivatives(self) -> list[separable.Banded]:
        """On the nodes."""
        like = self.affine.start
        return [_slopes(m, gap, like.dtype, like.device) for m, gap in zip(self.nodes, self.gaps, strict=True)]


class Flowed(Deformed):
    def __init__(self, form: Stationary, unknowns: Tensor) -> None:
        self.form, self.flow = form, exponential(form.velocity(form.split(unknowns)[1]), form.gaps)
        super().__init__(form, unknowns, separable.apply(form.reader, self.flow.end[0]).add_(form.affine.positions))

    def on_nodes(self) -> tuple[Tensor, list[separable.Banded]]:
        return self.flow.end[0], self.form.derivatives

    def tangent(self, changes: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        coarse = self.flow.tangent(self.form.velocity(changes))
        return separable.apply(self.form.reader, separable.along(self.linear, coarse, -self.dim - 1)), lambda: coarse[0]

    def adjoint(self, forces: Tensor, on_nodes: Tensor | None) -> Tensor:
        coarse = separable.apply(separable.transposed(self.form.reader), forces)
        coarse = separable.along(self.linear.mT, coarse, -self.dim - 1)
        to_velocity = self.flow.adjoint(coarse if on_nodes is None else coarse.add_(on_nodes))
        table = separable.apply(separable.transposed(self.form.to_nodes), to_velocity)
        return table.flatten(-self.dim).index_select(-1, self.form.place).neg_()

    def gathered(self, fields: Tensor, cells: tuple[int, ...]) -> Tensor:
        """Shared between the two nearest cells along each axis."""
        parts = zip(self.form.grid.cells(cells), self.form.affine.axes, strict=True)
        hats = [(1 - abs(x.clip(at[0], at[-1]) - at[:, None]) / (at[1] - at[0])).clip(0) for at, x in parts]
        return separable.apply(separable.banded(hats, fields), fields)


@lru_cache(32)
def _reader(size: int, shares: bytes, dtype: torch.dtype, device: torch.device) -> separable.Banded:
    matrix = separable.natural_spline(size, np.frombuffer(shares) * (size - 1))
    return separable.Banded.of(matrix, dtype, device)


@lru_cache(32)
def _slopes(size: int, gap: float, dtype: torch.dtype, device: torch.device) -> separable.Banded:
    matrix = separable.natural_spline(size, np.arange(float(size)), derivative=True) / gap
    return separable.Banded.of(matrix, dtype, device)
