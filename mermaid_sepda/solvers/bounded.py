"""Minimises small, smooth functions within bounds: by Newton steps where a Hessian is known, else by SciPy."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular
from scipy.optimize import minimize, nnls
from torch import Tensor

ITERATIONS = 100
"""It only bounds the cost of a fit that fails, which the caller is told of."""
ENOUGH = 0.1
"""Of the promised fall, as Armijo's test. An exact Newton step achieves a half."""
LENGTHS = (1.0, 0.6, 0.3, 0.05, 0.01, 1e-3)
"""Of the steps that are tried. Scoring overshoots by up to twofold near a minimum, and by far more from afar."""


class Expansion(Protocol):
    """A function about one point. The derivatives are best worked out only when they are asked for."""

    @property
    def value(self) -> Tensor: ...

    @property
    def gradient(self) -> Float[Tensor, " q"]: ...

    @property
    def hessian(self) -> Float[Tensor, "q q"]:
        """Positive semi-definite, such as the Fisher information or the Gauss-Newton matrix."""
        ...


E = TypeVar("E", bound=Expansion)


def newton(
    expand: Callable[[Tensor], E],
    start: Float[Tensor, " q"],
    tolerance: Callable[[E], float],
    free: Bool[Tensor, " q"] | None = None,
    upper: Float[Tensor, " q"] | None = None,
    secant_below: float = 0.0,
) -> tuple[Tensor, E, bool]:
    """The minimum between 0 and `upper`, the expansion there, and whether it was reached.

    Only `free` entries move. It stops when a step promises less than `tolerance`. Once steps promise less than
    `secant_below`, the Hessian is corrected by BFGS instead of being worked out afresh.
    """
    point, here = start, expand(start)
    hessian = here.hessian
    for _ in range(ITERATIONS):
        moving = torch.ones_like(point, dtype=torch.bool) if free is None else free
        if upper is not None:
            moving = moving & ~((point >= upper) & (here.gradient < 0))
        step = torch.zeros_like(point)
        if moving.any():
            step[moving] = nonnegative_step(hessian[moving][:, moving], here.gradient[moving], point[moving])
        step = step if upper is None else torch.minimum(step, upper - point)
        promised = float(-(here.gradient @ step))
        if promised <= tolerance(here):
            return point, here, True
        for length in LENGTHS:
            there = expand(trial := (point + length * step).clamp_min(0))
            if there.value < here.value - ENOUGH * length * promised:
                break
        else:
            return point, here, True
        near = promised < secant_below
        hessian = _bfgs(hessian, trial - point, there.gradient - here.gradient) if near else there.hessian
        point, here = trial, there
    return point, here, False


def nonnegative_step(hessian: Tensor, gradient: Tensor, point: Tensor) -> Tensor:
    """The Newton step that keeps `point` non-negative."""
    scale = hessian.diagonal().clamp_min(1e-100).sqrt()
    matrix, slope, here = (x.cpu().numpy() for x in (hessian / scale / scale[:, None], gradient / scale, point * scale))
    factor = np.linalg.cholesky(matrix + 1e-6 * np.eye(len(matrix)))
    there = nnls(factor.T, factor.T @ here - solve_triangular(factor, slope, lower=True), maxiter=30 * len(here))[0]
    return torch.from_numpy(there - here).to(point) / scale


def _bfgs(hessian: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """With Powell's damping and his 0.2 (Nocedal and Wright, procedure 18.2), which keeps the update positive."""
    expected = hessian @ step
    assumed, seen = float(step @ expected), float(step @ change)
    if seen < 0.2 * assumed:
        change = torch.lerp(expected, change, 0.8 * assumed / (assumed - seen))
    return hessian + torch.outer(change, change) / (step @ change) - torch.outer(expected, expected) / assumed


def scipy_lbfgs(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    iterations: int,
    tolerance: float,
    bounds: Sequence[Sequence[float | None]] | None = None,
) -> Tensor:
    """SciPy's L-BFGS-B with gradients by autograd. It stops when a step lowers the value by under `tolerance`."""

    def as_point(values: np.ndarray) -> Tensor:
        return torch.tensor(values).to(start).view_as(start)

    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = as_point(values).requires_grad_()
        value = function(point)
        gradient = torch.autograd.grad(value, point)[0].nan_to_num(0, 0, 0)
        return value.detach().nan_to_num(1e12, 1e12).item(), gradient.flatten().double().cpu().numpy()

    first, options = start.flatten().double().cpu().numpy(), {"maxiter": iterations, "ftol": tolerance}
    return as_point(minimize(evaluate, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)
