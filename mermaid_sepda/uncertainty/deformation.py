"""From the unknowns to a map: map = start o (identity + small affine map) o shooting."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.characteristics import Characteristics
from ..dynamics.shooting import Geodesic
from ..geometry import separable
from ..geometry.band import Band, resample
from ..geometry.grid import Grid
from .prior import Modes

NODES_PER_ROW = 1.2
FINER = 1.5
PHASE = 2.8  # radians that the shortest mode may turn in one time step


def transform(matrix: Float[Tensor, "... d 1+d"], points: Float[Tensor, "d *cells"]) -> Tensor:
    """Applies affine maps, held as a shift followed by the columns of the matrix."""
    return (matrix[..., 1:] @ points.flatten(1) + matrix[..., :1]).unflatten(-1, points.shape[1:])


def band_for(modes: Modes, count: int, like: Tensor, oversampling: float = NODES_PER_ROW) -> Band:
    """Nodes enough for the first `count` modes and for some of the finer waves that the flow makes of them."""
    rows = zip(modes.box(count), modes.grid.shape, strict=True)
    return Band(modes.grid, [min(n, max(4, 2 * round(oversampling * m / 2))) for m, n in rows], modes.kernel, like)


@dataclass(frozen=True)
class Deformation:
    """The maps that the first `count` modes reach, with `steps` time steps on `band`."""

    modes: Modes
    count: int
    band: Band
    start: Float[Tensor, "d 1+d"]
    steps: int = 1

    @property
    def grid(self) -> Grid:
        return self.modes.grid

    def affine(self, unknowns: Tensor) -> Float[Tensor, "d 1+d"]:
        """The whole affine part of the map."""
        return self.start + self.affine_change(unknowns)

    def affine_change(self, unknowns: Tensor) -> Float[Tensor, "... d 1+d"]:
        """The unknown part, which turns about the centre of the image, as a shift and a matrix."""
        return self.start[:, 1:] @ unknowns[..., : self.grid.dim + 1] @ self._centring

    def momentum(self, unknowns: Tensor, cells: tuple[int, ...] | None = None) -> Tensor:
        """The initial momentum on the nodes, or on other cells."""
        box = self._box
        table = unknowns.new_zeros(*unknowns.shape[:-1], math.prod(box))
        table.index_copy_(-1, self._place, unknowns[..., self.grid.dim + 1 :] / self.symbol)
        matrices = self._synthesis if cells is None else self.modes.synthesis(box, cells, unknowns)
        return separable.apply(matrices, table.unflatten(-1, box))

    def coefficients(self, momentum: Float[Tensor, "d *cells"]) -> Float[Tensor, "d modes"]:
        """The velocity coefficients of a momentum on any cells."""
        matrices = self.modes.synthesis(self._box, momentum.shape[1:], momentum)
        table = separable.apply(separable.transposed(matrices), momentum) / momentum[0].numel()
        return table.flatten(1)[:, self._place] * self.symbol

    def geodesic(self, unknowns: Tensor) -> Geodesic:
        """The shooting alone, by the scheme that the solvers differentiate."""
        return Geodesic(self.band, self.steps if self.count else 0, self.momentum(unknowns))

    def gradient(self, to_affine: Float[Tensor, "*n d 1+d"], to_momentum: Tensor) -> Float[Tensor, "*n d columns"]:
        """In the unknowns, from those in `affine` and in `momentum`."""
        return torch.cat([self.start[:, 1:].mT @ to_affine @ self._centring.mT, self.to_modes(to_momentum)], -1)

    def to_modes(self, to_momentum: Tensor) -> Float[Tensor, "*n d modes"]:
        """The adjoint of `momentum`."""
        table = separable.apply(separable.transposed(self._synthesis), to_momentum).flatten(-self.grid.dim)
        return table.index_select(-1, self._place).div_(self.symbol)

    def with_stable_steps(self, unknowns: Tensor) -> "Deformation":
        """With as many time steps as these unknowns need, and no fewer than before."""
        speed = float(self.band.smooth(self.momentum(unknowns)).square().sum(0).max().sqrt())
        steps = math.ceil(2 * math.pi * self.modes.radius[max(self.count, 1) - 1] * speed / PHASE)
        return self if steps <= self.steps else replace(self, steps=steps)

    def characteristics(self, unknowns: Tensor) -> Characteristics:
        """The same geodesic on a finer band, which is what results are made of."""
        band = self.refined(FINER).band
        return Characteristics(band, resample(self.momentum(unknowns), band.nodes))

    def refined(self, factor: float) -> "Deformation":
        """The same modes with `factor` times the nodes along each axis, up to the voxels, and of time steps."""
        nodes = [min(n, 2 * round(factor * m / 2)) for m, n in zip(self.band.nodes, self.grid.shape, strict=True)]
        band = Band(self.grid, nodes, self.modes.kernel, self.start)
        return replace(self, band=band, steps=math.ceil(factor * self.steps))

    def unrefined(self, unknowns: Tensor) -> "Deformation":
        """On the modes' own band again. A covariance needs the flow to a few per cent, not to a fraction of a voxel."""
        band = band_for(self.modes, self.count, self.start)
        return self if band.nodes == self.band.nodes else replace(self, band=band, steps=2).with_stable_steps(unknowns)

    def quadrature(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        """Cells fine enough for products of two fields on the nodes, and no finer than `cells`."""
        return tuple(min(n, 2 * m) for m, n in zip(self.band.nodes, cells, strict=True))

    @cached_property
    def _centring(self) -> Tensor:
        matrix = np.eye(self.grid.dim + 1)
        matrix[1:, 0] = -np.array(self.grid.extent) / 2
        return torch.from_numpy(matrix).to(self.start)

    @cached_property
    def _box(self) -> tuple[int, ...]:
        return self.modes.box(self.count)

    @cached_property
    def _place(self) -> Tensor:
        return self.modes.place(self.count, self._box, self.start.device)

    @cached_property
    def symbol(self) -> Tensor:
        return torch.from_numpy(self.modes.symbol[: self.count]).to(self.start)

    @cached_property
    def _synthesis(self) -> list[Tensor]:
        return self.modes.synthesis(self._box, self.band.nodes, self.start)
