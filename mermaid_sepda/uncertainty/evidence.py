"""The noise and the prior, estimated from a fit."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.fft import next_fast_len
from torch import Tensor

from ..geometry import separable
from .energy import Energy, State
from .pair import Pair, Residual
from .preconditioner import structure
from .prior import Prior

QUIETEST = 3e-3  # the least noise, as a share of the target's standard deviation
LEAST_LEFT = 0.3  # of the noise, after the fit has taken its share
LEAST_PRIOR_SD = 0.004  # units, or half a voxel if that is less
LAG_WINDOW = 0.1  # units
PATCHES = 12  # along the longest side
EXPONENTS = np.linspace(1, 3, 21)
BINS = 40
TRACE = 0.01
WORTH_MOVING = 3.0  # nats


@dataclass(frozen=True)
class NoiseLevel:
    """The residual's variance where the image has edges, and over how many cells it is correlated along them."""

    variance: float
    area: float

    @property
    def effective(self) -> float:
        """The variance of white noise that would disturb the map as much."""
        return self.variance * self.area


def noise_level(pair: Pair, residual: Residual, decided: float) -> NoiseLevel:
    """The area is the sum over lags of the residual's autocorrelation times the gradient's, under a lag window.

    Each of the `decided` unknowns has absorbed about one cell's worth of noise, on the edges.
    """
    values, slopes = residual.values, pair.whitening(residual.slopes)
    edges, floor = slopes.square().sum(0), QUIETEST**2 * pair.variance
    variance = float((edges * values.square()).sum() / (edges * pair.weight.square()).sum().clamp_min(1e-30))
    on_edges = float(edges.sqrt().sum().square() / edges.sum().clamp_min(1e-30))
    plain = float(values.square().sum() / pair.count)
    variance = max(x / max(1 - decided / max(n, 1), LEAST_LEFT) for x, n in ((variance, on_edges), (plain, pair.count)))
    if variance <= floor:
        return NoiseLevel(floor, 1.0)
    if not on_edges:
        return NoiseLevel(variance, 1.0)
    sizes = [next_fast_len(n) for n in pair.cells]
    lagged = _autocorrelation(values[None], sizes) * _autocorrelation(slopes, sizes)
    lags = [np.fft.fftfreq(n, 1 / n) * h for n, h in zip(sizes, pair.step, strict=True)]
    window = [np.exp(-((lag[None] / LAG_WINDOW) ** 2) / 2) for lag in lags]
    return NoiseLevel(variance, max(1.0, float(separable.apply(separable.tensors(window, values), lagged))))


def _autocorrelation(fields: Tensor, cells: list[int]) -> Tensor:
    spectrum = torch.fft.rfftn(fields, s=cells)
    lagged: Tensor = torch.fft.irfftn((spectrum.real.square() + spectrum.imag.square()).sum(0), s=cells)
    return lagged / lagged.flatten()[0]


class Information:
    """How much the images say about each mode, as if the structure tensor were constant within each patch.

    A mode of prior variance s then keeps the share h = s w / (1 + s w) of its signal, for each eigenvalue w there.
    """

    def __init__(self, energy: Energy, state: State) -> None:
        grid = energy.pair.grid
        patches = [max(2, round(PATCHES * p / max(grid.period))) for p in grid.period]
        blurs = [separable.gaussian_blur(2 * n, np.arange(0.5, 2 * n, 2, dtype=float), 0.7) for n in patches]
        tensor = structure(energy, state, tuple(2 * n for n in patches))
        tensor = separable.apply(separable.tensors(blurs, tensor), tensor) * (tensor[0, 0].numel() / energy.noise)
        eigenvalues = np.linalg.eigvalsh(tensor.flatten(2).permute(2, 0, 1).double().cpu().numpy()).ravel()
        self.eigenvalues = np.quantile(eigenvalues.clip(1e-30), (np.arange(64) + 0.5) / 64)
        self.dim = grid.dim

    def shares(self, variances: NDArray[np.float64]) -> NDArray[np.float64]:
        """h, `[modes, quantiles of w]`."""
        ratio = variances[:, None] * self.eigenvalues
        return np.asarray(ratio / (1 + ratio))

    def needed(self, prior: Prior) -> int:
        """How many modes hold all but a trace of the variance that is left at a typical place in the object."""
        typical = self.eigenvalues[self.eigenvalues >= 1e-2 * self.eigenvalues.mean()]
        left = prior.variances / (1 + prior.variances * np.median(typical))
        return 1 + int(np.argmax(left.cumsum() >= (1 - TRACE) * left.sum()))

    def determined(self, variances: NDArray[np.float64]) -> float:
        """How many unknowns the images, not the prior, decide."""
        return float(self.dim * self.shares(variances).mean(1).sum())


def likeliest_prior(
    prior: Prior, coefficients: Tensor, information: Information, quieter: float, reach: float
) -> Prior:
    """The alpha and exponent of the largest marginal likelihood, with no variance more than `reach` times larger.

    Each mode counts as one noisy reading of its true coefficient, with the shrinkage of the fit undone.
    """
    grid, count = prior.modes.grid, coefficients.shape[1]
    variances = prior.variances[:count]
    shares = information.shares(variances)
    first, second = shares.mean(1), np.square(shares).mean(1)
    shrinkage = np.clip(second / first, 1e-9, 1 - 1e-9)
    weight, noise = first / shrinkage, variances * (1 / shrinkage - 1) / quieter
    power = coefficients.double().square().mean(0).cpu().numpy() / shrinkage**2

    logs = np.log(abs(prior.modes.symbol[:count] / prior.modes.symbol[0]))
    bins = np.unique((logs / min(logs.min(), -1) * BINS).astype(int), return_inverse=True)[1]
    total = np.bincount(bins, weight)
    logs, noise = (np.bincount(bins, weight * x) / total for x in (logs, np.log(noise)))
    power, noise = np.bincount(bins, power), np.exp(noise)

    factors = np.geomspace(1e-3, 1e3, 121)[:, None, None]
    before = variances[0] * np.exp(prior.exponent * logs)
    after = variances[0] * factors * np.exp(EXPONENTS[:, None] * logs)
    cost = (total * np.log(after + noise) + power / (after + noise)).sum(2)
    cost[((after > reach * before) & (after > noise / 10)).any(2)] = math.inf
    cost[((after < before / reach) & (before > noise)).any(2)] = math.inf
    i, j = np.unravel_index(cost.argmin(), cost.shape)
    if (total * np.log(before + noise) + power / (before + noise)).sum() - cost[i, j] < WORTH_MOVING * 2 / grid.dim:
        return prior
    best = replace(prior, alpha=prior.alpha / float(factors[i, 0, 0]), exponent=float(EXPONENTS[j]))
    least = min(LEAST_PRIOR_SD, min(grid.step) / 2) ** 2
    return replace(best, alpha=best.alpha * min(1.0, float(best.variances.sum()) / least))
