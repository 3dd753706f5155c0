"""Takes out how a subject happened to lie in the scanner, which would otherwise pass for anatomical variation."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...geometry.grid import Grid
from ...uncertainty.affine import first_guess
from ...uncertainty.deformation import transform
from ...uncertainty.pair import Pair
from .scan import Placement

ROUNDS = ((12, 24), (24, 48))  # cells along the longest side; between rounds the image is placed anew
MOST_STEPS = 30
SETTLED = 1e-5  # a relative gain in the mismatch below this ends a level


def prealigned(start: Placement, image: NDArray[np.float32], reference: NDArray[np.float32], rigid: bool) -> Placement:
    """`start`, followed by the rigid or affine motion under which `image` correlates best with `reference`."""
    placement, grid = start, Grid(start.common.shape, start.common.spacing)
    step = np.array(grid.step)
    for levels in ROUNDS:
        arrays = placement.image(image), reference, placement.covered()
        source, target, mask = (torch.from_numpy(array).float() for array in arrays)
        pairs = [Pair(grid, source / source.std(), target / target.std(), mask, level) for level in levels]
        motion = first_guess(pairs[0])
        for pair in pairs:
            motion = _descend(pair, motion, rigid)
        shift, linear = motion[:, 0].double().numpy() / step, motion[:, 1:].double().numpy() * step / step[:, None]
        placement = Placement(start.own, start.common, placement.matrix @ linear, placement(shift))
    return placement


def _descend(pair: Pair, motion: Tensor, rigid: bool) -> Tensor:
    """Levenberg-Marquardt on `motion` `[d, 1 + d]`, composing it with the exponential of each step."""
    dim = pair.grid.dim
    generators = torch.eye(dim * (dim + 1)).view(-1, dim, dim + 1)
    if rigid:
        generators[..., 1:] = generators[..., 1:] - generators[..., 1:].mT.clone()
        generators = generators[generators.triu(1).sum((1, 2)) + generators[..., 0].sum(1) > 0]
    residual, damping = pair.residual(transform(motion, pair.positions)), 1e-3
    for _ in range(MOST_STEPS):
        moved = transform(motion, pair.positions)
        rows = torch.stack([(transform(g, moved) * residual.slopes).sum(0).flatten() for g in generators]).double()
        normal = rows @ rows.T
        normal += (damping * normal.diagonal() + 1e-12).diag()
        weights = torch.linalg.solve(normal, -rows @ residual.values.flatten().double()).float()
        change = torch.cat([torch.zeros(1, dim + 1), torch.tensordot(weights, generators, 1)]).matrix_exp()
        trial = (change @ torch.cat([torch.eye(1, dim + 1), motion]))[1:]
        tried = pair.residual(transform(trial, pair.positions))
        gain = 1 - float(tried.values.square().sum() / residual.values.square().sum())
        if not abs(gain) > SETTLED:
            break
        motion, residual, damping = (trial, tried, damping / 4) if gain > 0 else (motion, residual, damping * 8)
    return motion
