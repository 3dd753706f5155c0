"""Stationary priors of the initial velocity, as a variance for each Fourier mode."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from .information import Information
from .modes import Modes

FIRST_SD, FIRST_STRAIN = 0.03, 0.18
"""Of the velocity that the coarse stages assume: in units, and its slope along each axis. Such fields do not fold."""
FIRST_EXPONENT = 2.0
"""A smooth prior leads the coarse stages past local minima."""
EXPONENTS = np.linspace(1, 3, 21)
REACH = 10.0
"""The most that a variance changes between two solves, so that each starts near its minimum."""
LEAST_SD = 0.004
"""In units, or half a voxel if that is less. A narrower prior would make a perfect match look certain everywhere."""
WORTH_MOVING = 3.0
"""In nats. A smaller gain in the marginal likelihood is within chance for two hyperparameters."""
BINS = 40


class Spectrum(ABC):
    """Instances do not change: `fitted` gives a new one."""

    @abstractmethod
    def variances(self, modes: Modes) -> NDArray[np.float64]:
        """Of each mode's coefficient, in squared units. `modes.radius` has their waves per unit length."""

    def beyond(self, modes: Modes) -> float:
        """The variance of all shorter waves together."""
        return 0.0

    def fitted(
        self, modes: Modes, coefficients: Float[Tensor, "d count"], information: Information, gain: float
    ) -> Self:
        """Updated from the most probable `coefficients`, for images that are to count `gain` times as much."""
        return self

    def towards(self, other: Self, share: float) -> Self:
        """With the logarithm of each variance moved by `share` of the way to a fitted one."""
        return other

    @property
    def pending(self) -> bool:
        """Whether `fitted` has further steps to take, whatever the images say."""
        return False


@dataclass(frozen=True)
class KernelSpectrum(Spectrum):
    """K^exponent / alpha, with K scaled to its peak. For exponent 1 that is the energy alpha / 2 <m, K m>.

    Both are fitted by marginal likelihood, unless a `wanted` alpha is to be reached.
    """

    alpha: float
    exponent: float = 1.0
    wanted: float | None = None

    @classmethod
    def first(cls, modes: Modes, wanted: float | None) -> Self:
        """The prior of the coarse stages."""
        variances = cls(1.0, FIRST_EXPONENT).variances(modes)
        strain = variances @ (2 * np.pi * modes.radius) ** 2 / (FIRST_STRAIN**2 * modes.grid.dim)
        return cls(float(max(variances.sum() / FIRST_SD**2, strain)), FIRST_EXPONENT, wanted)

    def variances(self, modes: Modes) -> NDArray[np.float64]:
        return self._of(modes, modes.symbol)

    def beyond(self, modes: Modes) -> float:
        return float(
            np.sign(modes.outside) @ self._of(modes, modes.outside)
        )  # Signs cancel a sampled kernel's ripples.

    def towards(self, other: Self, share: float) -> Self:
        share = share if self.wanted is None else 1.0
        alpha = other.alpha * (self.alpha / other.alpha) ** (1 - share)
        return replace(other, alpha=alpha, exponent=other.exponent + (1 - share) * (self.exponent - other.exponent))

    @property
    def pending(self) -> bool:
        return self.wanted not in (None, self.alpha)

    def fitted(self, modes: Modes, coefficients: Tensor, information: Information, gain: float) -> Self:
        """Each mode counts as one noisy observation of its true coefficient, with the shrinkage of the fit undone."""
        if self.wanted is not None:
            return replace(self, alpha=max(self.wanted, self.alpha / REACH), exponent=1.0)
        grid, count = modes.grid, coefficients.shape[1]
        variances = self.variances(modes)[:count]
        shares = information.shares(variances)
        first, second = shares.mean(1), np.square(shares).mean(1)
        shrinkage = np.clip(second / first, 1e-9, 1 - 1e-9)
        weight, noise = first / shrinkage, variances * (1 / shrinkage - 1) / gain
        power = coefficients.double().square().mean(0).cpu().numpy() / shrinkage**2

        logs = np.log(abs(modes.symbol[:count] / modes.symbol[0]))
        bins = np.unique((logs / min(logs.min(), -1) * BINS).astype(int), return_inverse=True)[1]
        total = np.bincount(bins, weight)
        logs, noise = (np.bincount(bins, weight * x) / total for x in (logs, np.log(noise)))
        power, noise = np.bincount(bins, power), np.exp(noise)

        factors = np.geomspace(1e-3, 1e3, 121)[:, None, None]
        before = variances[0] * np.exp(self.exponent * logs)
        after = variances[0] * factors * np.exp(EXPONENTS[:, None] * logs)
        cost = (total * np.log(after + noise) + power / (after + noise)).sum(2)
        cost[((after > REACH * before) & (after > noise / 10)).any(2)] = math.inf
        cost[((after < before / REACH) & (before > noise)).any(2)] = math.inf
        i, j = np.unravel_index(cost.argmin(), cost.shape)
        now = (total * np.log(before + noise) + power / (before + noise)).sum()
        if now - cost[i, j] < WORTH_MOVING * 2 / grid.dim:
            return self
        best = replace(self, alpha=self.alpha / float(factors[i, 0, 0]), exponent=float(EXPONENTS[j]))
        least = min(LEAST_SD, min(grid.step) / 2) ** 2
        return replace(best, alpha=best.alpha * min(1.0, float(best.variances(modes).sum()) / least))

    def _of(self, modes: Modes, symbol: NDArray[np.float64]) -> NDArray[np.float64]:
        peak = modes.symbol[0]
        return np.asarray(peak * abs(symbol / peak) ** self.exponent / (self.alpha * math.prod(modes.grid.period)))
