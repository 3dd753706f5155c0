"""Overlapping Gaussian windows on a lattice, whose weights add up to 1 at every point."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..geometry import separable

LEAST_SPREAD = 0.3
"""Of the logarithm of a window's variance: the sampling error of 25 independent points."""
PITCH = 1.5
"""Between centres, in standard deviations. The Gaussians' sum is then level to 0.1%."""


@dataclass(frozen=True)
class Windows:
    sums: list[separable.Banded]

    def sum(self, fields: Tensor) -> Tensor:
        """From the points to the windows."""
        return separable.apply(self.sums, fields)

    def spread(self, values: Tensor) -> Tensor:
        """From the windows to the points: the adjoint of `sum`, which is a weighted mean."""
        return separable.apply(separable.transposed(self.sums), values)


def windows(shape: tuple[int, ...], width: float, like: Tensor) -> Windows:
    """With a standard deviation of `width` points, over points of this `shape`."""
    return _windows(tuple(shape), width, like.dtype, like.device)


@lru_cache(32)
def _windows(shape: tuple[int, ...], width: float, dtype: torch.dtype, device: torch.device) -> Windows:
    matrices = []
    for n in shape:
        centres = np.linspace(0, n - 1, math.ceil((n - 1) / (PITCH * width)) + 1)
        bells = np.exp(-(((centres[:, None] - np.arange(n)) / width) ** 2) / 2)
        matrices.append(bells / bells.sum(0))
    like = torch.empty(0, dtype=dtype, device=device)
    return Windows(separable.banded(matrices, like))


def weighted_quantile(values: Tensor, weights: Tensor, share: float) -> Tensor:
    """For each row of a batch `[n, ...]`, shaped to broadcast against it."""
    ordered, order = values.flatten(1).sort(1)
    total = weights.expand_as(values).flatten(1).gather(1, order).cumsum(1)
    index = (total < share * total[:, -1:]).sum(1, keepdim=True).clamp_max(ordered.shape[1] - 1)
    return ordered.gather(1, index).view(-1, *[1] * (values.dim() - 1))


def outlying(variances: Tensor, weights: Tensor, spreads: float) -> tuple[Tensor, Tensor]:
    """The weighted median of each row of `variances`, and 1 for those that lie far above it for their spread."""
    logs = variances.log()
    middle, low = (weighted_quantile(logs, weights, share) for share in (0.5, 0.16))
    return middle.exp(), (logs > middle + spreads * (middle - low).clamp_min(LEAST_SPREAD)).to(logs)
