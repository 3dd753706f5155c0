"""An approximate inverse of the Hessian that needs no map to be shot.

To first order a change of the velocity moves each point by minus its value there. The Hessian is then the Gram matrix
of the Fourier modes, weighted by the image's structure tensor. The modes that the images say most about are assembled
densely and factorised; the rest keep a diagonal.

That holds far better for the velocity at half time than for the initial one, whose short waves drive long ones as the
geodesic unfolds. So steps are worked out at half time and carried back by the linearised EPDiff equation.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.shooting import Geodesic
from ..geometry import separable
from ..solvers.cholesky import BlockCholesky
from .information import structure
from .problem import State
from .shooting import Shooting, Shot

DENSE_UNKNOWNS = {2: 1500, 3: 2400}
"""A larger factor takes longer to make than the steps that it saves."""
LEAK, AFFINE_LEAK = 0.05, 1e-3
"""Shares added to the diagonal: for the flow that the model leaves out, and against rounding."""


class Preconditioner:
    """For the problem of `state`, whose prior has the standard deviations `sd`."""

    def __init__(self, state: State, sd: Float[Tensor, " size"]) -> None:
        shot = state.warp
        assert isinstance(shot, Shot)
        self.shooting = shooting = shot.shooting
        weights, first = structure(state, shooting.quadrature(state.comparison.level.shape)), shooting.affine.size
        data = weights.flatten(2).sum(2).diagonal()[:, None] * shooting.split(sd[None])[1][0].square()
        count = min(int((data.mean(0) > 1).sum()), DENSE_UNKNOWNS[len(data)] // len(data))
        of_affine, of_modes = shooting.split(torch.arange(len(sd), device=sd.device)[None])
        index = torch.cat([of_affine[0], of_modes[0, :, :count].flatten()])
        gram = _gram(shooting, weights, count).mul_(sd[index]).mul_(sd[index, None])
        gram.diagonal().mul_(torch.where(index < first, 1 + AFFINE_LEAK, 1 + LEAK)).add_(1)
        self.sd, self.whitened = sd, BlockCholesky(gram[None], sd, index, torch.cat([sd[:first], 1 + data.flatten()]))
        # Minus half the momentum retraces half the geodesic. `gain` makes `adjoint` the inverse of `momentum`.
        halfway = shot.geodesic.halfway
        self.back = Geodesic(shooting.band, math.ceil(shooting.steps / 4), halfway / -2, mapped=False)
        self.gain = shooting.synthesis.symbol.square() / halfway[0].numel()

    def __call__(self, gradients: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        synthesis, rows = self.shooting.synthesis, len(gradients)
        of_affine, of_modes = self.shooting.split(gradients)
        forces = synthesis.adjoint(self.back.adjoint(synthesis.momentum(of_modes.squeeze(0) * self.gain)))
        halfway = torch.cat([of_affine, forces.reshape(rows, -1)], 1)
        of_affine, of_modes = self.shooting.split(self.whitened.solve(halfway * self.sd) * self.sd)
        changes = synthesis.adjoint(self.back.tangent(synthesis.momentum(of_modes.squeeze(0)))) * self.gain
        return torch.cat([of_affine, changes.reshape(rows, -1)], 1)


def _gram(shooting: Shooting, weights: Float[Tensor, "d d *cells"], count: int) -> Tensor:
    """Of the affine generators and the first `count` modes along each axis, which move the map against their sign."""
    modes, grid, dim = shooting.synthesis.modes, shooting.grid, shooting.grid.dim
    cells, box = weights.shape[2:], modes.box(count)
    parts = zip(modes.synthesis(box, cells, weights), grid.cells(cells), grid.extent, strict=True)
    bases = [torch.cat([basis, torch.from_numpy(x - side / 2).to(basis)[:, None]], 1) for basis, x, side in parts]
    # The scalar functions are the centred coordinates, 1, and the modes.
    rows = np.concatenate([np.diag(box), np.zeros((dim, 1), int), modes.rows[:, :count]], 1)
    upper = torch.triu_indices(dim, dim).tolist()
    sums = weights.new_empty(dim, rows.shape[1], dim, rows.shape[1])
    for i, j, block in zip(*upper, separable.gram(weights[*upper], bases, bases, rows, rows), strict=True):
        sums[i, :, j] = sums[j, :, i] = block
    centred = shooting.affine.generators[:, :dim].clone()
    centred[..., dim] += centred[..., :dim] @ centred.new_tensor(grid.extent) / 2
    mixed = torch.tensordot(centred, sums[:, : dim + 1], 2)
    corner, side = mixed[..., : dim + 1].flatten(1) @ centred.flatten(1).T, -mixed[..., dim + 1 :].flatten(1)
    gram = weights.new_empty([len(side) + dim * count] * 2)
    gram[: len(side)], gram[len(side) :, : len(side)] = torch.cat([corner, side], 1), side.T
    gram[len(side) :, len(side) :].view(dim, count, dim, count).copy_(sums[:, dim + 1 :, :, dim + 1 :])
    return gram
