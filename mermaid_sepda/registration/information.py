"""How much a pair of images says about a smooth velocity, from their structure tensor."""

import math
from itertools import combinations_with_replacement

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import per_axis
from .problem import State
from .shooting import Shot

PATCHES = 12
"""Along the longest side: about the shortest wave of the default kernel."""
TRACE = 0.01
"""The share of the posterior variance that modes may hold and still be left out."""


def structure(state: State, cells: tuple[int, ...]) -> Float[Tensor, "d d *cells"]:
    """The outer products of the residual's slopes, each added to the cell that the shooting sends its point to."""
    shot, grid = state.warp, state.comparison.level.grid
    assert isinstance(shot, Shot)
    slopes = shot.linear.mT @ state.misfit.whiten(state.slopes[0]).flatten(1)
    density = per_axis(cells, slopes) / per_axis(grid.period, slopes)
    places = (shot.landed + per_axis(grid.step, slopes) / 2).mul_(density)
    index = torch.zeros_like(places[0], dtype=torch.int32)
    for place, size in zip(places.floor_(), cells, strict=True):
        index.mul_(size).add_(place.remainder_(size).int())
    sums = slopes.new_zeros(grid.dim, grid.dim, math.prod(cells))
    for i, j in combinations_with_replacement(range(grid.dim), 2):
        sums[j, i] = sums[i, j].index_add_(0, index.flatten(), slopes[i] * slopes[j])
    return sums.unflatten(-1, cells)


class Information:
    """The information about each mode, as if the structure tensor were constant within each patch.

    A mode of prior variance s then keeps the share h = s w / (1 + s w) of its signal, for each eigenvalue w there.
    """

    def __init__(self, state: State) -> None:
        grid = state.comparison.level.grid
        patches = [max(2, round(PATCHES * p / max(grid.period))) for p in grid.period]
        blurs = [separable.gaussian_blur(2 * n, np.arange(0.5, 2 * n, 2, dtype=float), 0.7) for n in patches]
        tensor = structure(state, tuple(2 * n for n in patches))
        tensor = separable.apply(separable.tensors(blurs, tensor), tensor) * tensor[0, 0].numel()
        eigenvalues = np.linalg.eigvalsh(tensor.flatten(2).permute(2, 0, 1).double().cpu().numpy()).ravel()
        self.eigenvalues = np.quantile(eigenvalues.clip(1e-30), (np.arange(64) + 0.5) / 64)
        self.dim = grid.dim

    def shares(self, variances: NDArray[np.float64]) -> NDArray[np.float64]:
        """h, `[modes, quantiles of w]`."""
        ratio = variances[:, None] * self.eigenvalues
        return np.asarray(ratio / (1 + ratio))

    def needed(self, variances: NDArray[np.float64]) -> int:
        """How many modes hold all but a trace of the variance that is left at a typical place in the object."""
        typical = self.eigenvalues[self.eigenvalues >= 1e-2 * self.eigenvalues.mean()]
        left = variances / (1 + variances * np.median(typical))
        return 1 + int(np.argmax(left.cumsum() >= (1 - TRACE) * left.sum()))

    def degrees(self, variances: NDArray[np.float64]) -> float:
        """The effective degrees of freedom: how many unknowns the images, not the prior, determine."""
        return float(self.dim * self.shares(variances).mean(1).sum())
