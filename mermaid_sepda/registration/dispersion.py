"""The size of a residual, and the area over which it is correlated. Their product is the variance of the white noise
that would disturb the map as much, so a loss that is divided by it has the curvature of a sandwich estimate."""

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from ..geometry import separable
from .likelihood import Comparison, Misfit

WHITE_AREA = 1.4
"""In points. White noise in both images stays below this, though the spline correlates the source's."""
WHITE_NEIGHBOURS = 0.3
"""The same for the correlation of neighbours. Unmatched fine texture has a small area too, but reaches 0.4."""
LEAST_LEFT = 0.3
"""Of the noise, after the fit has absorbed its share. Any less would amplify the error of `degrees`."""
LAG_WINDOW = 0.1
"""In units. Longer lags hold little but sampling error, once `Whitening` has removed the longer waves."""
LEAST_VARIANCE = 0.3
"""Of a standardised residual. Any less means that it lies below the floor of its likelihood."""


def dispersion(at: Comparison, residual: Tensor, slopes: Tensor, degrees: float, floor: float) -> tuple[float, float]:
    """The variance on the edges, and the sum over lags of the residual's autocorrelation times the gradient's.

    Each degree of freedom has absorbed about one point's worth of noise, on the edges.
    """
    edges, squares, weight = slopes.square().sum(1), residual.square(), at.weight.expand_as(residual)
    count, degrees = max(1.0, float(weight.sum())), degrees * len(residual)
    on_edges = float((edges * squares).sum() / (edges * weight).sum().clamp_min(1e-30))
    edge_count = float(edges.sqrt().sum().square() / edges.sum().clamp_min(1e-30))
    estimates = (on_edges, edge_count), (float(squares.sum()) / count, count)
    variance = max(x / max(1 - degrees / max(n, 1), LEAST_LEFT) for x, n in estimates)
    if variance <= floor or not edge_count:
        return max(variance, floor), 1.0
    sizes = [next_fast_len(n) for n in at.level.shape]
    lagged = _autocorrelation(residual, sizes) * _autocorrelation(slopes.flatten(0, 1), sizes)
    lags = [np.fft.fftfreq(n, 1 / n) * h for n, h in zip(sizes, at.level.step, strict=True)]
    window = [np.exp(-((lag[None] / LAG_WINDOW) ** 2) / 2) for lag in lags]
    return variance, max(1.0, float(separable.apply(separable.tensors(window, residual), lagged)))


def calibration(at: Comparison, misfit: Misfit, degrees: float) -> tuple[float, float]:
    """As `dispersion`, for a loss that is already scaled to about its noise."""
    return dispersion(at, misfit.residual, at.slopes * misfit.weights.sqrt()[:, None], degrees, LEAST_VARIANCE)


def neighbour_products(field: Tensor) -> Tensor:
    """Each point of one image times the mean of its predecessors along the axes."""
    return field * torch.stack([field.roll(1, axis) for axis in range(field.dim())]).mean(0)


def is_white(misfit: Misfit, area: float) -> bool:
    """Whether one image's residual, which is correlated over `area` points, is noise and not unmatched structure."""
    residual = misfit.residual[0]
    return area < WHITE_AREA and bool(neighbour_products(residual).sum() <= WHITE_NEIGHBOURS * residual.square().sum())


def _autocorrelation(fields: Tensor, cells: list[int]) -> Tensor:
    spectrum = torch.fft.rfftn(fields, s=cells)
    lagged: Tensor = torch.fft.irfftn((spectrum.real.square() + spectrum.imag.square()).sum(0), s=cells)
    return lagged / lagged.flatten()[0]
