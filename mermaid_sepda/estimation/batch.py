"""Registers one batch of subjects. The tasks are pure, so they can run in any thread or on any machine."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from ..registration.likelihood import Comparison, Likelihood
from ..registration.prior import LowRankPrior
from ..registration.problem import Problem
from ..registration.transform import Warp
from ..solvers.descent import minimise
from ..solvers.lbfgs import Lbfgs
from .observations import whitened
from .reference import Hessian, Reference
from .space import Scale

Results = tuple[Tensor, ...]

TOLERANCE = {True: 0.03, False: 0.16}
"""In nats for each degree of freedom, by whether the transform is a flow. A flow's steps foresee a third of what is
left, which is then 0.4 posterior standard deviations. A displacement's Hessian is nearly exact, so a last step takes
it on from 0.6."""
ITERATIONS, RELAXED_ITERATIONS, MEMORY = 25, 5, 6
FIRST_STEP = 0.6
"""Of a flow's Newton step. The Hessian at rest is too soft, so later steps follow the curvature that they meet."""
FAR_OFF, STRAGGLING = 2.0, 3.0
"""Times the expected squared residual: where edges start to count as outlying, and where a subject is left behind."""


@dataclass(frozen=True)
class Sweep:
    """What subjects share who each have a reference of their own."""

    scale: Scale
    likelihood: Likelihood
    prior: LowRankPrior


def solve(
    hessian: Hessian, problem: Problem, start: Float[Tensor, "n size"], roughly: bool = False
) -> tuple[Tensor, Comparison]:
    """The most probable unknowns, and the comparison there.

    Subjects whose residuals are still large first take a few steps under a relaxed loss. The batch stops when it has
    converged on average, so those that are left far behind go on by themselves. `roughly` stops after the relaxed
    steps if those leave no subject behind, which is near enough to start a finer level from.
    """
    likelihood, flows = problem.likelihood, hessian.reference.scale.transform.flows

    def afresh() -> Lbfgs:
        return Lbfgs(hessian.factor.solve, MEMORY, scale=FIRST_STEP if flows else None)

    def descend(on: Problem, point: Tensor, there: tuple[Warp, Comparison], iterations: int) -> Tensor:
        # What the relaxed loss taught speeds a flow up. It would only spoil a displacement's nearly exact Hessian.
        direction = learnt if flows else afresh()
        direction.restart()
        first, tolerance = on.state(point, *there), TOLERANCE[flows] * hessian.degrees
        outcome = minimise(on, first, direction, tolerance, iterations, redirect=direction.redirect)
        found: Tensor = outcome.at.point + outcome.step
        return found

    at, learnt = problem.compare(start), afresh()
    if (excess := likelihood.excess(at[1])).clamp_min(1).mean() > FAR_OFF:
        start = descend(replace(problem, likelihood=likelihood.relaxed(excess)), start, at, RELAXED_ITERATIONS)
        at = problem.compare(start)
        if roughly and likelihood.excess(at[1]).max() < STRAGGLING:
            return start, at[1]
    found = descend(problem, start, at, ITERATIONS)
    excess = likelihood.excess(comparison := problem.compare(found)[1])
    behind = excess > STRAGGLING * excess.median().clamp_min(1)
    if len(problem.images.source.coefficients) == 1 and behind.any():
        again, few, learnt = found[behind], problem.rows(behind), afresh()
        for loss in (likelihood.relaxed(excess[behind]), likelihood):
            again = descend(replace(few, likelihood=loss), again, few.compare(again), ITERATIONS)
        found[behind] = again
        comparison = problem.compare(found)[1]
    return found, comparison


# The tasks. Each takes what all subjects share, the subjects' own references unless they share one, their unknowns so
# far, and the arguments of `Hessian.problem`. It returns their new unknowns first.


def approach(shared: Sweep | Hessian, own: Tensor | None, start: Tensor, *subjects: Tensor) -> Results:
    hessian, problem = _set_up(shared, own, *subjects)
    return (solve(hessian, problem, start, roughly=True)[0],)


def converge(shared: Sweep | Hessian, own: Tensor | None, start: Tensor, *subjects: Tensor) -> Results:
    """Then the residuals' excess."""
    hessian, problem = _set_up(shared, own, *subjects)
    found, at = solve(hessian, problem, start)
    return found, hessian.likelihood.excess(at)


def expectation(
    shared: Sweep | Hessian, own: Tensor | None, start: Tensor, probes: Tensor, *subjects: Tensor
) -> Results:
    """Then what updates the hyperparameters: the comparison, what is recovered of `probes`, and the degrees."""
    hessian, problem = _set_up(shared, own, *subjects)
    found, at = solve(hessian, problem, start)
    recovered = hessian.recovered(probes) * len(found)
    return found, at.warped, at.slopes, at.target, recovered, found.new_tensor(hessian.degrees)


def linearise(shared: Sweep, own: Tensor, start: Tensor, *subjects: Tensor) -> Results:
    """Then the residuals' excess, and the three tensors of each subject's whitened observations."""
    (hessian, problem), (*_, mean, spread) = _set_up(shared, own, *subjects), subjects
    found, at = solve(hessian, problem, start)
    each = (whitened(hessian, i, found[i : i + 1], mean[i : i + 1], spread[i]) for i in range(len(found)))
    return found, hessian.likelihood.excess(at), *[part for parts in each for part in parts]


def _set_up(shared: Sweep | Hessian, own: Tensor | None, *subjects: Tensor) -> tuple[Hessian, Problem]:
    if isinstance(shared, Hessian):
        return shared, (
            shared if own is None else replace(shared, reference=Reference(shared.reference.scale, own))
        ).problem(*subjects)
    assert own is not None
    _, weight, _, spread = subjects
    hessian = Hessian(Reference(shared.scale, own), shared.likelihood, shared.prior, weight, spread.double())
    return hessian, hessian.problem(*subjects)
