"""The means and covariances of a warped source w and its target t in small windows."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from .likelihood import Comparison
from .windows import weighted_quantile, windows

WIDTH, BLURRED_WIDTH = 3.0, 2.0
"""Standard deviations in points: wide enough to fit a line to noisy voxels, and to hold only one edge. Blurred points
are not noisy."""
QUIETEST = 1e-4
"""The least variance. The moments are differences of numbers up to 10, which float32 holds to 1e-6."""
FAINT = 0.01
"""A variance that counts as no structure when matches are ranked: a tenth of the image's standard deviation."""
NOISY = 3.0
"""Times the variance of the quietest tenth of the windows, below which a window shows only noise."""


class Moments:
    """For each window its weight `n`, the means `w` and `t`, and the covariances `ww`, `wt` and `tt`."""

    def __init__(self, at: Comparison) -> None:
        self.windows = windows(at.level.shape, BLURRED_WIDTH if any(at.level.widths) else WIDTH, at.warped)
        products = at.warped.new_empty(6, *at.warped.shape)
        products[0] = at.weight
        factors = (0, at.warped), (0, at.target), (1, at.warped), (1, at.target), (2, at.target)
        for place, (earlier, image) in enumerate(factors, 1):
            torch.mul(products[earlier], image, out=products[place])
        sums = self.windows.sum(products)
        self.n = sums[0]
        self.w, self.t, ww, wt, tt = sums[1:].div_(self.n.clamp_min(1e-6))
        self.ww, self.tt = ww.addcmul_(self.w, self.w, value=-1).relu_(), tt.addcmul_(self.t, self.t, value=-1).relu_()
        self.wt = wt.addcmul_(self.w, self.t, value=-1)

    def line(self, ridge: Tensor | float, sign: float = 0.0) -> tuple[Tensor, Tensor]:
        """The gain from w to t by ridge regression, held to any `sign`, and the variance that it leaves."""
        gain = self.wt / (self.ww + ridge)
        if sign:
            gain = gain.clamp_min_(0) if sign > 0 else gain.clamp_max_(0)
        return gain, torch.addcmul(self.tt, gain, self.wt, value=-1).relu_()

    @cached_property
    def squared_correlation(self) -> Tensor:
        return (self.wt**2 / ((self.ww + QUIETEST) * (self.tt + QUIETEST))).clamp_max_(1)

    @cached_property
    def shared(self) -> Tensor:
        """How surely each window shows one edge in both images, however faint. The fourth power leaves chance out."""
        return self.n * self.squared_correlation**2

    @cached_property
    def polarity(self) -> float:
        """The mean sign of the gain on the shared edges."""
        return float((self.shared * self.wt.sign()).sum() / self.shared.sum().clamp_min(1e-30))

    @property
    def information(self) -> Float[Tensor, " n"]:
        """The local mutual information of each pair, in nats."""
        return (self.n * ((self.tt + FAINT) / (self.line(FAINT)[1] + FAINT)).log()).flatten(1).sum(1) / 2

    @property
    def correlation(self) -> Float[Tensor, " n"]:
        """The size of the weighted sum of each pair's local correlations, in which chance cancels."""
        return (self.n * self.wt / ((self.ww + FAINT) * (self.tt + FAINT)).sqrt()).flatten(1).sum(1).abs()

    @cached_property
    def structure(self) -> Tensor:
        """The weight of each window, as far as either image shows more than noise there."""
        ww, tt = (x / (x + 2 * FAINT + NOISY * weighted_quantile(x, self.n, 0.1)) for x in (self.ww, self.tt))
        return self.n * torch.maximum(ww, tt)

    @property
    def likeness(self) -> float:
        """From 0 to 1: the mean squared correlation of the windows with `structure`."""
        squares = self.wt**2 / ((self.ww + FAINT / 10) * (self.tt + FAINT / 10))
        return float((self.structure * squares).sum() / self.structure.sum().clamp_min(1e-30))
