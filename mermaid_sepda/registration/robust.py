"""Squared differences that survive unmatched tissue. The residual r = gain * warped + offset - target is Gaussian, with
a variance that varies from window to window. Integrating that out gives Student's t in each:

    loss = sum over the windows of n / 2 * log(mean(r^2) + typical) / dispersion,

where n is the window's weight. Windows whose residual lies far outside the spread of the others show tissue without
a counterpart, and are left out.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .dispersion import calibration
from .likelihood import Comparison, Likelihood, Misfit
from .moments import Moments
from .squared_differences import QUIETEST
from .windows import outlying, weighted_quantile, windows

WIDTH = 1.5
"""Of the windows, in points: the narrowest that give a variance to about a quarter."""
OUTLYING = 10.0
"""Spreads of the log variance. Misalignment must stay in, so only what is some twenty times louder is left out."""

Line = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Robust(Likelihood):
    """`typical` is the residual's variance on the shared edges, and `matched` is 0 where it is left out."""

    gain: Tensor | float = 1.0
    offset: Tensor | float = 0.0
    typical: Tensor | float = 1.0
    matched: Tensor | float = 1.0
    variance: float = 1.0
    area: float = 1.0

    def __call__(self, at: Comparison) -> Misfit:
        near, weight = windows(at.level.shape, WIDTH, at.warped), at.weight * self.matched
        residual = (at.warped * self.gain).add_(self.offset).sub_(at.target)
        weighted, n = residual * weight, near.sum(weight).clamp_min_(1e-6)
        floor, scale = self.typical, 1 / (self.variance * self.area)
        inflation = near.sum(residual.mul_(weighted)).div_(n * floor).add_(1)
        pull = near.spread(self.gain * scale / floor / inflation)
        loss = inflation.log_().mul_(n).flatten(1).sum(1, dtype=torch.float64) * (scale / 2)
        return Misfit(loss, weighted.mul_(pull), pull.mul_(weight * self.gain))

    def fitted(self, at: Comparison, degrees: float, moments: Moments | None = None, line: Line | None = None) -> Self:
        moments = moments or Moments(at)
        gain, offset, _ = line or straight_line(moments)
        near, weight = windows(at.level.shape, WIDTH, at.warped), at.weight.expand_as(at.warped)
        squares = (at.warped * gain).add_(offset).sub_(at.target).square_()
        n, sums, shared = near.sum(
            torch.stack([weight, squares * weight, moments.windows.spread(moments.shared) * weight])
        )
        typical, far = outlying(sums / n.clamp_min(1e-6) + QUIETEST**2, shared, OUTLYING)
        plain = type(self)(gain, offset, typical, (1 - 2 * near.spread(far)).relu_())
        variance, area = calibration(replace(at, weight=at.weight * plain.matched), plain(at), degrees)
        return replace(plain, variance=variance, area=area)

    def unmatched(self, at: Comparison) -> Tensor:
        near = windows(at.level.shape, WIDTH, at.warped)
        squares = (at.warped * self.gain).add_(self.offset).sub_(at.target).square_().div_(self.typical)
        return near.spread((near.sum(squares.log1p_()) / near.sum(torch.ones_like(squares)) - 2).clamp(0, 1))

    @property
    def noise(self) -> tuple[float, float]:
        return float(torch.as_tensor(self.typical).mean()) * 2 * self.variance, self.area


def straight_line(moments: Moments) -> Line:
    """The gain and offset that suit most of the shared edges, and the mean square that they leave in each window.

    They start from the medians of the windows' own lines, and go on by reweighted least squares.
    """
    m, shared = moments, moments.shared
    gain = weighted_quantile(m.line(QUIETEST**2)[0], shared, 0.5)
    offset, axes = weighted_quantile(m.t - gain * m.w, shared, 0.5), tuple(range(1, m.n.dim()))

    def left() -> Tensor:
        return (m.tt + gain * (gain * m.ww - 2 * m.wt)).relu_() + (m.t - gain * m.w - offset) ** 2 + QUIETEST**2

    typical = weighted_quantile(left(), shared, 0.5)
    for _ in range(3):
        weight = m.n / (left() + typical) ** 2 * shared / (shared + m.n * typical + 1e-20)
        weight = weight / weight.sum(axes, keepdim=True).clamp_min(1e-30)
        w, t = ((weight * x).sum(axes, keepdim=True) for x in (m.w, m.t))
        ww, wt = ((weight * x).sum(axes, keepdim=True) for x in (m.ww + (m.w - w) ** 2, m.wt + (m.w - w) * (m.t - t)))
        gain = wt / ww.clamp_min(1e-12)
        offset = t - gain * w
    return gain, offset, left()
