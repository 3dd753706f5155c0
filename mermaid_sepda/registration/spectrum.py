"""Stationary priors of a deformation, as a variance for each of its modes, fitted by marginal likelihood."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from .deformation import Waves
from .information import Information
from .modes import Modes

Floats = NDArray[np.float64]

FIRST_SD, FIRST_STRAIN = 0.03, 0.18
"""Of the velocity that the coarse stages assume: in units, and its slope along each axis. Such fields do not fold."""
FIRST_EXPONENT = 2.0
"""A smooth prior leads the coarse stages past local minima."""
EXPONENTS = np.linspace(1, 3, 21)
"""From the kernel itself to its cube, past which the default kernel leaves little but a shift."""
REACH = 10.0
"""The most that a variance changes between two solves, so that each starts near its minimum."""
LEAST_SD = 0.004
"""In units, or half a voxel if that is less. A narrower prior would make a perfect match look certain everywhere."""
WORTH_MOVING = 3.0
"""In nats. A smaller gain in the marginal likelihood is within chance for two hyperparameters."""
BINS = 40
"""Of modes with like variances. Those in a bin then differ by less than the estimate's own error."""


@dataclass(frozen=True)
class Estimate:
    """The most probable `coefficients` of the first of `modes`, under the prior `variances`.

    From now on the images are to count `gain` times as much. `noisy` says whether the residual looks like noise.
    """

    modes: Waves
    coefficients: Float[Tensor, "d count"]
    variances: Floats
    information: Information
    gain: float
    noisy: bool

    @property
    def power(self) -> Floats:
        """Each mode's mean square over the axes."""
        return self.coefficients.double().square().mean(0).cpu().numpy()


class Spectrum(ABC):
    """Instances do not change: `fitted` gives a new one."""

    tempered = True
    """Whether the prior counts in full against a loss that allows for correlated residuals. If these are deformation
    that is yet to be fitted, and not noise, that would stop the fit short, so the prior is widened by as much."""
    texture = 1.0
    """In points along each axis: how far anatomy that no map of this prior could match correlates a residual. Only
    longer correlation is deformation yet to be fitted, for which the solver presses on."""

    @abstractmethod
    def variances(self, modes: Waves) -> Floats:
        """Of each mode's coefficient, in squared units. `modes.radius` has their waves per unit length."""

    def beyond(self, modes: Waves) -> float:
        """The variance of all shorter waves together."""
        return 0.0

    def fitted(self, estimate: Estimate) -> Self:
        """With hyperparameters that suit the estimate."""
        return self

    def towards(self, other: Self, share: float) -> Self:
        """With the logarithm of each variance moved by `share` of the way to a fitted one."""
        return other

    @property
    def pending(self) -> bool:
        """Whether `fitted` has further steps to take, whatever the images say."""
        return False


@dataclass(frozen=True)
class Periodogram:
    """Bins of modes. Each mode counts as one noisy observation of its true coefficient, with the shrinkage of the fit
    undone: `count` of them at the mean `place`, with the summed `power` and the variance `noise`."""

    place: Floats
    count: Floats
    power: Floats
    noise: Floats

    @classmethod
    def of(cls, estimate: Estimate, places: Floats) -> Self:
        """Modes at like `places`, on any scale, share a bin."""
        first, second = estimate.information.shares(estimate.variances)
        shrinkage = np.clip(second / first, 1e-9, 1 - 1e-9)
        weight, noise = first / shrinkage, estimate.variances * (1 / shrinkage - 1) / estimate.gain
        power = estimate.power / shrinkage**2
        bins = np.unique((abs(places) / max(abs(places).max(), 1) * BINS).astype(int), return_inverse=True)[1]
        count = np.bincount(bins, weight)
        place, noise = (np.bincount(bins, weight * x) / count for x in (places, np.log(noise)))
        dim = len(estimate.coefficients)
        return cls(place, np.asarray(dim * count), np.asarray(dim * np.bincount(bins, power)), np.exp(noise))

    def cost(self, variances: Floats) -> Floats:
        """Whittle's negative log likelihood of each row of `variances`, in nats."""
        total = variances + self.noise
        return np.asarray((self.count * np.log(total) + self.power / total).sum(-1) / 2)


def least_variance(modes: Waves) -> float:
    """Of the sum of all modes."""
    return min(LEAST_SD, min(modes.grid.step) / 2) ** 2


@dataclass(frozen=True)
class KernelSpectrum(Spectrum):
    """K^exponent / alpha, with K scaled to its peak. For exponent 1 that is the energy alpha / 2 <m, K m>.

    Both are fitted, unless a `wanted` alpha is to be reached.
    """

    alpha: float
    exponent: float = 1.0
    wanted: float | None = None
    tempered: bool = True

    @classmethod
    def first(cls, modes: Modes, wanted: float | None) -> Self:
        """The prior of the coarse stages."""
        variances = cls(1.0, FIRST_EXPONENT).variances(modes)
        strain = variances @ (2 * np.pi * modes.radius) ** 2 / (FIRST_STRAIN**2 * modes.grid.dim)
        return cls(float(max(variances.sum() / FIRST_SD**2, strain)), FIRST_EXPONENT, wanted)

    def variances(self, modes: Waves) -> Floats:
        assert isinstance(modes, Modes)
        return self._of(modes, modes.symbol)

    def beyond(self, modes: Waves) -> float:
        """Signs cancel the ripples of a sampled kernel."""
        assert isinstance(modes, Modes)
        return float(np.sign(modes.outside) @ self._of(modes, modes.outside))

    def towards(self, other: Self, share: float) -> Self:
        share = share if self.wanted is None else 1.0
        alpha = other.alpha * (self.alpha / other.alpha) ** (1 - share)
        return replace(other, alpha=alpha, exponent=other.exponent + (1 - share) * (self.exponent - other.exponent))

    @property
    def pending(self) -> bool:
        return self.wanted not in (None, self.alpha)

    def fitted(self, estimate: Estimate) -> Self:
        modes, variances = estimate.modes, estimate.variances
        assert isinstance(modes, Modes)
        if self.wanted is not None:
            return replace(self, alpha=max(self.wanted, self.alpha / REACH), exponent=1.0)
        logs = np.log(abs(modes.symbol[: len(variances)] / modes.symbol[0]))
        seen = Periodogram.of(estimate, logs)
        factors = np.geomspace(1e-3, 1e3, 121)
        choices = variances[0] * factors[:, None, None] * np.exp(EXPONENTS[:, None] * seen.place)
        cost, before = seen.cost(choices), variances[0] * np.exp(self.exponent * seen.place)
        cost[((choices > REACH * before) & (choices > seen.noise / REACH)).any(-1)] = math.inf
        cost[((choices < before / REACH) & (before > seen.noise)).any(-1)] = math.inf
        if seen.cost(before) - cost.min() < WORTH_MOVING:
            return replace(self, tempered=estimate.noisy)
        i, j = np.unravel_index(cost.argmin(), cost.shape)
        best = replace(
            self, alpha=self.alpha / float(factors[i]), exponent=float(EXPONENTS[j]), tempered=estimate.noisy
        )
        return replace(best, alpha=best.alpha * min(1.0, float(best.variances(modes).sum()) / least_variance(modes)))

    def _of(self, modes: Modes, symbol: Floats) -> Floats:
        peak = modes.symbol[0]
        return np.asarray(peak * abs(symbol / peak) ** self.exponent / (self.alpha * math.prod(modes.grid.period)))
