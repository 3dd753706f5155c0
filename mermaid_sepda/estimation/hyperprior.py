"""The prior of a cohort's registrations, with its variances learned by MacKay's rule (1992):

    variance <- variance * sum((C^-1 v)^T C_j (C^-1 v)) / (n tr(C_j C^-1 (H + C^-1)^-1 H)),

for each part C_j of the covariance C. The parts are half octaves of a stationary spectrum, and a few given fields.
The prior alone fills in what an image cannot show, such as motion along an edge. The nearer it is to the truth, the
less that filling-in disturbs the rest.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.basis import Basis
from ..registration.prior import LowRankPrior

FIRST_DISPLACEMENT = 0.02
"""The rms displacement, in units, that is assumed before any registration: 3 mm in a brain."""
LARGE_RESIDUAL = 0.015
"""A residual variance, as a share of the images' own, that could hide displacements of that size."""
PROBES = 12
"""For the traces, whose error is then a small part of the sampling error of 32 subjects."""
DOUBT = 0.1
"""Of the factors' power: fields from coarse fits are wrong by about a third of their size."""
REACH = 10.0
"""The most that a variance changes in one update."""


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """Of the coefficients over the mean interval. `shells` `[m, size]` marks the half octaves; `first` is the start."""

    prior: LowRankPrior
    shells: Float[Tensor, "m size"]
    first: Float[Tensor, " size"]

    @classmethod
    def of(cls, basis: Basis, fields: Float[Tensor, "m size"] | None = None) -> Self:
        """With given `fields`, those start with all of the variance."""
        dim, k = basis.grid.dim, basis.wavenumbers / basis.wavenumbers[1]
        shell = np.unique(np.round(2 * np.log2(k.clip(0.5))), return_inverse=True)[1]
        shape = (1 + (k / 2) ** 2) ** (-(dim + 1) / 2)  # Matern's of order 1/2: smoother ones understate ventricles
        shape *= FIRST_DISPLACEMENT**2 * np.prod(basis.knots) / shape.sum()
        shells, first = (
            torch.from_numpy(np.tile(x, dim)).to(basis.like.device) for x in (np.eye(shell.max() + 1)[:, shell], shape)
        )
        if fields is None:
            return cls(LowRankPrior(first, first.new_zeros(1, len(first))), shells, first)
        factors = fields.double() * (first.sum() / fields.double().square().sum().clamp_min(1e-30)).sqrt()
        return cls(LowRankPrior(first / REACH**2, factors), shells, first)

    def with_factors(self, factors: Float[Tensor, "m size"]) -> Self:
        """Which the subjects' own fits suggest. They explain those fits by construction, so the stationary part would
        fade, and lock in their errors. It keeps `DOUBT` of their power in each half octave."""
        power = (self.shells @ factors.double().square().sum(0) / self.shells.sum(1)) @ self.shells
        return replace(self, prior=LowRankPrior(self.prior.variances.maximum(DOUBT * power), factors.double()))

    @cached_property
    def probes(self) -> Float[Tensor, "2*probes size"]:
        """Fixed random draws of the stationary part, and then of the fields."""
        variances, factors = self.prior.variances, self.prior.factors
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, len(variances) + len(factors)))
        stationary, shared = torch.from_numpy(signs).to(variances).split([len(variances), len(factors)], 1)
        return torch.cat([stationary * variances.sqrt(), shared @ factors])

    def updated(self, moves: Float[Tensor, "n size"], recovered: Tensor, residual: float) -> Self:
        """From the most probable coefficients, and from what registration would recover of `probes`.

        Deformation that a narrow prior leaves in the residual passes for noise, which narrows the prior further. So
        the stationary part shrinks only as far as the `residual` variance is small.
        """
        prior, gradients = self.prior, self.prior.precision(moves.double())
        traces = (self.probes * prior.precision(recovered.double())).view(2, PROBES, -1).mean(1) * len(moves)
        seen = self.shells @ (prior.variances * gradients.square().sum(0))
        floor = float(np.clip((residual / LARGE_RESIDUAL) ** 3, 1e-5, 1))
        variances = prior.variances * (_growth(seen, self.shells @ traces[0]) @ self.shells)
        factors = prior.factors * _growth((gradients @ prior.factors.T).square().sum(), traces[1].sum()).sqrt()
        return replace(self, prior=LowRankPrior(variances.clamp(self.first * floor, self.first * REACH**3), factors))


def _growth(seen: Tensor, expected: Tensor) -> Tensor:
    """Two more observations of the present value keep a part that the images barely show where it is."""
    return ((seen + 2) / (expected.clamp_min(0) + 2)).clamp(1 / REACH, REACH)
