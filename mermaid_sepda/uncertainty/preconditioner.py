"""An approximate inverse of the Hessian that needs no map to be shot.

To first order a change of the velocity moves each point by minus its value there. The Hessian is then the Gram matrix
of the Fourier modes, weighted by the image's structure tensor. The modes that the images say most about are assembled
densely and factorised; the rest keep a diagonal.

That holds far better for the velocity at half time than for the initial one, whose short waves drive long ones as the
geodesic unfolds. So steps are worked out at half time and carried back by the linearised EPDiff equation.
"""

import math
from itertools import combinations_with_replacement

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.shooting import Geodesic
from ..geometry import separable
from ..geometry.grid import per_axis
from .energy import Energy, State

DENSE_UNKNOWNS = {2: 1500, 3: 2400}
LEAK, AFFINE_LEAK = 0.05, 1e-3  # shares added to the diagonal, for the error of the model and against rounding
WORTH_FACTORISING = 1.0  # a mode's data term over its prior term


def structure(energy: Energy, state: State, cells: tuple[int, ...]) -> Float[Tensor, "d d *cells"]:
    """The outer products of the image gradient, each added to the cell that the shooting sends its voxel to."""
    pair, grid = energy.pair, energy.pair.grid
    matrix = state.shot.matrix[:, 1:]
    slopes = matrix.mT @ pair.whitening(state.residual.slopes).flatten(1)
    density = per_axis(cells, matrix) / per_axis(grid.period, matrix)
    places = (state.shot.landed + per_axis(grid.step, matrix) / 2).mul_(density)
    index = torch.zeros_like(places[0], dtype=torch.int32)
    for place, size in zip(places.floor_(), cells, strict=True):
        index.mul_(size).add_(place.remainder_(size).int())
    sums = slopes.new_zeros(grid.dim, grid.dim, math.prod(cells))
    for i, j in combinations_with_replacement(range(grid.dim), 2):
        sums[j, i] = sums[i, j].index_add_(0, index.flatten(), slopes[i] * slopes[j])
    return sums.unflatten(-1, cells)


class Preconditioner:
    """Applies (I + H)^-1, roughly, to tables of whitened unknowns."""

    def __init__(self, energy: Energy, state: State) -> None:
        deformation, dim = energy.deformation, energy.pair.grid.dim
        cells = deformation.quadrature(energy.pair.cells) if deformation.count else energy.pair.cells
        weights = structure(energy, state, cells) / energy.noise
        data = weights.flatten(2).sum(2).diagonal()[:, None] * energy.sd.square()
        self.diagonal = 1 + data
        informed = int((data[:, dim + 1 :].mean(0) > WORTH_FACTORISING).sum())
        count = min(informed, DENSE_UNKNOWNS[dim] // dim)
        self.columns = dim + 1 + count
        sign = torch.ones_like(energy.sd[: self.columns])
        sign[dim + 1 :] = -1
        scale = (energy.sd[: self.columns] * sign).repeat(dim)
        gram = _gram(energy, weights, count).mul_(scale).mul_(scale[:, None])
        gram.diagonal().mul_(torch.where(sign > 0, 1 + AFFINE_LEAK, 1 + LEAK).repeat(dim)).add_(1)
        self.factor = torch.linalg.cholesky(gram)
        self.deformation, self.back = deformation, None
        if deformation.count:
            # Minus half the momentum retraces half the geodesic. `gain` makes `to_modes` the inverse of `momentum`.
            halfway = state.shot.geodesic.halfway
            self.back = Geodesic(deformation.band, math.ceil(deformation.steps / 4), halfway / -2, mapped=False)
            symbol = torch.nn.functional.pad(deformation.symbol, (dim + 1, 0))
            self.scales = energy.sd, (symbol.square() / energy.sd).nan_to_num() / halfway[0].numel()

    def __call__(self, tables: Float[Tensor, "*n d columns"]) -> Float[Tensor, "*n d columns"]:
        if self.back is None:
            return self._solve(tables)
        deformation, first, (sd, gain) = self.deformation, tables.shape[-2] + 1, self.scales
        forces = self.back.adjoint(deformation.momentum(tables * gain))
        halfway = torch.cat([tables[..., :first], deformation.to_modes(forces) * sd[first:]], -1)
        steps = self._solve(halfway)
        changes = self.back.tangent(deformation.momentum(steps * sd))
        return torch.cat([steps[..., :first], deformation.to_modes(changes) * gain[first:]], -1)

    def _solve(self, tables: Tensor) -> Tensor:
        dense, solved = tables[..., : self.columns], tables / self.diagonal
        half = torch.linalg.solve_triangular(self.factor, dense.reshape(-1, len(self.factor)).mT, upper=False)
        solved[..., : self.columns] = torch.linalg.solve_triangular(self.factor.mT, half, upper=True).mT.reshape(
            dense.shape
        )
        return solved


def _gram(energy: Energy, weights: Tensor, count: int) -> Tensor:
    """Sums of weight * f * g over the cells, for f and g among 1, the centred coordinates and `count` modes."""
    modes, grid = energy.deformation.modes, energy.pair.grid
    cells, box = weights.shape[2:], modes.box(count)
    products = []
    for basis, x, extent in zip(modes.synthesis(box, cells, weights), grid.cells(cells), grid.extent, strict=True):
        basis = torch.cat([basis, torch.from_numpy(x - extent / 2).to(basis)[:, None]], 1).mT
        products.append((basis[:, None] * basis).flatten(0, 1))
    rows = np.concatenate([np.zeros((grid.dim, 1), int), np.diag(box), modes.rows[:, :count]], 1)
    sizes = np.array(box) + 1
    strides = np.append(np.cumprod(sizes[:0:-1] ** 2)[::-1], 1)
    left, right = (torch.from_numpy(s @ rows).to(weights.device) for s in (strides * sizes, strides))
    index = left[:, None] + right
    gram = weights.new_empty(grid.dim, len(index), grid.dim, len(index))
    for i in range(grid.dim):
        for j in range(i + 1):
            gram[i, :, j] = gram[j, :, i] = separable.apply(products, weights[i, j]).take(index)
    return gram.view(grid.dim * len(index), -1)
