"""Smooth Gaussian fields of unit variance, made of white noise on a lattice."""

import math

import numpy as np
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid

PITCH = 1.5
"""Of the lattice, in widths. The fields are then stationary to a few per cent."""


class SmoothNoise:
    """White noise under a Gaussian of `width` units. `matrices` take it from the lattice `nodes` to the voxels."""

    def __init__(self, grid: Grid, width: float, like: Tensor) -> None:
        self.nodes = tuple(
            min(n, math.ceil(x / (PITCH * width)) + 1) for n, x in zip(grid.shape, grid.extent, strict=True)
        )
        matrices = []
        for m, x in zip(self.nodes, grid.axes, strict=True):
            blur = separable.gaussian_blur(m, x / x[-1] * (m - 1), width / x[-1] * (m - 1))
            matrices.append(blur / np.linalg.norm(blur, axis=1, keepdims=True))
        self.matrices = separable.tensors(matrices, like)

    def __call__(self, normals: Tensor) -> Tensor:
        return separable.apply(self.matrices, normals)
