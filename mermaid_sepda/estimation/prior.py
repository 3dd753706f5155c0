"""The prior that registrations use: a stationary part, and the noise layout if there is one, both sized by the data.

Its pull is taken out of the evidence again, but it alone fills in what an image cannot show, such as motion along an
edge. The nearer it is to the truth, the less that filling-in disturbs the rest.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .basis import Basis

FIRST_DISPLACEMENT = 0.02
"""The rms displacement, in units, that is assumed before any registration."""
LARGE_RESIDUAL = 0.015
"""A residual variance, as a share of the images' own, that could hide displacements of that size."""


class Prior:
    """A Gaussian law of displacement coefficients over the mean interval, in float64.

    It has one variance for each half octave of wavenumber, and one for all the `columns` `[m, k]`.
    """

    def __init__(self, basis: Basis, columns: Tensor | None) -> None:
        dim, device = basis.grid.dim, basis.like.device
        k = basis.wavenumbers / basis.wavenumbers[basis.wavenumbers > 0].min()
        shells = np.unique(np.round(2 * np.log2(k.clip(0.5))), return_inverse=True)[1]
        shape = (1 + (k / 2) ** 2) ** (-(dim + 1) / 2)
        shape *= FIRST_DISPLACEMENT**2 * np.prod(basis.knots) / shape.sum()
        self.shells, self.first = (torch.from_numpy(np.tile(x, dim)).to(device) for x in (shells, shape))
        self.spectrum = self.first if columns is None else self.first / 100
        self.columns = self.first.new_zeros(1, len(self.first)) if columns is None else columns.double()
        self.columns = self.columns * (self.first.sum() / self.columns.square().sum().clamp_min(1e-3)).sqrt()
        self._invert()

    def variance_along(self, directions: Float[Tensor, "k r"]) -> Float[Tensor, " r"]:
        return self.spectrum @ directions.square() + (self.columns @ directions).square().sum(0)

    def update(self, moves: Float[Tensor, "n k"], posterior: Float[Tensor, "k k"], residual: float) -> None:
        """MacKay's rule, from most probable coefficients and their mean posterior covariance.

        Deformation that a narrow prior leaves in the residual passes for noise, which narrows the prior further. So
        the stationary part shrinks only as far as the `residual` variance is small.
        """
        pulls = moves @ self.precision
        learnt = len(moves) * (self.precision - self.precision @ posterior @ self.precision)
        seen, expected = (
            torch.bincount(self.shells, self.spectrum * x) + 2 for x in (pulls.square().sum(0), learnt.diagonal())
        )
        floor = float(np.clip((residual / LARGE_RESIDUAL) ** 3, 1e-5, 1))
        spectrum = self.spectrum * (seen / expected).clamp(0.1, 10)[self.shells]
        self.spectrum = spectrum.clamp(self.first * floor, self.first * 1e3)
        growth = ((pulls @ self.columns.T).square().sum() + 2) / ((self.columns @ learnt * self.columns).sum() + 2)
        self.columns = self.columns * growth.clamp(0.1, 10).sqrt()
        self._invert()

    def _invert(self) -> None:
        weighted = self.columns / self.spectrum
        inner = weighted @ self.columns.T + torch.diag(torch.ones_like(weighted[:, 0]))
        self.precision: Tensor = torch.diag(1 / self.spectrum) - weighted.T @ torch.linalg.solve(inner, weighted)
