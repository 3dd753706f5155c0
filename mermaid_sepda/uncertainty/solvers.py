"""Two preconditioned descent methods with one line search: limited-memory BFGS and Gauss-Newton-Krylov."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .energy import Energy, State
from .hessian import Hessian
from .pair import Residual
from .preconditioner import Preconditioner

ARMIJO = 1e-4
BACKTRACKS = 10
MEMORY, KEPT = 60, 8  # pairs of vectors, and those of them that go on to the next energy
PATIENCE = 2
KRYLOV_PRODUCTS = 25


class Solver(Protocol):
    """Proposes steps. One solver serves a run of energies that differ only in their weights and their defect."""

    def begin(self, energy: Energy, precondition: Preconditioner) -> None: ...

    def step(self, state: State) -> Tensor: ...


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.vdot(a.flatten(), b.flatten()))


class Lbfgs:
    """The compact form of Byrd, Nocedal and Schnabel, with the preconditioner as the first inverse Hessian.

    The curvature it has learnt of the images is kept when the noise or the prior changes.
    """

    def __init__(self) -> None:
        self.energy: Energy | None = None
        self.scale = 1.0

    def begin(self, energy: Energy, precondition: Preconditioner) -> None:
        dim = energy.pair.grid.dim
        if self.energy is None:
            self.steps = self.changes = energy.sd.new_zeros(0, dim * len(energy.sd), dtype=torch.float64)
        else:
            wider = (energy.sd / self.energy.sd).nan_to_num(1.0).repeat(dim)
            data = (self.changes - self.steps) * wider * (energy.worth / self.energy.worth)
            steps = self.steps / wider
            convex = (steps * (data + steps)).sum(1) > 0
            self.steps, self.changes = steps[convex][-KEPT:], (data + steps)[convex][-KEPT:]
        self.energy, self.precondition = energy, precondition
        self.last: tuple[Tensor, Tensor, Tensor] | None = None
        self.solved = self.changes
        if len(self.changes):
            self.solved = precondition(self.changes.view(-1, dim, len(energy.sd)).to(energy.sd)).flatten(1).double()

    def step(self, state: State) -> Tensor:
        z, gradient, solved = (
            x.view(1, -1).double() for x in (state.z, state.gradient, self.precondition(state.gradient))
        )
        if self.last is not None:
            step, change, solved_change = z - self.last[0], gradient - self.last[1], solved - self.last[2]
            if (curvature := dot(step, change)) > 0:
                self.scale = curvature / dot(change, solved_change)
                self.steps = torch.cat([self.steps[1 - MEMORY :], step])
                self.changes = torch.cat([self.changes[1 - MEMORY :], change])
                self.solved = torch.cat([self.solved[1 - MEMORY :], solved_change])
        self.last = z, gradient, solved
        curvatures = self.steps @ self.changes.mT
        shares = torch.linalg.solve_triangular(curvatures, self.steps @ gradient.mT, upper=True)
        first = torch.addmm(solved.mT, self.solved.mT, shares, beta=self.scale, alpha=-self.scale)
        missed = torch.addmm(curvatures.diagonal()[:, None] * shares, self.changes, first, alpha=-1)
        total = torch.addmm(first, self.steps.mT, torch.linalg.solve_triangular(curvatures.mT, missed, upper=False))
        return -total.view_as(state.z).to(state.z)


class GaussNewton:
    """Matrix-free preconditioned conjugate gradients, solved more exactly as the gradient falls."""

    def begin(self, energy: Energy, precondition: Preconditioner) -> None:
        self.energy, self.precondition, self.first = energy, precondition, 0.0

    def step(self, state: State) -> Tensor:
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


SOLVERS: dict[str, type[Solver]] = {"lbfgs": Lbfgs, "gauss_newton": GaussNewton}


def minimise(
    energy: Energy, state: State, solver: Solver, tolerance: float, iterations: int, report: Callable[[Residual], None]
) -> tuple[State, bool]:
    """Descends with a solver that has begun, and says whether the next step promised under `tolerance` nats."""
    energies = [state.energy]
    for _ in range(iterations):
        step = solver.step(state)
        promised = -dot(step, state.gradient) / 2
        if promised <= 1e-2 * tolerance or (promised <= tolerance and _stalled(energies, tolerance)):
            return state, True
        after = _line_search(energy, state, step, -2 * promised)
        if after is None:  # Near the minimum the energy's rounding hides what is left to gain.
            return state, promised <= 10 * tolerance
        state = after
        energies.append(state.energy)
        report(state.residual)
    return state, False


def _stalled(energies: list[float], tolerance: float) -> bool:
    return len(energies) > PATIENCE and energies[-1 - PATIENCE] - energies[-1] <= PATIENCE * tolerance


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
