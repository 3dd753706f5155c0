"""Local means of fields at a level's points, on a coarse lattice of overlapping Gaussian patches."""

import math

import torch
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from ..geometry.grid import Axes
from ..geometry.kernel import GaussianKernel
from ..geometry.pyramid import Level

WIDTH = 0.04
"""In units: about the distance over which the errors of real registrations stay alike."""
LEAST_WIDTH = 2.0
"""In points. A patch then holds 50 of them in 2D, which gives a variance to a fifth."""
PER_WIDTH = 1.0
"""Patches to a standard deviation, between which a spline is exact to 1%."""


class Patches:
    """`count` is the number of points that a patch's mean is worth."""

    def __init__(self, level: Level, like: Tensor, width: float = WIDTH) -> None:
        widths = [max(LEAST_WIDTH * h, width) for h in level.step]
        nodes = [max(4, math.ceil(PER_WIDTH * p / w)) for p, w in zip(level.grid.period, widths, strict=True)]
        self.level, self.band = level, Band(level.grid, nodes, GaussianKernel(), like)
        parts = zip(level.axes, self.band.axes, level.step, widths, strict=True)
        blurs = [separable.gaussian_blur(len(x), (at - x[0]) / h, w / h) for x, at, h, w in parts]
        self._blurs = separable.tensors(blurs, like)
        self.count = math.prod(float(1 / blur[len(blur) // 2].square().sum()) for blur in self._blurs)

    def mean(self, fields: Tensor) -> Tensor:
        """From the points to the patches."""
        return separable.apply(self._blurs, fields)

    def spread(self, fields: Tensor, axes: Axes | None = None) -> Tensor:
        """From the patches to the points, or to other positions."""
        return self.band.read(fields, self.level.axes if axes is None else axes)

    def ratio(self, top: Tensor, bottom: Tensor, whole: Tensor, pooling: float) -> Tensor:
        """Of two local means, drawn towards `whole` where the lower one is less than `pooling` of its typical size."""
        top, bottom = self.mean(top), self.mean(bottom)
        pooled = pooling * bottom.square().sum() / bottom.sum().clamp_min(1e-30) + 1e-30
        return torch.div(top + pooled * whole, bottom + pooled)
