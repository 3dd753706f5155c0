"""A smooth gain and a constant offset, as unknowns beside a transform's: image = (1 + gain) * source + offset."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.basis import Basis
from ..geometry.pyramid import Box, Level
from .likelihood import Comparison, Misfit

KNOTS = {2: 6, 3: 4}
"""Along each axis. A scanner's bias field has about two waves across the body."""
GAIN_SD = 0.1
"""Of the bias field at a point. The overall gain has ten times its share of this variance."""


@dataclass(frozen=True)
class Shaded(Comparison):
    """`plain` is the warped source before its gain and offset."""

    plain: Float[Tensor, "n *points"]


class Shading:
    """Over `box`, at the points of `level`. The source's dark level must be zero. The offset is the last unknown."""

    def __init__(self, level: Level, box: Box, like: Tensor) -> None:
        self.basis = Basis(level.grid, box, [KNOTS[level.grid.dim]] * level.grid.dim, like)
        self.matrices, self.size = self.basis.at(level.axes), len(self.basis) + 1

    @cached_property
    def precision(self) -> Float[Tensor, " size"]:
        """Of the unknowns' independent Gaussian priors."""
        variance = GAIN_SD**2 * math.prod(self.basis.knots) / len(self.basis)
        return 1 / self.basis.like.new_tensor([10 * variance, *[variance] * (self.size - 2), 1.0])

    def fields(self, unknowns: Float[Tensor, "n size"], matrices: list[Tensor]) -> tuple[Tensor, Tensor]:
        """1 + gain where `matrices` read the basis, and the offset."""
        gain, offset = unknowns.split([self.size - 1, 1], 1)
        return self.basis.evaluate(gain, matrices).add_(1), offset.view(-1, *[1] * len(matrices))

    def __call__(self, unknowns: Float[Tensor, "n size"], at: Comparison) -> Shaded:
        gain, offset = self.fields(unknowns, self.matrices)
        warped = torch.addcmul(offset, gain, at.warped)
        return Shaded(at.level, warped, at.slopes.mul_(gain[:, None]), at.target, at.weight, at.warped)

    def energy(self, unknowns: Tensor, at: Comparison, misfit: Misfit) -> tuple[Tensor, Float[Tensor, "n size"]]:
        """The negative log prior, and the gradient of that and of the misfit."""
        assert isinstance(at, Shaded)
        gain = self.basis.adjoint(at.plain * misfit.gradient, self.matrices)
        pull = unknowns * self.precision
        gradient = torch.cat([gain, misfit.gradient.flatten(1).sum(1, keepdim=True)], 1).add_(pull)
        return (pull * unknowns).sum(1) / 2, gradient
