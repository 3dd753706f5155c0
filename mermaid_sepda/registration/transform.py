"""What a registration needs of a transform: points for given unknowns, and products with their derivative."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor


class Warp(ABC):
    """A transform at one batch of unknowns. `points` are where the compared points lie in the source, in units.

    A warp of a single row also takes any number of rows in `jvp` and `vjp`.
    """

    points: Float[Tensor, "n d *points"]
    penalty: Tensor | float = 0.0
    """In nats, for a transform that guards against folds."""

    @abstractmethod
    def jvp(self, changes: Float[Tensor, "n size"]) -> Float[Tensor, "n d *points"]:
        """From changes of the unknowns to those of the points."""

    @abstractmethod
    def vjp(self, forces: Float[Tensor, "n d *points"]) -> Float[Tensor, "n size"]:
        """The adjoint of `jvp`."""

    def gradient(self, forces: Tensor) -> Tensor:
        """`vjp`, plus the gradient of the penalty."""
        return self.vjp(forces)

    def curvature(self, changes: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        """J^T weigh(J changes), plus the penalty's Gauss-Newton product."""
        return self.vjp(weigh(self.jvp(changes)))


class Transform(ABC):
    """A family of maps with `size` unknowns, read at the points of one pyramid level."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def __call__(self, unknowns: Float[Tensor, "n size"]) -> Warp: ...
