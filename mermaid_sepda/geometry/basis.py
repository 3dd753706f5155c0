"""A smooth basis for displacements that assumes nothing about the noise: cubic splines on a box, by frequency."""

import math
from collections.abc import Sequence
from functools import reduce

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

    Only frequencies inside a sphere are kept, which in 3D halves the count and loses little.
    """

    def __init__(self, grid: Grid, box: Box, knots: Sequence[int], like: Tensor) -> None:
        self.grid, self.box, self.knots, self.like = grid, box, tuple(knots), like.new_empty(0)
        self.bounds = [(low * h, high * h) for (low, high), h in zip(box, grid.step, strict=True)]
        radius = np.sqrt(reduce(np.add.outer, [(np.arange(m) / m) ** 2 for m in knots])).ravel()
        kept = np.flatnonzero(radius <= 1.0)
        self.kept = torch.from_numpy(kept).to(like.device)
        waves = [np.pi * np.arange(m) / (high - low) for m, (low, high) in zip(knots, self.bounds, strict=True)]
        self.waves = np.stack(np.meshgrid(*waves, indexing="ij")).reshape(grid.dim, -1)[:, kept]
        self.wavenumbers = np.linalg.norm(self.waves, axis=0)
        self.samples: Axes = [np.linspace(*ends, 2 * m - 1) for m, ends in zip(knots, self.bounds, strict=True)]
        self.fitters = separable.tensors([np.asarray(np.linalg.pinv(m)) for m in self._matrices(self.samples)], like)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def pitch(self) -> float:
        """The widest gap between knots."""
        return max((high - low) / (m - 1) for m, (low, high) in zip(self.knots, self.bounds, strict=True))

    def at(self, axes: Axes) -> list[Tensor]:
        """The one-dimensional basis functions at `axes`. They are constant outside the box."""
        return separable.tensors(self._matrices(axes), self.like)

    def evaluate(self, coefficients: Float[Tensor, "*batch k"], matrices: Sequence[Tensor]) -> Tensor:
        full = coefficients.new_zeros(*coefficients.shape[:-1], math.prod(self.knots))
        return separable.apply(matrices, full.index_copy(-1, self.kept, coefficients).unflatten(-1, self.knots))

    def adjoint(self, field: Tensor, matrices: Sequence[Tensor]) -> Float[Tensor, "*batch k"]:
        return self._select(separable.apply(separable.transposed(matrices), field))

    def project(self, field: Tensor) -> Float[Tensor, "*batch k"]:
        """The least-squares coefficients of a field given on `samples`."""
        return self._select(separable.apply(self.fitters, field))

    def _select(self, full: Tensor) -> Tensor:
        return full.flatten(-self.grid.dim).index_select(-1, self.kept)

    def _matrices(self, axes: Axes) -> list[separable.Matrix]:
        return [
            separable.natural_spline(m, np.interp(x, ends, [0, m - 1])) @ dct(np.eye(m), norm="ortho", axis=0).T
            for x, m, ends in zip(axes, self.knots, self.bounds, strict=True)
        ]
