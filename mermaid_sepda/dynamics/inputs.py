"""Checks the arguments that describe the stochastic system."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..geometry.grid import Grid


def as_momentum(momentum: Any, grid: Grid, like: Tensor) -> Tensor | None:
    return None if momentum is None else as_tensor(momentum, "momentum", like, (grid.dim, *grid.shape))


def drift_of(momentum: Tensor | None) -> Tensor | None:
    """None in place of a constant zero momentum, which need not be integrated."""
    return momentum if momentum is not None and (momentum.requires_grad or momentum.any()) else None


def positive(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def whole(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def as_seed(seed: Any) -> int:
    """None gives a fresh one."""
    return int(np.random.default_rng().integers(2**53)) if seed is None else whole(seed, "seed", 0)
