"""The moments of `quadrature` at a cost that does not grow with the noise, for results that need no gradient.

A Gaussian law is the sum of an isotropic part and a rest. The first is a blur of the image, which all points of about
the same spread share. The blurred image is smooth on the scale of the rest, so that needs only a small rule.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import spline_filter1d
from torch import Tensor

from ..geometry import separable
from ..geometry.spline import MARGIN, Spline
from ..noise.families import BSplineNoise
from .quadrature import MAX_ORDER, read_moments

LEAST_BLUR = 0.25
"""The first variance, in voxels squared. On a brain slice, 0.1 and 0.6 each doubled the variance image's error."""
RATIO = 1.6
"""From each blur's variance to the next. At 1.3 the error falls by a tenth at most, for half as much work again."""
SPLINE_VARIANCE = 1 / 3
"""Of the cubic B-spline. Once blurred, it is close to a Gaussian with this much more variance."""
CELL = 1.0
"""Between the samples of a blurred image, in standard deviations. Under 1% of a wave is left at their Nyquist limit."""
OVERSAMPLING = 1.5
"""By the three-halves rule, a square that is sampled this finely does not alias into the waves that are kept."""
POINTS_AT_ONCE = 2**14
"""Whose quadrature a processor's cache holds."""


@torch.no_grad()
def blurred_moments(
    image: Spline, centres: Float[Tensor, "d n"], covariance: Float[Tensor, "d d n"], varied: bool = True
) -> tuple[Tensor, ...]:
    """The mean and, if `varied`, the variance. Lengths are in voxels."""
    offset = image.coefficients.mean()  # taken out, so that a difference of squares keeps its digits
    coefficients = image.coefficients[0] - offset
    levels, orders = _plan(covariance)
    powers = [coefficients, _squared(coefficients)] if varied and levels.any() else [coefficients]
    mean, variance = centres.new_empty(2, centres.shape[1])
    eye = torch.eye(len(centres)).to(covariance)[..., None]
    for level in _present(levels):
        blur = LEAST_BLUR * RATIO ** (level - 1) if level else 0.0
        (first, *second), start, cell = _blurred(powers, blur)
        members = (levels == level).nonzero().flatten()
        own = orders[members]
        for order in _present(own):
            for chosen in members[own == order].split(POINTS_AT_ONCE):
                law = (centres[:, chosen] - start) / cell, (covariance[..., chosen] - blur * eye) / cell**2
                average, spread = read_moments(first, *law, order)
                mean[chosen] = average + offset
                variance[chosen] = read_moments(second[0], *law, order)[0] - average**2 if second else spread
    return (mean, variance.clamp_min_(0)) if varied else (mean,)


def _present(labels: Tensor) -> list[int]:
    return labels.bincount().nonzero().flatten().tolist()


def _plan(covariance: Float[Tensor, "d d n"]) -> tuple[Tensor, Tensor]:
    """For each point, the level of the widest blur within its law, 0 for none; and the order of a rule for the rest."""
    dim = len(covariance)
    levels, orders = [], []
    for part in covariance.split(POINTS_AT_ONCE, 2):
        diagonal = torch.stack([part[i, i] for i in range(dim)])
        radii = part.abs().sum(1) - diagonal  # of Gershgorin's discs, which hold the eigenvalues
        level = ((diagonal - radii).amin(0) / LEAST_BLUR).clamp_min(1 / RATIO**2).log_().div_(math.log(RATIO)).floor_()
        blur = LEAST_BLUR * RATIO**level * (level >= 0)
        rest = (((diagonal + radii).amax(0) - blur).clamp_min(0) / (blur + SPLINE_VARIANCE)).sqrt()
        levels.append((level + 1).clamp(0, 255).byte())
        # As `quadrature_order`, with the blurred image's own width for the voxel, on which a smaller rule does.
        orders.append((0.8 + 3 * rest).ceil().clamp(2, MAX_ORDER[dim]).byte())
    return torch.cat(levels), torch.cat(orders)


def _blurred(powers: list[Tensor], blur: float) -> tuple[list[Spline], float, float]:
    """The splines of these coefficients under the blur; the place of their first sample; and the samples' distance."""
    if not blur:
        return [Spline.from_coefficients(powers[0][None])], 0.0, 1.0
    cell, beyond = max(1.0, CELL * blur**0.5), math.ceil(3 * blur**0.5)  # past 3 sd, the border's value is all there is
    reach, width = 4 * beyond, (blur + SPLINE_VARIANCE) ** 0.5
    matrices = {}
    for size in set(powers[0].shape):
        points = MARGIN - beyond + cell * np.arange(-MARGIN, (size - 2 * MARGIN + 2 * beyond) / cell + MARGIN)
        samples = _held(separable.gaussian_blur(size + 2 * reach, points + reach, width), reach)
        matrices[size] = spline_filter1d(samples, axis=0, mode="nearest")
    blurring = separable.tensors([matrices[size] for size in powers[0].shape], powers[0])
    return [Spline.from_coefficients(separable.apply(blurring, values[None])) for values in powers], -beyond, cell


def _squared(coefficients: Tensor) -> Tensor:
    """The coefficients of the spline nearest to the square of this one, which the voxels alone would alias."""
    readers = []
    for size in coefficients.shape:
        offsets = np.linspace(0, size - 1, round(OVERSAMPLING * size))[:, None] - np.arange(-1, size + 1)
        readers.append(_held(BSplineNoise.bump(torch.from_numpy(offsets**2)).numpy(), 1))
    fine = separable.apply(separable.tensors(readers, coefficients), coefficients).square_()
    fits = [np.asarray(np.linalg.solve(reader.T @ reader, reader.T), float) for reader in readers]
    return separable.apply(separable.tensors(fits, fine), fine)


def _held(matrix: separable.Matrix, reach: int) -> separable.Matrix:
    """For a matrix that reads `reach` samples past each end, the one for samples that go on at their end values."""
    return np.add.reduceat(matrix, [0, *range(reach + 1, matrix.shape[1] - reach)], axis=1)
