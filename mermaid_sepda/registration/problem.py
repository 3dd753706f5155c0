"""The negative log posterior of a batch of registrations, in nats:

    E(x) = -log p(target | source(map(x))) + (x - mean)^T C^-1 (x - mean) / 2 + the transform's penalty.

The transform gives the map, the likelihood p, and the prior C.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.pyramid import Level
from ..geometry.spline import Spline
from ..solvers.descent import Evaluation, dot
from .likelihood import Comparison, Likelihood, Misfit
from .prior import Prior
from .shading import Shading
from .transform import Transform, Warp

WORTH_THINNING = 0.35
"""A sample that keeps more of the points saves less time than its extra solve costs."""


@dataclass(frozen=True)
class Images:
    """At one `level`: one source for all targets or one for each, and how much each of the targets' points counts."""

    level: Level
    source: Spline
    target: Float[Tensor, "n *points"]
    weight: Float[Tensor, "#n *points"]

    @classmethod
    def at(cls, level: Level, sources: Tensor, targets: Tensor, known: Tensor | None = None) -> Self:
        """From images `[n, *grid]`. Only the targets' `known` voxels count."""
        return cls(level, level.spline(sources), *level.observe(targets, known))

    @cached_property
    def count(self) -> float:
        """The number of points that count in each image."""
        return float(self.weight.sum()) / len(self.weight)

    def thinned(self, points: float) -> Self:
        """Compared at only about so many points, if there are many more."""
        if points > WORTH_THINNING * self.count:
            return self
        level, index = self.level.thinned(points / self.count)
        target, weight = (torch.stack([image[index] for image in x]) for x in (self.target, self.weight))
        thin = replace(self, level=level, target=target, weight=weight)
        return thin if thin.count > points / 2 else self

    def compare(self, points: Float[Tensor, "n d *points"]) -> Comparison:
        return Comparison(self.level, *self.source.value_and_gradient(points), self.target, self.weight)


@dataclass(frozen=True)
class State(Evaluation):
    """Everything that one evaluation of a `problem` found."""

    problem: "Problem"
    warp: Warp
    comparison: Comparison
    misfit: Misfit

    @cached_property
    def slopes(self) -> Float[Tensor, "n d *points"]:
        """The derivative of the standardised residual in the map, before whitening."""
        return self.comparison.slopes * self.misfit.weights.sqrt()[:, None]

    def curvature(self, changes: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """The product with the Gauss-Newton Hessian of a problem without shading."""

        def weigh(moves: Tensor) -> Tensor:
            return self.slopes * self.misfit.whiten(self.misfit.whiten((moves * self.slopes).sum(1)))[:, None]

        return self.warp.curvature(changes, weigh) + self.problem.prior.precision(changes)


@dataclass(frozen=True)
class Problem:
    """The unknowns are the transform's, followed by those of any `shading`.

    Row i has the prior `mean` `[n, size]`, and `spread` `[n, 1]` times the prior's covariance.
    """

    images: Images
    transform: Transform
    likelihood: Likelihood
    prior: Prior
    mean: Tensor | float = 0.0
    spread: Tensor | float = 1.0
    shading: Shading | None = None

    def __call__(self, unknowns: Float[Tensor, "n unknowns"]) -> State:
        return self.state(unknowns, *self.compare(unknowns))

    def rows(self, chosen: Tensor) -> Self:
        """For some of the targets of one source."""

        def some(x: Any) -> Any:
            return x[chosen] if isinstance(x, Tensor) and len(x) == len(self.images.target) else x

        images = replace(self.images, target=some(self.images.target), weight=some(self.images.weight))
        return replace(self, images=images, mean=some(self.mean), spread=some(self.spread))

    def compare(self, unknowns: Tensor) -> tuple[Warp, Comparison]:
        warp = self.transform(unknowns[:, : self.transform.size])
        at = self.images.compare(warp.points)
        return warp, at if self.shading is None else self.shading(unknowns[:, self.transform.size :], at)

    def state(self, unknowns: Tensor, warp: Warp, at: Comparison) -> State:
        """At `unknowns`, for which `compare` has been called."""
        misfit, size = self.likelihood(at), self.transform.size
        offsets = unknowns[:, :size] - self.mean
        pull = self.prior.precision(offsets) / self.spread
        gradient = warp.gradient(at.slopes * misfit.gradient[:, None]).add_(pull)
        value = misfit.loss + dot(offsets, pull) / 2 + warp.penalty
        if self.shading is not None:
            cost, slope = self.shading.energy(unknowns[:, size:], at, misfit)
            value, gradient = value + cost, torch.cat([gradient, slope], 1)
        return State(unknowns, value, gradient, self, warp, at, misfit)
