"""A covariance of vector fields from a few subjects: their principal components, shrunk, and a smooth remainder.

With the sample's eigenpairs (l, u) and a threshold t,

    C = sum(max(l - t, 0) u u^T) + A(x) k(x - y) A(y)^T.

The remainder takes over what the components give up: A A^T is that part's tensor at each point, and k its stationary
correlation. So each point keeps the sample's variance, while correlations that the sample may show by chance fade.
t sets both the rank and the shrinkage, and is the one that best predicts the covariance of held-out subjects.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.basis import Basis

REMAINDER_FIELDS = 480
"""The remainder is its longest waves only, scaled up to its variance. The cost of a draw grows with their number."""
MOST_RANK = 200
"""Bounds the size of a fit. Further components go to the remainder."""
RANKS = (0, 1, 2, 4, 8, 16, 32, 64, 128)
"""Those that are tried. The score is flat enough between them."""
ISOTROPY = 0.02
"""Of the remainder's mean variance, added at each point before the fields are divided by A."""

Fields = Float[Tensor, "k d *knots"]


@dataclass(frozen=True, eq=False)
class Sample:
    """Fields at the knots of `basis` whose outer products add up to a covariance.

    The `subjects` give the components. `unseen` is variance that the images hide, which goes to the remainder.
    `weight` says how much each knot counts.
    """

    basis: Basis
    subjects: Fields
    unseen: Fields
    weight: Float[Tensor, "*knots"]

    @cached_property
    def components(self) -> tuple[Float[Tensor, " k"], Fields]:
        return principal(self.subjects, self.weight)

    def threshold(self, rank: int) -> float:
        """Under which so many components are left."""
        values = self.components[0]
        return float(values[rank]) if rank < len(values) else 0.0

    def fields(self, threshold: float) -> tuple[Fields, Fields]:
        """The shrunk components and the remainder's fields."""
        values, components = self.components
        threshold = max(threshold, self.threshold(MOST_RANK))
        given_up = (threshold / values).clamp_max(1).view(-1, *[1] * (components.dim() - 1))
        rank = int((values > threshold).sum())
        rest = torch.cat([components * given_up.sqrt(), self.unseen])
        return (components * (1 - given_up).sqrt())[:rank], self._remainder(rest)

    def _remainder(self, rest: Fields) -> Fields:
        basis, dim = self.basis, self.basis.grid.dim
        variances, axes = torch.linalg.eigh(pointwise(rest))
        variances = variances.clamp_min(0)
        floor = ISOTROPY * (variances.mean(-1) * self.weight).sum() / self.weight.sum() + 1e-30
        root, inverse = (
            ((axes * x[..., None, :]) @ axes.mT).movedim((-2, -1), (0, 1))
            for x in (variances.sqrt(), (variances + floor).rsqrt())
        )
        whitened = torch.stack([(row * rest).sum(1) for row in inverse], 1) * self._taper
        count = min(len(basis), REMAINDER_FIELDS // dim)
        power = basis.adjoint(whitened, basis.at_knots)[..., :count].square().sum((0, 1))
        sd = (self._smoothing[:count, :count] @ power / self._smoothing[:count, :count].sum(1)).sqrt() + 1e-20
        waves = basis.evaluate(torch.nn.functional.pad(torch.diag(sd), (0, len(basis) - count)), basis.at_knots)
        return (waves / waves.norm(dim=0))[:, None, None].mul(root).flatten(0, 1)

    @cached_property
    def _taper(self) -> Tensor:
        """The weight with soft edges, whose own spectrum would otherwise leak into the remainder's."""
        basis = self.basis
        damping = self.weight.new_tensor(np.exp(-((basis.wavenumbers * basis.pitch) ** 2)))
        return basis.evaluate(basis.adjoint(self.weight, basis.at_knots) * damping, basis.at_knots)

    @cached_property
    def _smoothing(self) -> Tensor:
        """Averages a spectrum over waves of about one length."""
        k = self.basis.wavenumbers[:REMAINDER_FIELDS] / self.basis.wavenumbers[1]
        return self.weight.new_tensor(np.exp(-((k[:, None] - k) ** 2)).round(6))


def pointwise(fields: Fields) -> Float[Tensor, "*knots d d"]:
    """The sum of the fields' outer products at each point."""
    return torch.stack([(fields * row[:, None]).sum(0) for row in fields.unbind(1)]).movedim((0, 1), (-2, -1))


def principal(fields: Fields, weight: Tensor) -> tuple[Float[Tensor, " k"], Fields]:
    """The same covariance as orthogonal fields, by falling variance, and those variances."""
    rows = _weighted(fields, weight)
    if len(rows) > rows.shape[1]:
        fields = (torch.linalg.qr(rows, mode="r")[1].view(-1, *fields.shape[1:])) / weight.sqrt()
        rows = _weighted(fields, weight)
    values, vectors = torch.linalg.eigh((rows @ rows.T).double())
    kept = (values > 1e-7 * values[-1]).nonzero().flatten().flip(0)
    return values[kept].to(fields), torch.tensordot(vectors[:, kept].T.to(fields), fields, 1)


def best_threshold(training: Sample, held_out: Fields) -> float:
    """That of the least squared distance from the covariance of `held_out`, whose outer products add up to it."""
    weight, (values, _) = training.weight, training.components
    judges = _weighted(held_out, weight)

    def distance(threshold: float) -> float:
        rows = _weighted(torch.cat(training.fields(threshold)), weight)
        return float((rows @ rows.T).square().sum() - 2 * (rows @ judges.T).square().sum())

    return min((training.threshold(rank) for rank in RANKS if rank < max(1, len(values))), key=distance)


def _weighted(fields: Fields, weight: Tensor) -> Float[Tensor, "k values"]:
    return (fields * weight.sqrt()).flatten(1)
