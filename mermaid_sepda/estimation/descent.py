"""L-BFGS: on one function of a tensor, and on many small, preconditioned problems at once."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import minimize
from torch import Tensor

MEMORY = 6


def minimise(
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


def descend(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: tuple[Float[Tensor, "n k"], Float[Tensor, " n"], Float[Tensor, "n k"]],
    precondition: Callable[[Tensor], Tensor],
    tolerance: float,
    iterations: int,
) -> Float[Tensor, "n k"]:
    """Minimises n functions whose values and gradients `objective` gives, from a `start` point with those two.

    It takes one evaluation an iteration: a step that goes uphill is undone, and still teaches the curvature. It stops
    when the mean fall left, as predicted, is under `tolerance`, and then takes that last small step unchecked.
    """
    point, value, gradient = start
    length = torch.ones_like(value)[:, None]
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    for remaining in range(iterations, -1, -1):
        step = -length * _inverse_hessian(pairs, gradient, precondition)
        fall = -_dot(step, gradient) / 2
        if not remaining or fall.mean() < tolerance:
            break
        new_value, new_gradient = objective(trial := point + step)
        change = new_gradient - gradient
        curvature = _dot(step, change)
        pairs.append((step, change, torch.where(curvature > 0.1 * length * fall.abs(), 1 / curvature, 0)))
        better = (new_value <= value)[:, None]
        point, gradient = torch.where(better, trial, point), torch.where(better, new_gradient, gradient)
        value, length = torch.minimum(value, new_value), torch.where(better, (2 * length).clamp_max(1), length / 2)
    return point + step * (fall < 4 * tolerance)


def _inverse_hessian(
    pairs: deque[tuple[Tensor, Tensor, Tensor]], vector: Tensor, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    shares = []
    for step, change, weight in reversed(pairs):
        shares.append(weight * _dot(step, vector))
        vector = torch.addcmul(vector, shares[-1], change, value=-1)
    vector = precondition(vector)
    for (step, change, weight), share in zip(pairs, reversed(shares), strict=True):
        vector.addcmul_(share - weight * _dot(change, vector), step)
    return vector


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
