"""The negative log posterior of a registration, in nats, as a function of the whitened unknowns z:

|residual|^2 / (2 noise) + |z|^2 / 2 + a barrier against folds
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from .barrier import Barrier
from .deformation import Deformation
from .pair import Pair, Residual
from .prior import Prior
from .shot import Shot, Sites


@dataclass(frozen=True)
class State:
    """Everything that one evaluation of the energy found."""

    z: Float[Tensor, "d columns"]
    energy: float
    gradient: Float[Tensor, "d columns"]
    residual: Residual
    shot: Shot
    barrier: Barrier


@dataclass(frozen=True)
class Energy:
    """`noise` is the variance that white noise would need to blur the fit as much as the real residual does."""

    pair: Pair
    deformation: Deformation
    sites: Sites
    prior: Prior
    noise: float
    stiffness: float = 0.0
    squeeze: float = 0.3

    @cached_property
    def sd(self) -> Tensor:
        return self.prior.sd(self.deformation.count, self.pair.target)

    @property
    def worth(self) -> float:
        """What the mismatch weighs as a whole, to compare two samples of the same images by."""
        return self.pair.count / self.noise

    def __call__(self, z: Tensor) -> State:
        shot = Shot(self.deformation, z * self.sd, self.sites)
        return self.state(z, shot, self.pair.residual(shot.points))

    def state(self, z: Tensor, shot: Shot, residual: Residual) -> State:
        """At z, whose shot and residual are at hand."""
        spectral = self.deformation.band.spectral
        barrier = Barrier(shot.displacement + self.sites.on_nodes, spectral, self.squeeze, self.stiffness)
        forces = residual.slopes * (self.pair.whitening(residual.values) / self.noise)
        mismatch, size = (float(x.square().sum(dtype=torch.float64)) for x in (residual.values, z))
        energy = (mismatch / self.noise + size) / 2 + barrier.energy
        return State(
            z, energy, torch.addcmul(z, shot.pull(forces, barrier.gradient()), self.sd), residual, shot, barrier
        )
