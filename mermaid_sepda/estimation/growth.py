"""Splits people's steps between visits into their own rates, Brownian noise, and the errors of single visits.

A person's steps d over the intervals t, less the cohort's drift, are Gaussian with the covariance

    rate * t t^T + brownian * diag(t) + visit * tridiag(-1, 2, -1),

in each mode of the change. Maps of the three come from MINQUE (Rao, 1971), which is unbiased at every point.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .components import Components
from .distributions import t_limit, variance_factors

PARTS = ("rate", "brownian", "visit")
EVIDENCE = 2.0
"""In nats, by which shares of its own must raise a mode's likelihood: Akaike's price of two parameters."""
PEOPLE_PER_MODE, MOST_OWN = 8, 16
"""Only the leading modes have shares of their own. The rest are too close in size to be told apart."""
SEPARABLE = 1e-5
"""The least eigenvalue of the parts' normalised information. Below it the intervals cannot tell them apart."""


def kernels_of(intervals: Float[Tensor, "p j"]) -> Float[Tensor, "p 3 j j"]:
    """The three covariances of steps over these intervals. An interval of zero is padding."""
    present, lag = (intervals > 0).to(intervals), torch.arange(intervals.shape[1], device=intervals.device)
    lag = (lag[:, None] - lag).abs()
    visit = (2 * (lag == 0) - 1 * (lag == 1)) * present[:, None] * present[..., None]
    return torch.stack([intervals[:, None] * intervals[..., None], torch.diag_embed(intervals), visit], 1)


@dataclass(frozen=True, eq=False)
class Timing:
    """The `intervals` of each person, padded with zeros. Steps `[m, ...]` stand person after person."""

    intervals: Float[Tensor, "p j"]

    @classmethod
    def of(cls, times: Sequence[Sequence[float]], like: Tensor) -> Self:
        return cls(pad_sequence([like.new_tensor(own, dtype=torch.float64).diff() for own in times], batch_first=True))

    @cached_property
    def present(self) -> Bool[Tensor, "p j"]:
        return self.intervals > 0

    @cached_property
    def kernels(self) -> Float[Tensor, "p 3 j j"]:
        return kernels_of(self.intervals)

    @cached_property
    def sizes(self) -> Float[Tensor, " 3"]:
        """What a unit of each part adds to the variance of a step, on average."""
        return self.kernels.diagonal(0, 2, 3).sum((0, 2)) / self.present.sum()

    def padded(self, steps: Float[Tensor, "m k"]) -> Float[Tensor, "p j k"]:
        return steps.new_zeros(*self.intervals.shape, steps.shape[1]).index_put_((self.present,), steps)

    def covariance(self, variances: Float[Tensor, " 3"]) -> Float[Tensor, "p j j"]:
        return torch.tensordot(variances, self.kernels, ([0], [1])) + self._padding

    def slopes(
        self, steps: Float[Tensor, "m k"], variances: Tensor
    ) -> tuple[Float[Tensor, "p k"], Float[Tensor, " p"]]:
        """Each person's change for a unit of time by generalised least squares, and its precision."""
        weights = torch.linalg.solve(self.covariance(variances), self.intervals)
        precisions = (weights * self.intervals).sum(1)
        return ((weights / precisions[:, None]).to(steps)[:, None] @ self.padded(steps))[:, 0], precisions

    def whitened(self, steps: Float[Tensor, "m k"], variances: Tensor) -> Float[Tensor, "m k"]:
        values, vectors = torch.linalg.eigh(self.covariance(variances))
        return ((vectors * values.rsqrt()[:, None] @ vectors.mT).to(steps) @ self.padded(steps))[self.present]

    def shares(self, steps: Float[Tensor, "m k"], usual: Float[Tensor, " 3"] | None = None) -> Float[Tensor, " 3"]:
        """Variances that give a step a variance of 1, common to all columns. They are the `usual` ones, or else
        Brownian, unless the steps speak against that."""
        usual = torch.tensor([0.0, 1.0, 0.0]).to(self.sizes) / self.sizes if usual is None else usual
        if not steps.any():
            return usual
        rows = steps.double() / steps.double().square().sum(1).mean().sqrt()
        gram = rows.T @ rows if rows.shape[1] < len(rows) else rows @ rows.T
        dims, each = float(gram.trace() ** 2 / gram.square().sum()), self.padded(rows)
        scatter, counts = dims * each @ each.mT, rows.new_full((len(each),), dims)
        scale = (torch.linalg.solve(self.covariance(usual), each) * each).sum() / len(rows)
        plain = Components(self.kernels, self._padding, scatter, counts, usual * scale)
        free = replace(plain, variances=1 / (3 * self.sizes)).fitted(self.sizes > 0)
        return free.variances / (free.variances @ self.sizes) if plain.value - free.value > EVIDENCE else usual

    def quadratics(self, variances: Tensor) -> Float[Tensor, "p 3 j j"] | None:
        """MINQUE's matrices A: the sum of d^T A d estimates each part. None if the intervals cannot separate them."""
        precision = torch.linalg.inv(self.covariance(variances))[:, None]
        forms = precision @ self.kernels @ precision
        information = torch.einsum("paij,pbij->ab", forms, self.kernels)
        scales = information.diagonal().rsqrt()
        if torch.linalg.eigvalsh(information * scales * scales[:, None])[0] < SEPARABLE:
            return None
        return torch.einsum("ab,pbij->paij", torch.linalg.inv(information), forms)

    @property
    def _padding(self) -> Float[Tensor, "p j j"]:
        return torch.diag_embed((~self.present).to(self.intervals))


def modes_of(timing: Timing, rows: Float[Tensor, "m values"], shares: Tensor) -> tuple[Tensor, Float[Tensor, "k 3"]]:
    """The scores `[m, k]` of steps on their modes, and the three variances of each mode's scores.

    The modes are principal components. The leading ones are turned to the axes of the change that lasts.
    """
    white = timing.whitened(rows, shares)
    few = len(white) <= white.shape[1]  # The smaller Gram matrix keeps the cost linear in many people.
    values, vectors = (x.flip(-1) for x in torch.linalg.eigh((white @ white.T if few else white.T @ white).double()))
    kept = max(1, int((values > 1e-6 * values[0]).sum()))
    if few:
        scores = (rows @ white.T).double() @ (vectors / values.clamp_min(1e-30).sqrt())[:, :kept]
    else:
        scores = rows.double() @ vectors[:, :kept]
    own = min(kept, MOST_OWN, len(timing.intervals) // PEOPLE_PER_MODE)
    if own > 1 and (forms := timing.quadratics(shares)) is not None:
        leading, lasting = timing.padded(scores[:, :own]), torch.tensor([1.0, 0.5, 0.0]).to(forms) * timing.sizes
        scores[:, :own] @= torch.linalg.eigh(torch.einsum("a,paij,pik,pjl->kl", lasting, forms, leading, leading))[1]
    rest = timing.shares(scores[:, own:], shares)
    each = torch.stack([timing.shares(scores[:, [k]], shares) if k < own else rest for k in range(kept)])
    scales = timing.whitened(scores, rest).square().mean(0)
    for k in range(own):
        scales[k] = timing.whitened(scores[:, [k]], each[k]).square().mean()
    return scores, each * scales[:, None]


def variance_limits(
    timing: Timing, fields: Float[Tensor, "m d points"], shares: Tensor, sums: Float[Tensor, "c 3"], degrees: int
) -> tuple[Float[Tensor, "c points 2"], Float[Tensor, "c points 2"]]:
    """For `sums` of the parts, along an axis at each point: limits at one standard error, and at 95%.

    The error is the larger of the Gaussian one and that from the scatter between people. No part can exceed what
    would give the steps their whole variance.
    """
    dim, sizes, t = fields.shape[1], timing.sizes.to(fields), t_limit(degrees)
    whole = (sums.to(fields) / sizes).amax(1)[:, None] * fields.square().mean((0, 1))
    most = torch.stack([whole, whole * float(variance_factors(degrees)[1])])
    if (forms := timing.quadratics(shares)) is None:
        return tuple(torch.stack([0 * x, x], -1) for x in most)  # type: ignore[return-value]
    steps = timing.padded(fields.flatten(1)).unflatten(2, fields.shape[1:])
    each = torch.stack(
        [(torch.einsum("pij,pjdx->pidx", a, steps) * steps).sum((1, 2)) for a in forms.to(steps).unbind(1)]
    )
    parts, forms = (each.sum(1) / dim).clamp_min(0), torch.einsum("ca,paij->cpij", sums, forms)
    each, products = torch.tensordot(sums.to(each), each / dim, 1), forms[:, :, None] @ timing.kernels
    gaussian = torch.einsum(
        "cab,ax,bx->cx", torch.einsum("cpaij,cpbji->cab", products, products).to(parts), parts, parts
    )
    scatter = (each - products.diagonal(0, 3, 4).sum(3).to(parts) @ parts).square_().sum(1)
    found, error = each.sum(1), torch.maximum(2 * gaussian / dim, scatter).sqrt()
    # A variance that comes out low has a low error too, so the upper limit takes the error that holds there.
    reach = (1.0, 1.0), (t, t * (1 + t * (2 / degrees) ** 0.5))
    near, far = (
        torch.stack([found - down * error, found.clamp_min(0) + up * error], -1).clamp_min(0).minimum(top[..., None])
        for (down, up), top in zip(reach, most, strict=True)
    )
    return near, far
