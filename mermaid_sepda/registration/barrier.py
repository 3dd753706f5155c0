"""The penalty that keeps a map from folding at the few places where it would, so that alpha need not rise everywhere.

It is stiffness / 2 * |excess|^2, where the excess is how far the Jacobian determinant at a node, or `SWELLING` over
it, is below `squeeze`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.transport import divergence
from ..geometry.fields import Field
from ..geometry.jacobian import stretch, stretch_gradient
from ..geometry.separable import partials, transposed

SWELLING = 3.0
"""Only a squeeze can become a fold, so a swelling is free until it is this many times stronger."""


@dataclass(frozen=True)
class Guard:
    """The barrier's settings. A `squeeze` of 0.3 leaves a threefold loss of volume free."""

    stiffness: float = 0.0
    squeeze: float = 0.3


class Barrier:
    """At a `displacement` on the nodes, which `derivatives` differentiate."""

    def __init__(self, displacement: Tensor, derivatives: Sequence[Field], guard: Guard) -> None:
        self.derivatives, self.squeeze, self.stiffness = derivatives, guard.squeeze, guard.stiffness
        self.slopes = partials(derivatives, displacement)
        self.determinant = stretch(self.slopes)
        least, most = map(float, self.determinant.aminmax())
        self.active = least < self.squeeze or most * self.squeeze > SWELLING

    @property
    def energy(self) -> float:
        return float(self._excess.square().sum()) * self.stiffness / 2 if self.active else 0.0

    def gradient(self) -> Float[Tensor, "d *nodes"] | None:
        """In the displacement; None stands for zero."""
        return self._pulled(self._excess) if self.active else None

    def curvature(self, change: Float[Tensor, "d *nodes"]) -> Float[Tensor, "d *nodes"] | None:
        """The Gauss-Newton Hessian times a change of the displacement."""
        if not self.active:
            return None
        return self._pulled((torch.stack(partials(self.derivatives, change)) * self._leverage).sum((0, 1)))

    def _pulled(self, excess: Tensor) -> Tensor:
        return divergence((self._leverage * excess).unbind(), transposed(self.derivatives)).mul_(self.stiffness)

    @cached_property
    def _excess(self) -> Tensor:
        return (self.squeeze - torch.minimum(self.determinant, SWELLING / self.determinant.clamp_min(1))).relu()

    @cached_property
    def _leverage(self) -> Float[Tensor, "d d *nodes"]:
        """The derivative of the excess in each slope."""
        of_determinant = torch.where(self.determinant > 1, SWELLING * self.determinant**-2, -1.0) * (self._excess > 0)
        return torch.stack(stretch_gradient(self.slopes)) * of_determinant
