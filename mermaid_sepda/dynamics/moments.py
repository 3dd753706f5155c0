"""The mean and variance image, by quadrature of the template over a Gaussian law of the map at each voxel."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.arrays import Array, as_image, same_kind
from ..geometry.band import Band
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.spline import Spline
from ..noise.base import Noise, as_noise
from .flow import Model
from .inputs import as_momentum, drift_of, positive
from .quadrature import LEAST_VARIANCE, MAX_ORDER, cholesky, read_moments
from .response import Response, responses
from .scale_space import blurred_moments


@dataclass(frozen=True)
class Moments:
    """The `mean` and `variance` image, the `mean_map` in units, and the map's covariance in physical units."""

    mean: Array
    variance: Array
    mean_map: Array
    displacement_covariance: Array


def moments(
    template: Any,
    noise: Noise,
    momentum: Any = None,
    spacing: Any = None,
    *,
    kernel: Kernel | None = None,
    time: float = 1.0,
) -> Moments:
    """The moments of what `simulate` draws from the same arguments. With tensors they are differentiable.

    They are exact to second order in amplitude / width, and for noise that is constant in space. With a drift they
    cost four solves for each field; noise that would take more than a few minutes is refused.

    Args:
        template: An image `[X, Y]` or `[X, Y, Z]`.
        noise: The noise fields, with amplitudes.
        momentum: The initial momentum `[d, *grid]` in units, or None for no drift.
        spacing: The physical voxel size.
        kernel: Turns momentum into velocity; mermaid's default smoother unless given.
        time: How long the flow runs.

    Returns:
        The mean and variance image `[*grid]`, the mean map `[d, *grid]` in units, and the covariance of the map
        `[*grid, d, d]` in physical units.
    """
    image = as_image(template, "template")
    grid = Grid(image.shape, spacing)
    variances = as_noise(noise).weights(image, grid.dim).square()
    drift = drift_of(as_momentum(momentum, grid, image))
    model = Model(grid, kernel or GaussianKernel(), noise, drift, image, positive(time, "time"))
    mean_map, covariance = map_moments(model, variances)
    order, traced = quadrature_order(grid, covariance), covariance.requires_grad or image.requires_grad
    outgrown = order == MAX_ORDER[grid.dim] and not traced  # blurs follow so wide a law more closely
    mean, variance = image_moments(Spline(image), grid, mean_map, covariance, None if outgrown else order)
    physical = covariance.movedim((0, 1), (-2, -1)) * grid.scale**2
    return Moments(*[same_kind(x, template) for x in (mean, variance, mean_map, physical)])


def map_moments(model: Model, variances: Float[Tensor, "phases w"]) -> tuple[Tensor, Tensor]:
    """As `MapLaw` gives them. The fields are summed as they come, so only a gradient needs memory for all."""
    arguments = [variances, model.momentum, *(x for term in model.noise.terms for x in term.arguments().values())]
    traced = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
    shift = covariance = variances.new_zeros(())
    for some, part in responses(model, len(variances), held=traced):
        shift = shift + torch.tensordot(variances[:, some], part.curvature, 2)
        covariance = covariance + part.covariance(variances[:, some])
    return part.band.interpolate(part.drift + shift) + model.grid.identity(shift), at_voxels(part.band, covariance)


def at_voxels(band: Band, covariance: Float[Tensor, "d d *nodes"]) -> Float[Tensor, "d d *grid"]:
    """Interpolates the Cholesky factor, which is smoother than the covariance and keeps it positive."""
    root = band.interpolate(cholesky(covariance, (LEAST_VARIANCE * min(band.grid.step)) ** 2))
    product = root[:, None, 0] * root[None, :, 0]
    for k in range(1, len(root)):
        product[k:, k:].addcmul_(root[k:, None, k], root[None, k:, k])
    return product


class MapLaw:
    """The mean and covariance of the map at the voxels, in units. Both are linear in the squared amplitudes."""

    def __init__(self, response: Response) -> None:
        self.response, self.grid = response, response.band.grid

    def mean_map(self, variances: Float[Tensor, "phases w"]) -> Float[Tensor, "d *grid"]:
        return self.response.band.interpolate(self.response.mean(variances)) + self.grid.identity(variances)

    def covariance(self, variances: Float[Tensor, "phases w"]) -> Float[Tensor, "d d *grid"]:
        return at_voxels(self.response.band, self.response.covariance(variances))

    @cached_property
    def products(self) -> Float[Tensor, "phases w d d *nodes"]:
        """The covariance that each field gives at unit amplitude."""
        sensitivity = self.response.sensitivity
        return sum(s.unsqueeze(3) * s.unsqueeze(2) for s in sensitivity.unbind(2))  # type: ignore[return-value]


def image_moments(
    template: Spline, grid: Grid, mean_map: Tensor, covariance: Tensor, order: int | None = None, varied: bool = True
) -> tuple[Tensor, ...]:
    """The mean and, if `varied`, the variance of template(x) for Gaussian x.

    With `order` Gauss-Hermite points along each axis they are differentiable in the law. Without, they are not, and
    come from `blurred_moments`, which is quicker.
    """
    steps = covariance.new_tensor(grid.step)
    law = grid.to_index(mean_map).flatten(1), covariance.flatten(2) / steps.outer(steps)[..., None]
    found = read_moments(template, *law, order)[: 1 + varied] if order else blurred_moments(template, *law, varied)
    return tuple(image.view(mean_map.shape[1:]) for image in found)


def quadrature_order(grid: Grid, covariance: Tensor) -> int:
    """Enough points that the widest law still meets the template about every other voxel.

    The middle points of a Gauss-Hermite rule of order n lie pi / sqrt(n) standard deviations apart, so that needs
    n = (pi sd / 2)^2. The line used here lies above that parabola up to nearly two voxels, and starts at two points.
    """
    widest = max(float(covariance[i, i].detach().max().sqrt()) / h for i, h in enumerate(grid.step))
    return min(MAX_ORDER[grid.dim], math.ceil(2 + 3.5 * widest))
