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
PROBES = 12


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
        membership = np.eye(shells.max() + 1)[:, shells]
        self.membership, self.first = (torch.from_numpy(np.tile(x, dim)).to(device) for x in (membership, shape))
        self.spectrum = self.first if columns is None else self.first / 100
        self.columns = self.first.new_zeros(1, len(self.first)) if columns is None else columns.double()
        self.columns = self.columns * (self.first.sum() / self.columns.square().sum().clamp_min(1e-3)).sqrt()
        self._invert()

    def variance_along(self, directions: Float[Tensor, "k r"]) -> Float[Tensor, " r"]:
        return self.spectrum @ directions.square() + (self.columns @ directions).square().sum(0)

    def pull(self, moves: Float[Tensor, "*n k"]) -> Tensor:
        """The precision times `moves`."""
        return moves / self.spectrum - moves @ self._relief.T @ self._relief

    @property
    def precision(self) -> Float[Tensor, "k k"]:
        return torch.addmm(torch.diag(1 / self.spectrum), self._relief.T, self._relief, alpha=-1)

    def probes(self) -> Float[Tensor, "2 probes k"]:
        """Fixed random draws of the stationary part and of the layout, to estimate traces with."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, len(self.spectrum) + len(self.columns)))
        stationary, layout = torch.from_numpy(signs).to(self.spectrum).split([len(self.spectrum), len(self.columns)], 1)
        return torch.stack([stationary * self.spectrum.sqrt(), layout @ self.columns])

    def update(self, moves: Float[Tensor, "n k"], recovered: Float[Tensor, "2 probes k"], residual: float) -> None:
        """MacKay's rule, from the most probable coefficients and from what registration would recover of `probes`.

        Deformation that a narrow prior leaves in the residual passes for noise, which narrows the prior further. So
        the stationary part shrinks only as far as the `residual` variance is small.
        """
        pulls = self.pull(moves)
        stationary, layout = len(moves) * (self.probes() * self.pull(recovered)).mean(1)
        seen, expected = (self.membership @ x for x in (self.spectrum * pulls.square().sum(0), stationary))
        growth = ((seen + 2) / (expected.clamp_min(0) + 2)).clamp(0.1, 10) @ self.membership
        floor = float(np.clip((residual / LARGE_RESIDUAL) ** 3, 1e-5, 1))
        self.spectrum = (self.spectrum * growth).clamp(self.first * floor, self.first * 1e3)
        growth = ((pulls @ self.columns.T).square().sum() + 2) / (layout.sum().clamp_min(0) + 2)
        self.columns = self.columns * growth.clamp(0.1, 10).sqrt()
        self._invert()

    def _invert(self) -> None:
        weighted = self.columns / self.spectrum
        inner = weighted @ self.columns.T + torch.diag(torch.ones_like(weighted[:, 0]))
        self._relief: Tensor = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), weighted, upper=False)
