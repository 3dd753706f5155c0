"""Two preconditioned descent methods with one line search: limited-memory BFGS and Gauss-Newton-Krylov."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .energy import Energy, State
from .hessian import Hessian
from .preconditioner import Preconditioner

ARMIJO = 1e-4
BACKTRACKS = 10
MEMORY = 20
KRYLOV_PRODUCTS = 25


class Direction(Protocol):
    """Proposes a step from each of the successive states of one descent."""

    def __init__(self, energy: Energy, precondition: Preconditioner) -> None: ...

    def __call__(self, state: State) -> Tensor: ...


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.vdot(a.flatten(), b.flatten()))


class Lbfgs:
    """The two-loop recursion, with the preconditioner as the first guess at the inverse Hessian."""

    def __init__(self, energy: Energy, precondition: Preconditioner) -> None:
        self.precondition = precondition
        self.pairs: list[tuple[Tensor, Tensor, Tensor, float]] = []
        self.last: tuple[State, Tensor] | None = None

    def __call__(self, state: State) -> Tensor:
        solved = self.precondition(state.gradient)
        if self.last is not None:
            before, solved_before = self.last
            step, change = state.z - before.z, state.gradient - before.gradient
            if (curvature := dot(step, change)) > 0:
                self.pairs = [*self.pairs[1 - MEMORY :], (step, change, solved - solved_before, curvature)]
        self.last = state, solved
        left, shares = state.gradient, []
        for step, change, solved_change, curvature in reversed(self.pairs):
            shares.append(dot(step, left) / curvature)
            left, solved = left.add(change, alpha=-shares[-1]), solved.add(solved_change, alpha=-shares[-1])
        if self.pairs:
            _, change, solved_change, curvature = self.pairs[-1]
            solved = solved * (curvature / max(dot(change, solved_change), 1e-3 * curvature))
        for step, change, _, curvature in self.pairs:
            solved = solved.add(step, alpha=shares.pop() - dot(change, solved) / curvature)
        return -solved


class GaussNewton:
    """Matrix-free preconditioned conjugate gradients, solved more exactly as the gradient falls."""

    def __init__(self, energy: Energy, precondition: Preconditioner) -> None:
        self.energy, self.precondition, self.first = energy, precondition, 0.0

    def __call__(self, state: State) -> Tensor:
        hessian = Hessian(self.energy, state)
        step, left = torch.zeros_like(state.z), -state.gradient
        search = self.precondition(left)
        size = dot(left, search)
        self.first = self.first or size
        enough = size * min(0.1, (size / self.first) ** 0.5) if size > 0 else 0.0
        for _ in range(KRYLOV_PRODUCTS):
            if size <= enough:
                break
            image = hessian.newton(search)
            length = size / dot(search, image)
            step, left = step + length * search, left - length * image
            solved = self.precondition(left)
            size, before = dot(left, solved), size
            search = solved + size / before * search
        return step


SOLVERS: dict[str, type[Direction]] = {"lbfgs": Lbfgs, "gauss_newton": GaussNewton}


def minimise(
    energy: Energy, state: State, solver: str, tolerance: float, iterations: int, report: Callable[[State], None]
) -> tuple[State, bool]:
    """Descends from `state`, and says whether the next step promised less than `tolerance` nats."""
    direction = SOLVERS[solver](energy, Preconditioner(energy, state))
    gained = 0.0
    for _ in range(iterations):
        step = direction(state)
        promised = -dot(step, state.gradient) / 2
        if promised <= tolerance and gained <= 2 * tolerance:
            return state, True
        after = _line_search(energy, state, step, -2 * promised)
        if after is None:  # Near the minimum the energy's rounding hides what is left to gain.
            return state, promised <= 10 * tolerance
        state, gained = after, state.energy - after.energy
        report(state)
    return state, False


def _line_search(energy: Energy, state: State, step: Tensor, slope: float) -> State | None:
    """Backtracks along a parabola until the energy falls by a share of what the slope promises."""
    length = 1.0
    for _ in range(BACKTRACKS):
        trial = energy(state.z + length * step)
        rise = trial.energy - state.energy
        if rise <= ARMIJO * length * slope and trial.gradient.isfinite().all():
            return trial
        best = -slope * length / (2 * (rise - slope * length)) if rise > slope * length else 0.0
        length *= min(0.5, max(0.1, best))
    return None
