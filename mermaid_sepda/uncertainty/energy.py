"""The negative log posterior of a registration, in nats, as a function of the whitened unknowns z:

    |residual|^2 / (2 noise) + |z|^2 / 2 + stiffness / 2 * |excess of the Jacobian determinant|^2

The last term is zero while the determinant stays within `squeeze` and its reciprocal. It keeps the map from folding
at the few places where it would, so that alpha need not be raised everywhere.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import resample
from ..geometry.jacobian import stretch
from .deformation import Deformation, transform
from .pair import Pair, Residual
from .prior import Prior


def excess(determinant: Tensor, squeeze: float) -> Tensor:
    """How far the determinant, or its reciprocal, is below `squeeze`."""
    return (squeeze - torch.minimum(determinant, 1 / determinant.clamp_min(1))).relu()


@dataclass(frozen=True)
class State:
    """Everything that one evaluation of the energy found."""

    z: Float[Tensor, "d columns"]
    energy: float
    gradient: Float[Tensor, "d columns"]
    residual: Residual
    displacement: Float[Tensor, "d *cells"]  # of the shooting alone
    determinant: Float[Tensor, "*nodes"]


@dataclass(frozen=True)
class Energy:
    """`noise` is the variance that white noise would need to blur the fit as much as the real residual does.

    `defect` is added to the displacement. It is the gap to a finer shooting, so that the minimum is the finer one's.
    """

    pair: Pair
    deformation: Deformation
    prior: Prior
    noise: float
    stiffness: float = 0.0
    defect: Float[Tensor, "d *cells"] | None = None
    squeeze: float = 0.3

    @cached_property
    def sd(self) -> Tensor:
        return self.prior.sd(self.deformation.count, self.pair.target)

    def __call__(self, z: Tensor) -> State:
        with torch.enable_grad():
            unknowns = (z * self.sd).requires_grad_()
            coarse = self.deformation.displacement(unknowns)
            displacement = separable.apply(self._to_cells, coarse)
            if self.defect is not None:
                displacement = displacement + self.defect
            points = transform(self.deformation.affine(unknowns), self.pair.positions + displacement)
            determinant = self.determinant(coarse)
            barrier = excess(determinant, self.squeeze).square().sum() * (self.stiffness / 2)
        residual = self.pair.residual(points.detach())
        pull = residual.slopes * (self.pair.whitening(residual.values) / self.noise)
        outputs, seeds = ([points, barrier], [pull, torch.ones_like(barrier)]) if barrier > 0 else ([points], [pull])
        (gradient,) = torch.autograd.grad(outputs, unknowns, seeds)
        mismatch, size = (x.square().sum(dtype=torch.float64) / 2 for x in (residual.values, z))
        energy = float(mismatch / self.noise + size + barrier.detach())
        return State(z, energy, gradient * self.sd + z, residual, displacement.detach(), determinant.detach())

    def determinant(self, coarse: Float[Tensor, "d *nodes"]) -> Float[Tensor, "*nodes"]:
        """Of the shooting's map, given its displacement before the defect is added."""
        return stretch(separable.partials(self.deformation.band.spectral, coarse + self._coarse_defect))

    @cached_property
    def _coarse_defect(self) -> Tensor | float:
        return 0.0 if self.defect is None else resample(self.defect, self.deformation.band.nodes)

    @cached_property
    def _to_cells(self) -> list[Tensor]:
        sizes = zip(self.pair.cells, self.deformation.band.nodes, strict=True)
        return separable.tensors([separable.fourier_resampling(*size) for size in sizes], self.pair.target)
