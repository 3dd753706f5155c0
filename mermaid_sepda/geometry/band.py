"""The coarse grid on which smooth fields live."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from . import separable
from .fields import Field
from .grid import Axes, Grid
from .kernel import Kernel


class Band:
    """`nodes` cells that tile the image, with the operators on them in the dtype and device of `like`.

    Momenta and velocities are periodic and use the Fourier operators. Maps and noise fields need not be, and use
    the spline ones. Every method takes fields `[..., *nodes]` or `[..., *grid.shape]`.
    """

    def __init__(self, grid: Grid, nodes: Sequence[int], kernel: Kernel, like: Tensor) -> None:
        self.grid, self.nodes, self.kernel = grid, tuple(nodes), kernel
        self.like = like.new_empty(0)
        self.axes = grid.cells(self.nodes)
        self.step = tuple(p / m for p, m in zip(grid.period, self.nodes, strict=True))
        self.frequencies = [separable.frequencies(m) for m in self.nodes]

    @cached_property
    def fourier(self) -> list[Tensor]:
        """The orthonormal real transform that makes the kernel diagonal."""
        return separable.tensors([separable.fourier(m) for m in self.nodes], self.like)

    @cached_property
    def inverse_fourier(self) -> list[Tensor]:
        return separable.transposed(self.fourier)

    @cached_property
    def symbol(self) -> Tensor:
        """The kernel's eigenvalue for each coefficient of `fourier`."""
        held = [np.minimum(k, n // 2) for k, n in zip(self.frequencies, self.grid.shape, strict=True)]
        return torch.from_numpy(self.kernel.symbol(self.grid, held)).to(self.like)

    @cached_property
    def spectral(self) -> list[Tensor]:
        """Derivative matrices for periodic fields."""
        axes = zip(self.nodes, self.step, strict=True)
        return separable.tensors([separable.spectral_derivative(m) / h for m, h in axes], self.like)

    @cached_property
    def local(self) -> list[Tensor]:
        """Derivative matrices for fields that need not be periodic."""
        return self.reader(self.axes, derivative=True)

    @cached_property
    def to_voxels(self) -> list[Tensor]:
        """Spline interpolation from the nodes to the voxels."""
        return self.reader(self.grid.axes)

    @cached_property
    def in_numpy(self) -> "Band":
        """A copy whose `filter`, `smooth` and derivatives serve NumPy fields."""
        band = copy(self)
        for name in ("fourier", "inverse_fourier", "spectral", "local"):
            setattr(band, name, [matrix.numpy() for matrix in getattr(self, name)])
        band.symbol = self.symbol.numpy()  # type: ignore[assignment]
        return band

    def reader(self, axes: Axes, derivative: bool = False) -> list[Tensor]:
        """Matrices that read the spline through the nodes, or its derivative, at other positions."""
        matrices = [
            separable.natural_spline(len(nodes), (x - nodes[0]) / h, derivative) / (h if derivative else 1)
            for x, nodes, h in zip(axes, self.axes, self.step, strict=True)
        ]
        return separable.tensors(matrices, self.like)

    def read(self, field: Tensor, axes: Axes) -> Tensor:
        """A field that need not be periodic, on the tensor product of `axes`."""
        return separable.apply(self.reader(axes), field)

    def filter(self, field: Field, symbol: Field) -> Field:
        """Multiplies each Fourier coefficient by `symbol`."""
        return separable.apply(self.inverse_fourier, separable.apply(self.fourier, field) * symbol)

    def smooth(self, momentum: Field) -> Field:
        """The velocity K m."""
        return self.filter(momentum, self.symbol)

    def restrict(self, field: Tensor) -> Tensor:
        """The part of a periodic field, on any cells, that this band can hold."""
        return resample(field, self.nodes)

    def prolong(self, field: Tensor) -> Tensor:
        """A periodic field at the voxels."""
        return resample(field, self.grid.shape)

    def interpolate(self, field: Tensor) -> Tensor:
        """A field that need not be periodic, at the voxels."""
        return separable.apply(self.to_voxels, field)


def periodic_reader(grid: Grid, cells: Sequence[int], axes: Axes, like: Tensor) -> list[Tensor]:
    """Matrices that read a periodic field on `cells` at the tensor product of `axes`."""
    parts = zip(cells, axes, grid.step, grid.period, strict=True)
    return separable.tensors([separable.fourier_reading(m, (x + h / 2) / p) for m, x, h, p in parts], like)


def resample(field: Tensor, shape: Sequence[int]) -> Tensor:
    """A periodic field on other cells, by Fourier truncation or padding."""
    sizes = zip(shape, field.shape[-len(shape) :], strict=True)
    return separable.apply(separable.tensors([separable.fourier_resampling(*s) for s in sizes], field), field)
