"""The drift: its map for a known momentum, and the momentum that explains a mean displacement."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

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
from ..geometry.jacobian import stretch
from ..geometry.spline import Spline
from .descent import minimise
from .view import Reference, View

STIFFNESS = 2e-3
"""Velocities that the kernel weakens to this share of its peak are held back by half."""
ROUGHNESS = 0.02
"""Added to the kernel in the penalty. Momentum that the kernel hides still steers the flow, so it is not free."""
LEAST_STRETCH = 0.15
ITERATIONS = 40
MOST_NODES = {2: 64, 3: 32}

Misfit = Callable[[Band, Tensor], Tensor]
"""Of a momentum `[d, *nodes]` over unit time, scaled like half the mean squared error of its displacement."""


class Drifter:
    """Moves images along a model's drift, for any time up to the model's own."""

    def __init__(self, model: Model) -> None:
        self.model, self.flow = model, drift_flow(model)

    def displacement(self, time: float) -> Float[Tensor, "d *nodes"]:
        model, band = replace(self.model, time=time), self.flow.band
        still = model.like.new_zeros(1, STEPS, model.noise.count(model.grid.dim), model.grid.dim)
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


def image_misfits(views: Sequence[View], source: Tensor, target: Tensor) -> list[Misfit]:
    """From coarse to fine: how badly the moved `source` fits `target`, whatever their gain and offset."""

    def misfit_on(view: View) -> Misfit:
        reference, weight = Reference(view, source[None]), view.weight / view.weight.sum()

        def standard(image: Tensor) -> Tensor:
            centred = image - (weight * image).sum()
            return centred / (weight * centred.square()).sum().sqrt()

        wanted = standard(view.observe(target[None]))
        spread = (weight * (reference.value - (weight * reference.value).sum()).square()).sum()
        curvature = (weight * view.grid.to_index(reference.slope).square()).sum() / spread / view.grid.dim

        def misfit(band: Band, momentum: Tensor) -> Tensor:
            moved = reference.spline(
                (view.points + view.grid.to_index(band.read(_shot(band, momentum), view.axes)))[None]
            )
            return (weight * (standard(moved) - wanted).square()).sum() / (2 * curvature)

        return misfit

    return [misfit_on(view) for view in views]


def displacement_misfit(view: View, wanted: Float[Tensor, "d *points"], weight: Tensor) -> Misfit:
    """The weighted distance from a displacement that is known at the view's points."""
    weight = weight / weight.sum()
    return lambda band, momentum: (weight * (band.read(_shot(band, momentum), view.axes) - wanted).square()).sum() / 2


def fit_momentum(model: Model, misfits: Sequence[Misfit], soften: bool = False) -> Float[Tensor, "d *grid"]:
    """The momentum whose geodesic to the model's time minimises each misfit in turn, stiffened until it is sound.

    With `soften`, a less stiff one is taken if it halves the misfit, which it does only where the data are clean.
    """
    grid = model.grid
    # Odd counts have no Nyquist wave, which could not be carried to the voxels.
    nodes = [
        min(MOST_NODES[grid.dim], m + 6, n) - 1 | 1
        for m, n in zip(kernel_nodes(grid, model.kernel), grid.shape, strict=True)
    ]
    band = Band(grid, nodes, model.kernel, model.like)

    def sound(momentum: Tensor) -> bool:
        return bool(stretch(separable.partials(band.spectral, _shot(band, momentum))).min() > LEAST_STRETCH)

    for stiffness in (STIFFNESS * 4.0 ** np.arange(7)).tolist():
        momentum = _minimise(band, misfits, stiffness, band.like.new_zeros(grid.dim, *nodes))
        if sound(momentum):
            break
    else:
        raise ConvergenceError("No drift takes the template to the cohort without folding: align them affinely first.")
    if soften:
        softer = _minimise(band, misfits[-1:], stiffness / 10, momentum)
        momentum = softer if sound(softer) and misfits[-1](band, softer) < misfits[-1](band, momentum) / 2 else momentum
    return band.prolong(momentum) / model.time


def _shot(band: Band, momentum: Tensor) -> Tensor:
    return shoot(band, min(24, 1 + stable_steps(band, momentum.detach().nan_to_num())), momentum)


def _minimise(band: Band, misfits: Sequence[Misfit], stiffness: float, start: Tensor) -> Tensor:
    """L-BFGS in variables that whiten K^2 + penalty, which is roughly the Hessian in the momentum."""
    peak = band.symbol.max()
    symbol, unit = band.symbol / peak, min(band.step)
    size = band.symbol.numel()
    penalty = stiffness * (symbol.abs() + ROUGHNESS)
    gain = unit * size**0.5 / (symbol**2 + penalty).sqrt()

    def momentum(white: Tensor) -> Tensor:
        return separable.apply(separable.transposed(band.fourier), white * gain) / peak

    def energy(misfit: Misfit, white: Tensor) -> Tensor:
        return (misfit(band, momentum(white)) + (penalty * (white * gain).square()).sum() / (2 * size)) / unit**2

    white = separable.apply(band.fourier, start) * peak / gain
    for misfit in misfits:
        white = minimise(partial(energy, misfit), white, ITERATIONS, 1e-5)
    return momentum(white)
