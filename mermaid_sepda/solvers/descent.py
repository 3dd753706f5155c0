"""Descent with a backtracking line search, on a batch of independent problems (Nocedal and Wright, chapter 3).

Each pass evaluates the whole batch once. A problem whose step fails Armijo's test shortens it along a parabola, while
the others move on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

ARMIJO = 1e-4
"""The share of the predicted fall that a step must achieve: the textbook value."""
BACKTRACKS = 10
"""Each at least halves the step, so after these only rounding is left."""


@dataclass(frozen=True)
class Evaluation:
    """The values and gradients of n functions, each at its own point."""

    point: Float[Tensor, "n k"]
    value: Float[Tensor, " n"]
    gradient: Float[Tensor, "n k"]


@dataclass(frozen=True)
class Outcome:
    """`at` is the objective's own result if all problems took their last step, as a single one always has.

    `step` is the next one for the problems that are near enough to take it unchecked, and zero for the others.
    """

    at: Any
    converged: bool
    step: Float[Tensor, "n k"]


def dot(a: Float[Tensor, "n k"], b: Float[Tensor, "n k"]) -> Float[Tensor, " n"]:
    return (a * b).sum(1)


def minimise(
    objective: Callable[[Tensor], Evaluation],
    start: Evaluation,
    direction: Callable[[Any], Tensor],
    tolerance: float,
    iterations: int,
    patience: int = 0,
    report: Callable[[Any], object] | None = None,
    redirect: Callable[[Evaluation, Tensor], Tensor] | None = None,
) -> Outcome:
    """Stops when the steps of `direction` predict a mean fall under `tolerance`, as the last `patience` have given.

    `redirect` gives all steps but the first, from each trial and where it was accepted, so failed steps turn too.
    """
    at, step, value = start, direction(start), _on_host(start.value)
    values, length, failures = [value.mean()], np.ones_like(value), np.zeros_like(value)
    while True:
        slope, stuck = _on_host(dot(step, at.gradient)), failures >= BACKTRACKS
        fall = np.where(stuck, 0, slope).mean() / -2
        stalled = len(values) > patience and values[-1 - patience] - values[-1] <= patience * tolerance
        done = fall <= tolerance / 100 or (fall <= tolerance and stalled)
        if done or len(values) > iterations:
            # Near a minimum, rounding can hide a few tolerances from the line search.
            converged = bool(done and slope.mean() / -2 <= 10 * tolerance)
            return Outcome(
                at, converged, step * step.new_tensor(length * (slope / -2 < 4 * tolerance) * ~stuck)[:, None]
            )
        trial = objective(torch.addcmul(at.point, step.new_tensor(length[:, None]), step))
        rise = _on_host(trial.value) - value
        better = (rise <= ARMIJO * length * slope) & np.isfinite(_on_host(trial.gradient.sum(1)))
        with np.errstate(all="ignore"):
            vertex = np.fmin(np.fmax(-slope * length / (2 * (rise - slope * length)), 0.1), 0.5)
        length = np.where(better | (failures == 0) if redirect else better, 1.0, length * vertex)
        failures, accepted = (failures + 1) * ~better, torch.from_numpy(better).to(step.device)
        if redirect:
            step = redirect(trial, accepted)
        if better.any():
            at = trial if better.all() else _merged(accepted, trial, at)
            step, value = step if redirect else direction(at), _on_host(at.value)
            values.append(value.mean())
            if report:
                report(at)


def _on_host(numbers: Float[Tensor, " n"]) -> NDArray[np.float64]:
    """The line search's few numbers steer the loop, so they are kept in NumPy."""
    return numbers.detach().cpu().numpy().astype(float)


def _merged(chosen: Tensor, new: Evaluation, old: Evaluation) -> Evaluation:
    rows = chosen[:, None]
    return Evaluation(
        torch.where(rows, new.point, old.point),
        torch.where(chosen, new.value, old.value),
        torch.where(rows, new.gradient, old.gradient),
    )
