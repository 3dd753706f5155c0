"""How much a pair of images says about a smooth velocity, from their structure tensor."""

from itertools import combinations_with_replacement, product

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from ..geometry import separable
from .deformation import Deformed
from .problem import State

PATCHES = 12
"""Along the longest side: about the shortest wave of the default kernel."""
TABULATED = 48
"""Variances. They are at most a factor of 2 apart, between which the shares are nearly powers."""
TRACE = 0.01
"""The share of the posterior variance that modes may hold and still be left out."""


def structure(state: State, cells: tuple[int, ...]) -> Float[Tensor, "d d *cells"]:
    """The outer products of the residual's slopes in the displacement, summed over each of `cells`."""
    warp = state.warp
    assert isinstance(warp, Deformed)
    slopes = separable.along(warp.linear.mT, state.misfit.whiten(state.slopes[0]), -warp.dim - 1)
    pairs = list(combinations_with_replacement(range(warp.dim), 2))
    sums = warp.gathered(torch.stack([slopes[i] * slopes[j] for i, j in pairs]), cells)
    order = [pairs.index((min(i, j), max(i, j))) for i, j in product(range(warp.dim), repeat=2)]
    return sums[order].unflatten(0, (warp.dim, warp.dim))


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

    def shares(self, variances: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The means of h and of its square over the image, for each mode. They are read from a table."""
        logs = np.log(variances.clip(1e-100))
        marks = np.linspace(logs.min(initial=0), logs.max(initial=-200), TABULATED)
        shares = expit(marks[:, None] + np.log(self.eigenvalues))
        first, second = (np.exp(np.interp(logs, marks, np.log(x.mean(1)))) for x in (shares, shares**2 + 1e-300))
        return first, second

    def needed(self, variances: NDArray[np.float64]) -> int:
        """How many modes hold all but a trace of the variance that is left at a typical place in the object."""
        typical = self.eigenvalues[self.eigenvalues >= 1e-2 * self.eigenvalues.mean()]
        left = variances / (1 + variances * np.median(typical))
        return 1 + int((left.cumsum() < (1 - TRACE) * left.sum()).sum())

    def degrees(self, variances: NDArray[np.float64]) -> float:
        """The effective degrees of freedom: how many unknowns the images, not the prior, determine."""
        return float(self.dim * self.shares(variances)[0].sum())
