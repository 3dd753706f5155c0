"""What a registration needs of a likelihood: a loss, its gradient and Gauss-Newton weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.fields import squared_length
from ..geometry.pyramid import Level
from .whitening import Whitening


@dataclass(frozen=True)
class Comparison:
    """Sources read through their maps, beside their targets, at the points of `level`.

    `slopes` are the derivatives of `warped` in the map. `weight` is how much each point counts, from 0 to 1.
    """

    level: Level
    warped: Float[Tensor, "n *points"]
    slopes: Float[Tensor, "n d *points"]
    target: Float[Tensor, "n *points"]
    weight: Float[Tensor, "#n *points"]

    @cached_property
    def leverage(self) -> Float[Tensor, "n *points"]:
        """How much each point says about the map: its squared slope, weighted."""
        return squared_length(self.slopes, 1).mul_(self.weight)


@dataclass(frozen=True)
class Misfit:
    """Each image's negative log likelihood in nats, and its first two derivatives in the warped intensities.

    The second is taken as diag(`weights`). Where the noise is correlated it is S F^2 S, with S = diag(sqrt(`weights`))
    and F the `whitening` filter.
    """

    loss: Float[Tensor, " n"]
    gradient: Float[Tensor, "n *points"]
    weights: Float[Tensor, "#n *points"]
    whitening: Whitening | None = None

    def whiten(self, fields: Tensor) -> Tensor:
        return fields if self.whitening is None else self.whitening(fields)

    @cached_property
    def residual(self) -> Float[Tensor, "n *points"]:
        """The standardised residual r of the least-squares problem with the same derivatives: gradient = S F r."""
        scaled = torch.where(self.weights > 0, self.gradient * self.weights.rsqrt(), 0)
        return scaled if self.whitening is None else self.whitening.undo(scaled)


class Likelihood(ABC):
    """The law of a target given its warped source. Both have mean 0 and standard deviation 1 at full resolution.

    Instances do not change: `fitted` gives a new one. It is called at each pyramid level before any other method.
    """

    across_contrasts = False
    """Whether the images differ in contrast, so that a correlated residual is no sign of deformation left to fit."""

    @abstractmethod
    def __call__(self, at: Comparison) -> Misfit: ...

    def fitted(self, at: Comparison, degrees: float) -> Self:
        """With hyperparameters that suit these residuals, after a fit with `degrees` effective degrees of freedom."""
        return self

    def excess(self, at: Comparison) -> Float[Tensor, " n"]:
        """Each image's squared residual over the expected one, where it has edges."""
        squares = self(at).residual.square().mul_(at.leverage).flatten(1).sum(1)
        return squares / at.leverage.flatten(1).sum(1).clamp_min(1e-30)

    def relaxed(self, excess: Float[Tensor, " n"]) -> Self:
        """Graduated non-convexity: a more convex loss, for residuals that are still `excess` times too large."""
        return self

    def unmatched(self, at: Comparison) -> Float[Tensor, "n *points"]:
        """From 0 to 1: how surely each point shows tissue that has no counterpart."""
        return torch.zeros_like(at.warped)

    @property
    def noise(self) -> tuple[float, float]:
        """The residual's variance, and the number of points over which it is correlated, for the record."""
        return 1.0, 1.0
