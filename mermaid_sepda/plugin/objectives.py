"""What mermaid's optimizers need of an energy: its value, and coordinates in which their steps make headway."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from .inputs import rescaled
from .start import Start

Draw = Callable[[Tensor], Tensor]
"""From sources `[n, channels, *grid]` to the model's images at its current parameters."""


class Point(NamedTuple):
    """The amplitudes and the momentum, in the core's units."""

    amplitudes: Tensor
    momentum: Float[Tensor, "d *grid"]


@dataclass(frozen=True)
class Coordinates:
    """For one part of a `Point`. They are zero where a round starts, and the energy's Hessian in them is about 1.

    That part has converged once a Newton step would gain less than `tolerance`.
    """

    shape: tuple[int, ...]
    value: Callable[[Tensor], Tensor]
    tolerance: float


@dataclass(frozen=True)
class Round:
    """One fixed `energy` of a point, mermaid's similarity and its norm of the momentum.

    Without coordinates for it, the momentum stays as it is. Unless this round is the last, `next` gives the one that
    starts where it ends.
    """

    objective: "Objective"
    energy: Callable[[Point, Tensor, Tensor], Tensor]
    amplitudes: Coordinates
    momentum: Coordinates | None
    next: Callable[[Point], "Round"] | None = None


class Objective(ABC):
    """On one of mermaid's scales, whose `template` stands in for the source: smoothed as `target` is, or estimated."""

    def __init__(self, start: Start, shape: tuple[int, ...]) -> None:
        self.start, self.target = start, rescaled(start.target, shape)
        self.template = None if start.inputs.paired else rescaled(start.template, shape)
        self.mask = None if start.mask is None else rescaled(start.mask, shape).clamp(0, 1)

    @abstractmethod
    def first_round(self, point: Point) -> Round:
        """That which starts at `point`."""

    @abstractmethod
    def images(self, draw: Draw, sources: Tensor) -> Tensor:
        """What the network gives during a run."""

    def compared(self, mean: Tensor) -> Tensor:
        """The model's mean image as the similarity measure is to see it: equal to the target where that is unknown."""
        return mean if self.mask is None else self.target.lerp(mean, self.mask)

    def too_far(self, point: Point, known: Point) -> bool:
        """Whether a line search should shorten its step from a `known` point without solving for this one."""
        return False

    def arrive(self, point: Point, final: bool) -> bool:
        """Told of the point on which each round ends. True if `images` will change though the parameters do not."""
        return False
