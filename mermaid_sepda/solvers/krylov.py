"""Inexact Newton steps by preconditioned conjugate gradients (Nocedal and Wright, algorithm 7.1)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .descent import dot

MOST_PRODUCTS = 25
"""With a good preconditioner a step takes under ten. This only bounds the cost of a poor one."""


class NewtonKrylov:
    """A `direction` for `minimise` on one problem, whose evaluations have a method `curvature(vector)`.

    Each system is solved more exactly as the gradient falls.
    """

    def __init__(self, precondition: Callable[[Tensor], Tensor]) -> None:
        self.precondition, self._first = precondition, 0.0

    def __call__(self, at: Any) -> Tensor:
        step, left = torch.zeros_like(at.point), -at.gradient
        search = self.precondition(left)
        size = float(dot(left, search))
        self._first = self._first or size
        enough = size * min(0.1, (size / self._first) ** 0.5) if size > 0 else 0.0
        for _ in range(MOST_PRODUCTS):
            if size <= enough:
                break
            image = at.curvature(search)
            length = size / float(dot(search, image))
            step, left = step + length * search, left - length * image
            solved = self.precondition(left)
            size, before = float(dot(left, solved)), size
            search = solved + size / before * search
        return step
