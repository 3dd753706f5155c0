"""Limits and tail probabilities of Student's t and of chi-squared."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtri, ndtri, stdtr, stdtrit

LEVEL = 0.95
"""The probability within the limits."""


def t_limit(degrees: int) -> float:
    """In standard errors, on either side."""
    return float(stdtrit(degrees, (1 + LEVEL) / 2))


def two_sided_p(t: ArrayLike, degrees: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(2 * stdtr(degrees, -np.abs(t, dtype=float))).clip(1e-300)


def normal_deviate(t: NDArray[Any], degrees: ArrayLike) -> NDArray[np.float64]:
    """With the same sign and tail."""
    return np.asarray(-np.sign(t) * ndtri(two_sided_p(t, degrees) / 2))


def variance_factors(degrees: Any, level: float = LEVEL) -> NDArray[np.float64]:
    """What an estimated variance is multiplied by for its lower and its upper limit, along a last axis."""
    degrees = np.asarray(degrees, float)[..., None]
    return np.asarray(degrees / chdtri(degrees, [(1 - level) / 2, (1 + level) / 2]))
