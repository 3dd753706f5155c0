"""The drift: its map for a known momentum, and the momentum that minimises a misfit other than of images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from ..dynamics.characteristics import Characteristics
from ..dynamics.flow import Flow, Model
from ..dynamics.resolution import kernel_nodes
from ..dynamics.response import STEPS, drift_flow
from ..dynamics.shooting import shoot, stable_steps
from ..errors import ConvergenceError, InputError
from ..geometry import separable
from ..geometry.band import Band
from ..geometry.grid import Axes
from ..geometry.jacobian import stretch
from ..geometry.spline import Spline
from ..solvers.bounded import scipy_lbfgs

STIFFNESS = 2e-3
"""Velocities that the kernel weakens to this share of its peak are held back by half."""
STIFFENING = 4.0 ** np.arange(7)
"""The factors that are tried. Under the last, even the kernel's longest wave is held back to a ninth."""
KERNEL_FLOOR = 0.02
"""Added to the kernel in the penalty. Momentum that the kernel hides still steers the flow, so it is not free."""
LEAST_STRETCH = 0.15
"""The least determinant at the nodes for which a map is sure not to fold between them."""
ITERATIONS, MOST_NODES = 40, {2: 64, 3: 32}
"""Bounds on the cost, which the default kernel stays within."""

Misfit = Callable[[Band, Tensor], Tensor]
"""Of a momentum `[d, *nodes]` over unit time, scaled like half the mean squared error of its displacement."""


class Drifter:
    """Moves images along a model's drift, for any time up to the model's own."""

    def __init__(self, model: Model) -> None:
        self.model, self.flow = model, drift_flow(model)

    def displacement(self, time: float) -> Float[Tensor, "d *nodes"]:
        model, band = replace(self.model, time=time), self.flow.band
        still = model.like.new_zeros(1, STEPS, model.processes)
        moved = Flow(model, band.nodes, self.flow.substeps).displacements(still)[0]
        if not stretch(separable.partials(band.local, moved)).min() > 0:
            raise InputError("momentum folds the image: it is too large for this kernel.")
        return moved

    def carry(self, images: Float[Tensor, "n *grid"], displacements: Float[Tensor, "n d *nodes"]) -> Tensor:
        grid = self.model.grid
        return Spline(images, grid.dim)(
            grid.to_index(self.flow.band.interpolate(displacements) + grid.identity(images))
        )

    def undo(self, image: Tensor) -> Tensor:
        """The image that the drift takes to `image`."""
        band = self.flow.band
        assert self.flow.momentum is not None
        back = Characteristics(band, self.flow.momentum * self.model.time).displacement(band.nodes, inverse=True)
        return self.carry(image[None], back[None])[0]


def displacement_misfit(axes: Axes, wanted: Float[Tensor, "d *points"], weight: Tensor) -> Misfit:
    """The weighted distance from a displacement that is known at the points on `axes`."""
    weight = weight / weight.sum()
    return lambda band, momentum: (weight * (band.read(_shot(band, momentum), axes) - wanted).square()).sum() / 2


def fit_momentum(model: Model, misfit: Misfit) -> tuple[Float[Tensor, "d *grid"], "Stiffened"]:
    """The momentum whose geodesic to the model's time minimises the misfit, stiffened until it does not fold."""
    grid = model.grid
    # Odd counts have no Nyquist wave, which could not be carried to the voxels.
    nodes = [
        min(MOST_NODES[grid.dim], m + 6, n) - 1 | 1
        for m, n in zip(kernel_nodes(grid, model.kernel), grid.shape, strict=True)
    ]
    band = Band(grid, nodes, model.kernel, model.like)
    for stiffness in (STIFFNESS * STIFFENING).tolist():
        momentum = (problem := Stiffened(band, misfit, stiffness)).minimum()
        if stretch(separable.partials(band.spectral, _shot(band, momentum))).min() > LEAST_STRETCH:
            return band.prolong(momentum) / model.time, problem
    raise ConvergenceError("No drift accounts for the subjects' mean change without folding.")


def _shot(band: Band, momentum: Tensor) -> Tensor:
    return shoot(band, min(24, 1 + stable_steps(band, momentum.detach().nan_to_num())), momentum)


@dataclass(frozen=True)
class Stiffened:
    """The `misfit` of a momentum on the nodes of `band`, with a penalty of this `stiffness`."""

    band: Band
    misfit: Misfit
    stiffness: float

    def __call__(self, momentum: Tensor) -> Tensor:
        waves = separable.apply(self.band.fourier, momentum) * self.band.symbol.max()
        return self.misfit(self.band, momentum) + (self._penalty * waves.square()).sum() / (2 * waves[0].numel())

    def root(self, white: Tensor) -> Tensor:
        """The momentum for variables that whiten K^2 + penalty, which is roughly the Hessian."""
        symbol, peak = self.band.symbol, self.band.symbol.max()
        gain = (symbol.numel() / ((symbol / peak) ** 2 + self._penalty)).sqrt()
        return separable.apply(self.band.inverse_fourier, white * gain) / peak

    def minimum(self) -> Tensor:
        unit, still = min(self.band.step), self.band.like.new_zeros(self.band.grid.dim, *self.band.nodes)
        return self.root(unit * scipy_lbfgs(lambda x: self(self.root(unit * x)) / unit**2, still, ITERATIONS, 1e-5))

    @property
    def _penalty(self) -> Tensor:
        return self.stiffness * ((self.band.symbol / self.band.symbol.max()).abs() + KERNEL_FLOOR)
