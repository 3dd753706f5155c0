"""Local means of image-sized fields, on a coarse lattice of overlapping Gaussian patches."""

import math

import torch
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel

WIDTH = 0.04  # units
LEAST_WIDTH = 2.0  # voxels


class Patches:
    """`count` is the number of voxels that a patch's mean is worth."""

    def __init__(self, grid: Grid, like: Tensor) -> None:
        widths = [max(LEAST_WIDTH, WIDTH / h) for h in grid.step]
        nodes = [max(4, math.ceil(1.5 * n / width)) for n, width in zip(grid.shape, widths, strict=True)]
        self._band = Band(grid, nodes, GaussianKernel(), like)
        axes = zip(grid.shape, self._band.axes, grid.step, widths, strict=True)
        self._blurs = separable.tensors([separable.gaussian_blur(n, x / h, width) for n, x, h, width in axes], like)
        self.count = math.prod(float(1 / blur[len(blur) // 2].square().sum()) for blur in self._blurs)

    def mean(self, fields: Tensor) -> Tensor:
        """From the voxels to the patches."""
        return separable.apply(self._blurs, fields)

    def spread(self, fields: Tensor) -> Tensor:
        """From the patches to the voxels."""
        return self._band.interpolate(fields)

    def ratio(self, top: Tensor, bottom: Tensor, whole: Tensor, pooling: float) -> Tensor:
        """Of two local means, drawn towards `whole` where the lower one is less than `pooling` of its typical size."""
        top, bottom = self.mean(top), self.mean(bottom)
        pooled = pooling * bottom.square().sum() / bottom.sum()
        return torch.div(top + pooled * whole, bottom + pooled)
