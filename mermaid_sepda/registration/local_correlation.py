"""Local correlation as a likelihood. In each window the target is a straight line of the warped source plus Gaussian
noise, with a gain, an offset and a variance of its own. With those three at their best values,

    loss = sum over the windows of n / 2 * log(1 + v / floor) / dispersion,    v = var(target) (1 - rho^2),

where n is the window's weight and rho its correlation. Up to a constant that is minus the local mutual information of
Gaussians (Hermosillo, Chefd'hotel and Faugeras, 2002). Where the images share nothing, nothing pulls.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .dispersion import calibration
from .likelihood import Comparison, Likelihood, Misfit
from .moments import QUIETEST, Moments
from .windows import outlying

FLOOR = 0.5
"""Of the typical v. No window then outweighs the typical one more than threefold, however well it fits by chance."""
RIDGE = 0.1
"""Of the typical v. A source that varies by less shows no edge, and its gain is drawn to zero."""
ONE_SIGN = 0.93
"""If the gains agree in sign this far, one of the other sign is a false match. T1 and proton density reach 0.83."""
OUTLYING = 5.0
"""Spreads of the log variance, past which a window is no sample of the noise."""
UNMATCHED = 9.0
"""Times the typical v: three standard deviations."""


@dataclass(frozen=True, eq=False)
class LocalCorrelation(Likelihood):
    """`typical` is v on the edges that the images share. Gains must have the given `sign`, unless that is 0."""

    typical: Tensor | float = 1.0
    sign: float = 0.0
    variance: float = 1.0
    area: float = 1.0

    def __call__(self, at: Comparison) -> Misfit:
        return self._misfit(at, Moments(at))

    def fitted(self, at: Comparison, degrees: float, moments: Moments | None = None) -> Self:
        moments = moments or Moments(at)
        sign = round(moments.polarity) if degrees and abs(moments.polarity) > ONE_SIGN else 0
        typical, far = outlying(moments.line(QUIETEST)[1] + QUIETEST / 10, moments.shared, OUTLYING)
        plain = type(self)(typical, sign)
        variance, area = calibration(at, plain._misfit(at, moments, 1 - far if degrees > 1 else 1.0), degrees)
        return replace(plain, variance=variance, area=area)

    def unmatched(self, at: Comparison) -> Tensor:
        """Where either image varies far more than the noise, and the other accounts for little of that."""
        moments = Moments(at)
        loud = torch.maximum(moments.tt, moments.ww) / (UNMATCHED * (self.typical + QUIETEST))
        return moments.windows.spread((loud - 1).clamp(0, 1) * (1 - 2 * moments.squared_correlation).relu())

    @property
    def noise(self) -> tuple[float, float]:
        return float(torch.as_tensor(self.typical).mean()) * (1 + FLOOR) * self.variance, self.area

    def _misfit(self, at: Comparison, moments: Moments, counted: Tensor | float = 1.0) -> Misfit:
        gain, left = moments.line(RIDGE * self.typical + QUIETEST, self.sign)
        floor, scale = FLOOR * self.typical + QUIETEST, 1 / (self.variance * self.area)
        inflation = left.div_(floor).add_(1)
        pull = gain * (scale / floor * counted) / inflation
        loss = inflation.log_().mul_(moments.n).flatten(1).sum(1, dtype=torch.float64) * (scale / 2)
        lines = torch.stack([gain * pull, (moments.t - gain * moments.w) * pull, pull])
        steep, level, drive = moments.windows.spread(lines)
        gradient = level.addcmul_(steep, at.warped).addcmul_(drive, at.target, value=-1)
        return Misfit(loss, gradient.mul_(at.weight), steep.mul_(at.weight))
