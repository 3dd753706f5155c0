"""An approximate inverse of the Hessian that needs no map to be shot.

To first order a change of the modes' sum moves each point by minus its value there. The Hessian is then the Gram matrix
of the modes, weighted by the image's structure tensor. The modes that the images say most about are assembled
densely and factorised; the rest keep a diagonal.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..solvers.cholesky import BlockCholesky
from .deformation import Deformation, Deformed
from .information import structure
from .problem import State

DENSE_UNKNOWNS = {2: 1500, 3: 2400}
"""A larger factor takes longer to make than the steps that it saves."""
DENSE_PER_SIDE, DENSE_MOST, DENSE_LOOSE = 6, 4000, 500
"""The same for a stationary flow, whose steps cost less: times the root of the number of points, at most, and under
a residual that is not noise, where the Gauss-Newton model is too rough to repay more."""
LEAK, STATIONARY_LEAK, AFFINE_LEAK = 0.05, 0.005, 1e-3
"""Shares added to the diagonal: for the flow that the model leaves out, and against rounding."""


class Preconditioner:
    """For the problem of `state`, whose prior has the standard deviations `sd`."""

    def __init__(self, state: State, sd: Float[Tensor, " size"], tight: bool = True) -> None:
        warp = state.warp
        assert isinstance(warp, Deformed)
        self.deformation, self.carriers, self.sd = (deformation := warp.deformation), warp.carriers(), sd
        first, cells = deformation.affine.size, deformation.quadrature(state.comparison.level.shape)
        weights = structure(state, cells)
        data = weights.flatten(2).sum(2).diagonal()[:, None] * deformation.split(sd[None])[1][0].square()
        most = int(DENSE_PER_SIDE * state.comparison.warped.numel() ** 0.5) if tight else DENSE_LOOSE
        most, leak = (DENSE_UNKNOWNS[len(data)], LEAK) if self.carriers else (min(most, DENSE_MOST), STATIONARY_LEAK)
        count = min(int((data.mean(0) > 1).sum()), most // len(data))
        of_affine, of_modes = deformation.split(torch.arange(len(sd), device=sd.device)[None])
        index = torch.cat([of_affine[0], of_modes[0, :, :count].flatten()])
        gram = _gram(deformation, weights, count).mul_(sd[index]).mul_(sd[index, None])
        gram.diagonal().mul_(torch.where(index < first, 1 + AFFINE_LEAK, 1 + leak)).add_(1)
        self.whitened = BlockCholesky(gram[None], sd, index, torch.cat([sd[:first], 1 + data.flatten()]))

    def __call__(self, gradients: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        return self._carried(self.whitened.solve(self._carried(gradients, 0) * self.sd) * self.sd, 1)

    def _carried(self, rows: Tensor, way: int) -> Tensor:
        if self.carriers is None:
            return rows
        of_affine, of_modes = self.deformation.split(rows)
        return torch.cat([of_affine, self.carriers[way](of_modes).reshape(len(rows), -1)], 1)


def _gram(deformation: Deformation, weights: Float[Tensor, "d d *cells"], count: int) -> Tensor:
    """Of the affine generators and the first `count` modes along each axis, which move the map against their sign."""
    modes, grid, dim = deformation.modes, deformation.grid, deformation.grid.dim
    cells, box = weights.shape[2:], modes.box(count)
    parts = zip(modes.synthesis(box, cells, weights), grid.cells(cells), grid.extent, strict=True)
    bases = [torch.cat([basis, torch.from_numpy(x - side / 2).to(basis)[:, None]], 1) for basis, x, side in parts]
    # The scalar functions are the centred coordinates, 1, and the modes.
    rows = np.concatenate([np.diag(box), np.zeros((dim, 1), int), modes.rows[:, :count]], 1)
    upper = torch.triu_indices(dim, dim).tolist()
    sums = weights.new_empty(dim, rows.shape[1], dim, rows.shape[1])
    for i, j, block in zip(*upper, separable.gram(weights[*upper], bases, bases, rows, rows), strict=True):
        sums[i, :, j] = sums[j, :, i] = block
    centred = deformation.affine.generators[:, :dim].clone()
    centred[..., dim] += centred[..., :dim] @ centred.new_tensor(grid.extent) / 2
    mixed = torch.tensordot(centred, sums[:, : dim + 1], 2)
    corner, side = mixed[..., : dim + 1].flatten(1) @ centred.flatten(1).T, -mixed[..., dim + 1 :].flatten(1)
    gram = weights.new_empty([len(side) + dim * count] * 2)
    gram[: len(side)], gram[len(side) :, : len(side)] = torch.cat([corner, side], 1), side.T
    gram[len(side) :, len(side) :].view(dim, count, dim, count).copy_(sums[:, dim + 1 :, :, dim + 1 :])
    return gram
