"""A smooth basis for vector fields that assumes nothing about them: cubic splines on a box, by frequency."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from jaxtyping import Float
from scipy.fft import dct
from torch import Tensor

from . import separable
from .grid import Axes, Grid
from .pyramid import Box


class Basis:
    """Splines with `knots` per axis over `box`. Coefficients are the orthonormal cosine transform of the knot values.

    They run from the longest wave to the shortest. Only frequencies inside an ellipsoid are kept, which in 3D halves
    the count and loses little.
    """

    def __init__(self, grid: Grid, box: Box, knots: Sequence[int], like: Tensor) -> None:
        self.grid, self.box, self.knots, self.like = grid, box, tuple(knots), like.new_empty(0)
        self.bounds = [(low * h, high * h) for (low, high), h in zip(box, grid.step, strict=True)]
        radius = np.sqrt(reduce(np.add.outer, [(np.arange(m) / m) ** 2 for m in knots]))
        rows = np.argwhere(radius <= 1.0).T
        waves = np.pi * rows / np.diff(self.bounds)
        order = np.argsort(np.linalg.norm(waves, axis=0), kind="stable")
        self.rows, self.waves = rows[:, order], waves[:, order]
        """Of each coefficient along each axis: the number of half waves, and the radians per unit."""
        self._kept = torch.from_numpy(np.ravel_multi_index(tuple(self.rows), self.knots)).to(like.device)

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def wavenumbers(self) -> Float[np.ndarray, " k"]:
        return np.linalg.norm(self.waves, axis=0)

    @property
    def pitch(self) -> float:
        """The widest gap between knots."""
        return max((high - low) / (m - 1) for m, (low, high) in zip(self.knots, self.bounds, strict=True))

    def lattice(self, counts: Sequence[int]) -> Axes:
        """Even positions from end to end of the box."""
        return [np.linspace(*ends, m) for m, ends in zip(counts, self.bounds, strict=True)]

    @cached_property
    def samples(self) -> Axes:
        """The knots and the points halfway between them."""
        return self.lattice([2 * m - 1 for m in self.knots])

    @cached_property
    def at_knots(self) -> list[Tensor]:
        """These matrices are orthonormal, so `adjoint` with them undoes `evaluate`."""
        return self.at(self.lattice(self.knots))

    def at(self, axes: Axes) -> list[Tensor]:
        """The one-dimensional basis functions at `axes`. They are constant outside the box."""
        return separable.tensors(self._matrices(axes), self.like)

    def evaluate(self, coefficients: Float[Tensor, "*batch k"], matrices: Sequence[Tensor]) -> Tensor:
        full = coefficients.new_zeros(*coefficients.shape[:-1], math.prod(self.knots))
        return separable.apply(matrices, full.index_copy_(-1, self._kept, coefficients).unflatten(-1, self.knots))

    def vectors(self, rows: Float[Tensor, "n d*k"], matrices: Sequence[Tensor]) -> Float[Tensor, "n d *points"]:
        """Vector fields, from the coefficients of one axis after another."""
        return self.evaluate(rows.unflatten(1, (self.grid.dim, -1)), matrices)

    def adjoint(self, field: Tensor, matrices: Sequence[Tensor]) -> Float[Tensor, "*batch k"]:
        return self._select(separable.apply(separable.transposed(matrices), field))

    def project(self, field: Tensor) -> Float[Tensor, "*batch k"]:
        """The least-squares coefficients of a field given on `samples`."""
        return self._select(separable.apply(self._fitters, field))

    @cached_property
    def _fitters(self) -> list[Tensor]:
        return separable.tensors([np.asarray(np.linalg.pinv(m)) for m in self._matrices(self.samples)], self.like)

    def _select(self, full: Tensor) -> Tensor:
        return full.flatten(-self.grid.dim).index_select(-1, self._kept)

    def _matrices(self, axes: Axes) -> list[separable.Matrix]:
        return [
            separable.spline_within(m, x, ends) @ dct(np.eye(m), norm="ortho", axis=0).T
            for x, m, ends in zip(axes, self.knots, self.bounds, strict=True)
        ]
