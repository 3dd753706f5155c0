"""Lets the equations of motion run on tensors or on NumPy views of them.

On one small field an operation costs little but its call, and NumPy's calls cost half of torch's. So the equations
use only the operators that both share, and are handed whichever is quicker.
"""

from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Field: TypeAlias = Any
"""A tensor or a NumPy array. All the fields and matrices of one call are of one kind."""

SMALL = 12_000  # values

quietly = np.errstate(all="ignore")
"""Lets NumPy overflow without a warning, as torch does. Solvers try steps that are too long, and then back off."""


def is_small(field: Tensor) -> bool:
    """Whether NumPy is the quicker for this field, and can take it."""
    return field.is_cpu and field.numel() <= SMALL and not field.requires_grad


def add_product(total: Field, a: Field, b: Field) -> Field:
    """total += a * b, in one pass over memory where that can be had."""
    if isinstance(total, Tensor):
        return total.addcmul_(a, b)
    total += a * b
    return total


def squared_length(vectors: Tensor, axis: int) -> Tensor:
    """Over a short `axis`, in half the time of squaring and summing."""
    first, *others = vectors.unbind(axis)
    return reduce(lambda total, part: total.addcmul_(part, part), others, first * first)


def same_as(field: Tensor, other: Field) -> Field:
    return field if isinstance(other, Tensor) else field.numpy()


def tensor(field: Field) -> Tensor:
    return field if isinstance(field, Tensor) else torch.from_numpy(field)
