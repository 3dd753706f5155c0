"""What a fit minimises, as functions of the amplitudes and of the momentum, for other optimizers to work on.

The drift is fitted to the cohort's mean, and the amplitudes to its scatter with the fields carried by that drift. The
scatter has no say in the drift: minimising the sum jointly raised the drift's error by half on the paper's case.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import drift_of
from ..dynamics.shooting import Geodesic
from ..geometry.basis import Basis
from ..geometry.grid import Grid
from ..geometry.pyramid import Level
from ..registration.preconditioner import Preconditioner
from ..registration.problem import Images, Problem
from ..registration.register import Registration
from ..registration.shooting import Shooting
from .design import carry
from .drift import Stiffened
from .marginal import Parameters
from .mixed import MixedModel

Momentum = Float[Tensor, "d *grid"]
Root = tuple[tuple[int, ...], Callable[[Tensor], Momentum]]
"""The shape of coordinates in which the Hessian is near the identity, and the change of momentum for them."""

COARSEST = 32
"""Cells along the longest side, as in `register`."""
FALLING = 0.75
"""A residual variance that falls to this share may fall further. At a half, some drifts of five voxels were lost."""
LEAST_SCATTER = 0.01
"""In voxels, of the subjects about their drift: what interpolation alone leaves."""
STIFFEST, POWER_STEPS = 5.0, 4
"""The largest curvature under a drift of a few voxels, and the steps of power iteration that find it well enough."""


@dataclass(frozen=True)
class LayoutObjective:
    """The negative log likelihood of the amplitudes, less that of the fit. The nuisance terms stay as fitted."""

    fitted: MixedModel
    best: Parameters
    factors: Tensor | float
    """What the most likely variances were multiplied by, to calibrate them or to correct their bias."""
    system: Model
    basis: Basis
    times: Tensor
    other: MixedModel | None = None
    """In place of the `fitted` one, for another drift."""

    def __call__(self, amplitudes: Tensor) -> Tensor:
        variances = amplitudes.to(self.best.fields).flatten().square() / self.factors
        return ((self.other or self.fitted)(self.best._replace(fields=variances)) - self._least).to(amplitudes)

    def under(self, momentum: Momentum) -> Self:
        """With the fields carried by this drift."""
        carried, design = (
            carry(replace(self.system, momentum=drift_of(momentum)), self.basis, self.times),
            self.fitted.design,
        )
        return replace(self, other=MixedModel(self.fitted.groups, carried.design(design.structure, design.pose)))

    @cached_property
    def _least(self) -> Tensor:
        return self.fitted(self.best)


class DriftObjective(ABC):
    """A differentiable function of the momentum, less its least value.

    Sampling error alone puts the true momentum at about `chance`.
    """

    chance: float

    @abstractmethod
    def __call__(self, momentum: Momentum) -> Tensor: ...

    @abstractmethod
    def root(self, momentum: Momentum) -> Root:
        """Of the inverse Hessian there."""

    @abstractmethod
    def approach(self, momentum: Momentum, earlier: Self | None) -> Self | None:
        """What to minimise next, on the way from afar, if the `earlier` one has led to `momentum`. None once near."""


@dataclass(frozen=True)
class TemplateMatch(DriftObjective):
    """The negative log posterior of registering the template to the cohort's own, for each effective degree of freedom.

    The prior and the images' noise stay as fitted.
    """

    problem: Problem
    sd: Tensor
    degrees: float
    least: float
    grid: Grid
    images: tuple[Tensor, Tensor, Tensor | None]
    """The template, the cohort's own, and where that is known."""
    chance: float = 0.5
    resolution: float = math.inf

    @classmethod
    def of(cls, match: Registration, known: Tensor | None) -> Self:
        stage, images = match.stage, (torch.as_tensor(match.source), torch.as_tensor(match.target), known)
        return cls(stage.state.problem, stage.sd, max(1, stage.degrees), float(stage.state.value), match.grid, images)

    def __call__(self, momentum: Momentum) -> Tensor:
        unknowns = self._unknowns(momentum)
        at = self.problem(unknowns.detach())
        slope = (at.gradient * (unknowns - unknowns.detach())).sum()  # zero, with the problem's own gradient
        return ((at.value[0] - self.least).to(slope) + slope) / self.degrees

    def root(self, momentum: Momentum) -> Root:
        """That of the `Preconditioner`, which holds at half time and is carried back along the geodesic.

        It misjudges a strong drift, so it is shortened until no direction is stiffer than `STIFFEST`.
        """
        shooting, unknowns = self._shooting, self._unknowns(momentum)
        precondition = Preconditioner(state := self.problem(unknowns), self.sd)
        direction, stiffness = precondition(state.gradient), 1.0
        for _ in range(POWER_STEPS):
            direction = precondition(state.curvature(direction / direction.norm().clamp_min(1e-30)))
            stiffness = float(direction.norm())
        factor, gain = precondition.whitened, self.sd * (self.degrees / max(1, stiffness / STIFFEST)) ** 0.5
        back = Geodesic(shooting.band, shooting.steps, shooting.geodesic(unknowns).halfway / -2, mapped=False)

        def change(white: Tensor) -> Momentum:
            initial = _Tangent.apply(shooting.momentum(factor.draws(white) * gain), back)
            return shooting.momentum(self._unknowns(initial), self.grid.shape)

        return (1, len(gain)), change

    def approach(self, momentum: Momentum, earlier: Self | None) -> Self | None:
        """Coarse to fine, with the noise that the residual suggests. A level is repeated while that keeps falling."""
        again = self._on_level(COARSEST if earlier is None else earlier.resolution, momentum)
        if earlier is None or again.problem.likelihood.noise[0] < FALLING * earlier.problem.likelihood.noise[0]:
            return again
        is_finest = again.problem.images.level.shape == self.grid.shape
        return None if is_finest else self._on_level(2 * again.resolution, momentum)

    def _on_level(self, resolution: float, momentum: Momentum) -> Self:
        level, known = Level.tiling(self.grid, resolution), self.images[2]
        source, target = (((x - x.mean()) / x.std())[None] for x in self.images[:2] if x is not None)
        images = Images.at(level, source, target, None if known is None else known[None].to(source))
        problem = replace(self.problem, images=images, transform=self._shooting.at(level.axes))
        problem = replace(
            problem, likelihood=problem.likelihood.fitted(problem.compare(self._unknowns(momentum))[1], 0)
        )
        return replace(self, problem=problem, least=0.0, resolution=resolution)

    @property
    def _shooting(self) -> Shooting:
        assert isinstance(self.problem.transform, Shooting)
        return self.problem.transform

    def _unknowns(self, momentum: Momentum) -> Tensor:
        return self._shooting.synthesis.coefficients(momentum.to(self.sd)).reshape(1, -1)


class _Tangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, change: Tensor, geodesic: Geodesic) -> Tensor:
        ctx.geodesic = geodesic
        return geodesic.tangent(change.detach())

    @staticmethod
    def backward(ctx: Any, forces: Tensor) -> tuple[Tensor, None]:
        return ctx.geodesic.adjoint(forces.detach()), None


@dataclass(frozen=True)
class MeanChange(DriftObjective):
    """The misfit of the drift over `time` to the subjects' mean change, in units of one subject's `variance`."""

    problem: Stiffened
    fitted: Momentum
    time: float
    variance: float
    chance: float

    @classmethod
    def of(cls, problem: Stiffened, fitted: Momentum, time: float, variance: float, count: int) -> Self:
        """For `count` subjects."""
        least = (LEAST_SCATTER * min(problem.band.grid.step)) ** 2
        return cls(problem, fitted, time, max(variance, least), 1 / (2 * count))

    def __call__(self, momentum: Momentum) -> Tensor:
        return (self._misfit(momentum) - self._least) / self.variance

    def root(self, momentum: Momentum) -> Root:
        band, gain = self.problem.band, self.variance**0.5 / self.time
        return (band.grid.dim, *band.nodes), lambda white: band.prolong(self.problem.root(white * gain))

    def approach(self, momentum: Momentum, earlier: Self | None) -> Self | None:
        """A misfit of displacements has no wrong minima, so one round comes near."""
        return self if earlier is None else None

    def _misfit(self, momentum: Momentum) -> Tensor:
        return self.problem(self.problem.band.restrict(momentum * self.time))

    @cached_property
    def _least(self) -> Tensor:
        return self._misfit(self.fitted)
