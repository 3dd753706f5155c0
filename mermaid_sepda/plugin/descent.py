"""Runs one of mermaid's single-scale optimizers through the rounds of an objective.

mermaid's loop, its optimizer and its settings take the steps, but in each round's coordinates: in the momentum itself
the curvatures span ten orders of magnitude. The run ends on the best parameters that it met, with the image and the
energies of those, and a non-finite energy is an error.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import ConvergenceError
from .objectives import Coordinates, Objective, Point, Round

CURVATURE = 10.0
"""For optimizers without a line search. At mermaid's rate of 0.01, Adam then moves an amplitude by 1% a step, and sgd
takes a tenth of a Newton step."""
SGD_STEP = 0.1
"""The curvature is lowered, down to 1, to keep sgd's steps to this share of a Newton step. With mermaid's momentum they
are stable up to 1.35, and single directions are five times as stiff as the rest."""
ROUND_ITERATIONS, ROUND_LEFT = 20, 0.05
"""A round that is not the last only brings the next within reach. It ends after so many iterations, or once this share
is left of what it had to gain."""
UNSTABLE = 2.0
"""Under sgd it also ends if the energy rises and that gain grows so much: the curvature has outgrown its steps."""


class RoundState:
    """A round under way: each free parameter's coordinates `z`, and an optimizer like mermaid's that moves them."""

    def __init__(self, optimizer: Any, begin: Callable[[Point], Round]) -> None:
        self.origin: Point = optimizer.model.point
        self.round = begin(self.origin)
        self.is_last = self.round.next is None
        net, pattern = optimizer.model, optimizer.optimizer_instance
        parts = {"noise": self.round.amplitudes, "m": self.round.momentum}
        self.coordinates: dict[str, Coordinates] = {
            k: x for k, x in parts.items() if x and getattr(net, k).requires_grad
        }
        self.z = {
            name: self.origin.momentum.new_zeros(x.shape, requires_grad=True) for name, x in self.coordinates.items()
        }
        own = {id(getattr(net, name)): z for name, z in self.z.items()}
        groups = [x | {"params": [own[id(p)] for p in x["params"] if id(p) in own]} for x in pattern.param_groups]
        self.optimizer = type(pattern)(groups, **(optimizer.optimizer_params if optimizer.optimizer else {}))
        self.searches = pattern.defaults.get("line_search_fn") is not None
        self.gain = _curvature(pattern) ** 0.5
        self.iterations, self.first_gain = 0, math.nan

    def point(self) -> Point:
        values = {name: self.coordinates[name].value(z * self.gain) for name, z in self.z.items()}
        return Point(values.get("noise", self.origin.amplitudes), values.get("m", self.origin.momentum))

    def position(self) -> list[Tensor]:
        return [z.detach().clone() for z in self.z.values()]

    @torch.no_grad()
    def move_to(self, position: list[Tensor]) -> None:
        for z, value in zip(self.z.values(), position, strict=True):
            z.copy_(value)


def _curvature(optimizer: torch.optim.Optimizer) -> float:
    if isinstance(optimizer, torch.optim.SGD):
        rate = max(group["lr"] for group in optimizer.param_groups)
        return CURVATURE if rate * CURVATURE <= SGD_STEP else max(1.0, SGD_STEP / rate)
    return 1.0 if "line_search_fn" in optimizer.defaults else CURVATURE


class Closure:
    """Stands in for mermaid's, with the gradient in a round's coordinates. It remembers the last and best point."""

    def __init__(self, optimizer: Any, state: RoundState) -> None:
        self.optimizer, self.state, self.evaluate = optimizer, state, optimizer._closure
        self.last: list[Tensor] = []
        self.best: tuple[float, list[Tensor], Point] | None = None
        self.gains: dict[str, float] = {}
        """What a Newton step from the last point would gain in each parameter."""
        # L-BFGS would learn a false curvature from clipped gradients.
        kinds = [] if "line_search_fn" in state.optimizer.defaults else ["shared", "individual"]
        self.limits = {
            x: getattr(optimizer, f"clip_{x}_gradient_value") for x in kinds if getattr(optimizer, f"clip_{x}_gradient")
        }

    def __call__(self) -> Tensor:
        """`lbfgs_ls` asks three times at each point."""
        energy: Tensor = self.optimizer.rec_energy
        if self.last and all(map(torch.equal, self.state.z.values(), self.last)):
            return energy
        self.last = []
        try:
            energy = self._checked()
        except ConvergenceError:
            if not (self.best and self.state.searches):
                raise
            return torch.full_like(energy, math.inf)  # the line search will try a shorter step
        self.last = self.state.position()
        if self.best is None or energy.item() < self.best[0]:
            self.best = energy.item(), self.last, self.optimizer.model.point
        return energy

    @property
    def is_uphill(self) -> bool:
        return self.best is not None and self.last is not self.best[1]

    @property
    def converged(self) -> bool:
        return all(gain < self.state.coordinates[name].tolerance for name, gain in self.gains.items())

    def _checked(self) -> Tensor:
        state, net, point = self.state, self.optimizer.model, self.state.point()
        diverged = ConvergenceError("The energy became NaN or infinite: lower the learning rate, or use lbfgs_ls.")
        if not all(x.isfinite().all() for x in point):
            raise diverged
        if self.best and state.searches and state.round.objective.too_far(point, self.best[2]):
            raise ConvergenceError("The step is too long.")
        values = net.move_to(point)
        with overridden(net, round=state.round):
            energy: Tensor = self.evaluate()
        torch.autograd.backward([values[name] for name in state.z], [getattr(net, name).grad for name in state.z])
        self.gains = {
            name: float(z.grad.square().sum()) / (2 * state.gain**2)
            for name, z in state.z.items()
            if z.grad is not None
        }
        if not math.isfinite(energy.item() + sum(self.gains.values())):
            raise diverged
        shared = net.get_shared_registration_parameters()
        for name, z in state.z.items():  # each by itself, or steep amplitudes would halt the momentum
            if limit := self.limits.get("shared" if name in shared else "individual"):
                torch.nn.utils.clip_grad_norm_(z, limit)
        return energy


class Descent:
    """It goes on where it stopped, as batches need. With `eager`, it stops as soon as it has converged."""

    def __init__(self, optimizer: Any, objective: Objective, eager: bool) -> None:
        self.objective, self.eager, self.state = objective, eager, RoundState(optimizer, objective.first_round)

    def run(self, optimizer: Any, loop: Callable[[], object]) -> None:
        """Takes up to the optimizer's number of iterations in all, by calls of mermaid's `loop`."""
        done = 0
        while True:
            taken, ended = self._advance(optimizer, loop, done)
            done += taken
            if self.state.round.next is None or not ended:
                return
            self.state = RoundState(optimizer, self.state.round.next)

    def _advance(self, optimizer: Any, loop: Callable[[], object], done: int) -> tuple[int, bool]:
        """The iterations taken in the current round, after `done` in others, and whether it has ended."""
        state, closure, analysis = self.state, Closure(optimizer, self.state), optimizer.analysis
        before, allowed = state.iterations, optimizer.nrOfIterations - done

        def has_ended() -> bool:
            if state.is_last:
                return self.eager and closure.converged
            enough = max(ROUND_LEFT * state.first_gain, state.coordinates["m"].tolerance)
            is_unstable = closure.gains["m"] > UNSTABLE * state.first_gain and closure.is_uphill
            is_unstable &= isinstance(state.optimizer, torch.optim.SGD)
            return state.iterations >= ROUND_ITERATIONS or closure.gains["m"] < enough or is_unstable

        def after_step(*args: Any, force_visualization: bool = False) -> tuple[bool, bool]:
            state.iterations += not force_visualization
            with overridden(optimizer, iter_count=done + state.iterations - before - 1):
                reached, shown = analysis(*args, force_visualization=force_visualization)
            return (reached and state.is_last) or has_ended(), shown

        if optimizer._use_external_scheduler:
            for own, pattern in zip(
                state.optimizer.param_groups, optimizer.optimizer_instance.param_groups, strict=True
            ):
                own["lr"] = pattern["lr"]
        unclipped = {"clip_shared_gradient": False, "clip_individual_gradient": False}
        with overridden(
            optimizer,
            _closure=closure,
            analysis=after_step,
            optimizer_instance=state.optimizer,
            scheduler=None,
            **unclipped,
        ):
            closure()
            state.first_gain = state.first_gain if state.iterations else closure.gains.get("m", 0.0)
            with overridden(optimizer, nrOfIterations=0 if has_ended() else allowed):
                loop()
            taken = state.iterations - before
            ended = taken < allowed or has_ended()
            self._settle(closure, final=state.is_last or not ended)
        if allowed and not done + taken and state.is_last:
            report(optimizer)
        return taken, ended

    def _settle(self, closure: Closure, final: bool) -> None:
        """Weighs the last update too, and leaves the model at the best point. The round itself stays where it is."""
        closure()
        assert closure.best is not None
        reached = self.state.position()
        self.state.move_to(closure.best[1])
        if self.objective.arrive(closure.best[2], final):
            closure.last = []
        closure()
        self.state.move_to(reached)


def report(optimizer: Any) -> None:
    """Has mermaid record and show the last evaluation, as it does after an iteration."""
    names = "energy", "similarityEnergy", "regEnergy", "opt_par_loss_energy", "IWarped"
    custom = "custom_optimizer_output_string", "custom_optimizer_output_values"
    optimizer.analysis(*(getattr(optimizer, f"rec_{name}") for name in (*names, *custom)))


@contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes or methods for a while."""
    own = {name: vars(owner)[name] for name in attributes.keys() & vars(owner).keys()}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)
