"""The Fourier modes of an initial velocity, and the momentum that their coefficients stand for."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.band import Band
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from .deformation import Waves

NEGLIGIBLE_SYMBOL = 2e-5
"""Of the kernel's largest eigenvalue. Fainter modes would need momenta that float32 cannot carry beside the rest."""
MAX_MODES = {2: 1600, 3: 4000}
"""For each component. This bounds the time of a posterior, which grows as its square."""
SHORTEST_WAVE = 4
"""In voxels. Central differences and the interpolation of maps fail on shorter ones."""
NODES_PER_ROW = 1.2
"""Room for some of the finer waves that the flow makes of the modes. The defect makes up for the rest."""


class Modes(Waves):
    """The real Fourier modes of the velocity: all waves down to the length at which the kernel has died away."""

    shortest = SHORTEST_WAVE

    def __init__(self, grid: Grid, kernel: Kernel) -> None:
        self.grid, self.kernel = grid, kernel
        reach = 3 * MAX_MODES[grid.dim] ** (1 / grid.dim) / math.prod(grid.period) ** (1 / grid.dim)
        sizes = [min(n, 2 * math.ceil(reach * p / 2) + 1) for n, p in zip(grid.shape, grid.period, strict=True)]
        waves = [separable.frequencies(n) for n in sizes]
        symbol = kernel.symbol(grid, waves).ravel()
        if not (np.isfinite(symbol).all() and symbol[0] > 0):
            raise InputError("The kernel must be finite and must keep a constant field.")
        radius = np.sqrt(reduce(np.add.outer, [(k / p) ** 2 for k, p in zip(waves, grid.period, strict=True)])).ravel()
        held = reduce(np.logical_and.outer, [k * SHORTEST_WAVE <= n for k, n in zip(waves, grid.shape, strict=True)])
        order = np.argsort(radius, kind="stable")
        order = order[held.ravel()[order]]
        # A running median passes over the ripples that sampling leaves along the axes of a wide Gaussian's symbol.
        marks = np.unique(np.geomspace(8, 8 + min(len(order), MAX_MODES[grid.dim]), 80).astype(int))
        faded = [
            n
            for n in marks
            if n >= len(order) or np.median(symbol[order[n * 3 // 4 : n * 5 // 4]]) < NEGLIGIBLE_SYMBOL * symbol[0]
        ]
        last = order[min([*faded, marks[-1], len(order) - 1])]
        kept = order[(radius[order] <= radius[last]) & (abs(symbol[order]) > NEGLIGIBLE_SYMBOL / 4 * symbol[0])]

        self.rows = np.stack(np.unravel_index(kept, sizes))  # [d, modes], rows of `separable.fourier`
        self.radius, self.symbol = radius[kept], symbol[kept]  # waves per unit length, and eigenvalues of K
        self.outside = np.delete(symbol, kept)

    def box(self, count: int) -> tuple[int, ...]:
        return tuple(int(top + 1) | 1 for top in self.rows[:, :count].max(1, initial=0))

    def synthesis(self, box: tuple[int, ...], cells: tuple[int, ...], like: Tensor) -> list[Tensor]:
        return separable.tensors([separable.fourier(n, m).T * n**0.5 for n, m in zip(cells, box, strict=True)], like)


@dataclass(frozen=True)
class Synthesis:
    """Between the velocity's coefficients `[..., d, count]` in the first `count` modes and the momentum on `band`."""

    modes: Modes
    count: int
    band: Band

    @classmethod
    def of(cls, modes: Modes, count: int, like: Tensor, oversampling: float = NODES_PER_ROW) -> Self:
        rows = zip(modes.box(count), modes.grid.shape, strict=True)
        nodes = [min(n, max(4, 2 * round(oversampling * m / 2))) for m, n in rows]
        return cls(modes, count, Band(modes.grid, nodes, modes.kernel, like))

    def refined(self, factor: float) -> Self:
        """With `factor` times the nodes along each axis, up to the voxels."""
        grid = self.modes.grid
        nodes = [min(n, 2 * round(factor * m / 2)) for m, n in zip(self.band.nodes, grid.shape, strict=True)]
        return replace(self, band=Band(grid, nodes, self.modes.kernel, self.band.like))

    def momentum(self, coefficients: Tensor, cells: tuple[int, ...] | None = None) -> Tensor:
        """On the nodes, or on other cells."""
        table = coefficients.new_zeros(*coefficients.shape[:-1], math.prod(self._box))
        table.index_copy_(-1, self._place, coefficients / self.symbol)
        matrices = self._matrices if cells is None else self.modes.synthesis(self._box, cells, coefficients)
        return separable.apply(matrices, table.unflatten(-1, self._box))

    def adjoint(self, to_momentum: Tensor) -> Tensor:
        table = separable.apply(separable.transposed(self._matrices), to_momentum).flatten(-len(self._box))
        return table.index_select(-1, self._place).div_(self.symbol)

    def coefficients(self, momentum: Float[Tensor, "d *cells"]) -> Float[Tensor, "d count"]:
        """Of a momentum on any cells."""
        matrices = self.modes.synthesis(self._box, momentum.shape[1:], momentum)
        table = separable.apply(separable.transposed(matrices), momentum) / momentum[0].numel()
        return table.flatten(1)[:, self._place] * self.symbol

    @cached_property
    def symbol(self) -> Float[Tensor, " count"]:
        return torch.from_numpy(self.modes.symbol[: self.count]).to(self.band.like)

    @cached_property
    def _box(self) -> tuple[int, ...]:
        return self.modes.box(self.count)

    @cached_property
    def _place(self) -> Tensor:
        """Where the modes lie in a flattened table of Fourier coefficients."""
        place = np.ravel_multi_index(tuple(self.modes.rows[:, : self.count]), self._box)
        return torch.from_numpy(place).to(self.band.like.device)

    @cached_property
    def _matrices(self) -> list[Tensor]:
        return self.modes.synthesis(self._box, self.band.nodes, self.band.like)
