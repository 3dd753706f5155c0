"""The mean and variance image, by quadrature of the template over a Gaussian law of the map at each voxel."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..geometry.arrays import Array, as_image, same_kind
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.spline import Spline
from ..noise.families import Noise, as_noise
from .flow import Model
from .inputs import as_momentum, drift_of, positive
from .response import Response, respond

LEAST_VARIANCE = 1e-4
"""In voxels squared. Added to every covariance, so that its square root has a derivative at zero noise."""
MAX_ORDER = {2: 15, 3: 7}
POINTS_AT_ONCE = 2**20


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

    They are exact to second order in amplitude / width, and for noise that is constant in space.
    """
    image = as_image(template, "template")
    grid = Grid(image.shape, spacing)
    variances = as_noise(noise).table(image, grid.dim).square()
    drift = drift_of(as_momentum(momentum, grid, image))
    model = Model(grid, kernel or GaussianKernel(), noise, drift, image, positive(time, "time"))
    law = MapLaw(respond(model, len(variances)))
    mean_map, covariance = law.mean_map(variances), law.covariance(variances)
    mean, variance = image_moments(Spline(image), grid, mean_map, covariance)
    physical = covariance.movedim((0, 1), (-2, -1)) * grid.scale**2
    return Moments(*[same_kind(x, template) for x in (mean, variance, mean_map, physical)])


class MapLaw:
    """The mean and covariance of the map at the voxels, in units. Both are linear in the squared amplitudes."""

    def __init__(self, response: Response) -> None:
        self.response, self.grid = response, response.band.grid

    def mean_map(self, variances: Float[Tensor, "phases p d"]) -> Float[Tensor, "d *grid"]:
        return self.response.band.interpolate(self.response.mean(variances)) + self.grid.identity(variances)

    def covariance(self, variances: Float[Tensor, "phases p d"]) -> Float[Tensor, "d d *grid"]:
        parts = self.response.sensitivity.unbind(4)
        rows = [torch.stack([torch.tensordot(variances, (a * b).sum(3), 3) for b in parts]) for a in parts]
        return self.at_voxels(torch.stack(rows))

    @cached_property
    def products(self) -> Float[Tensor, "phases p d d d *nodes"]:
        """The covariance that each field gives at unit amplitude."""
        sensitivity = self.response.sensitivity
        return sum(s.unsqueeze(4) * s.unsqueeze(3) for s in sensitivity.unbind(3))  # type: ignore[return-value]

    def at_voxels(self, covariance: Float[Tensor, "d d *nodes"]) -> Float[Tensor, "d d *grid"]:
        """Interpolates the Cholesky factor, which is smoother than the covariance and keeps it positive."""
        floor = LEAST_VARIANCE * min(self.grid.step) ** 2
        root = self.response.band.interpolate(cholesky(covariance, floor * 1e-4))
        return (root[:, None] * root[None]).sum(2)


def cholesky(matrix: Float[Tensor, "d d ..."], floor: float) -> Float[Tensor, "d d ..."]:
    """The lower factor of `matrix + floor I` at every point, as whole-field operations."""
    dim = len(matrix)
    factor = [[torch.zeros_like(matrix[0, 0])] * dim for _ in range(dim)]
    for i in range(dim):
        for j in range(i + 1):
            rest = matrix[i, j] - sum(factor[i][k] * factor[j][k] for k in range(j))
            factor[i][j] = (rest.clamp_min(0) + floor).sqrt() if i == j else rest / factor[j][j]
    return torch.stack([torch.stack(row) for row in factor])


def image_moments(
    template: Spline, grid: Grid, mean_map: Tensor, covariance: Tensor, order: int | None = None
) -> tuple[Tensor, Tensor]:
    """The mean and variance of template(x) for Gaussian x, with `order` Gauss-Hermite points along each axis."""
    in_voxels = grid.to_index(grid.to_index(covariance).transpose(0, 1))
    root = cholesky(in_voxels, LEAST_VARIANCE)
    order = order or quadrature_order(grid, covariance)
    mean, variance = _Quadrature.apply(grid.to_index(mean_map).flatten(1), root.flatten(2), template, order)
    return mean.view(grid.shape), variance.view(grid.shape)


def quadrature_order(grid: Grid, covariance: Tensor) -> int:
    """Enough points that the widest law still meets the template about every other voxel."""
    widest = max(float(covariance[i, i].detach().max().sqrt()) / h for i, h in enumerate(grid.step))
    return min(MAX_ORDER[grid.dim], math.ceil(2 + 3.5 * widest))


@lru_cache(16)
def _rule(order: int, dim: int) -> tuple[Tensor, Tensor]:
    """Tensor-product Gauss-Hermite points and weights, less corners of no weight."""
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.indices([order] * dim).reshape(dim, -1).T
    weights = (weights / weights.sum())[index].prod(1)
    kept = weights > 1e-5
    return torch.from_numpy(points[index][kept]), torch.from_numpy(weights[kept] / weights[kept].sum())


class _Quadrature(torch.autograd.Function):
    """Sums over the points in chunks and keeps only each voxel's derivatives, so memory does not grow with the rule."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, root: Tensor, template: Spline, order: int) -> tuple[Tensor, Tensor]:
        dim, size = centre.shape
        points, weights = (x.to(centre) for x in _rule(order, dim))
        affine = torch.cat([centre[None], root.transpose(0, 1)]).flatten(1)
        points = torch.nn.functional.pad(points, (1, 0), value=1.0)
        base = template(centre[None])[0]
        sums, slopes = centre.new_zeros(2, size), centre.new_zeros(2, dim + 1, dim * size)
        chunk = max(1, POINTS_AT_ONCE // size)
        for z, w in zip(points.split(chunk), weights.split(chunk), strict=True):
            value, gradient = template.value_and_gradient((z @ affine).view(-1, dim, size))
            value = value - base
            sums += torch.stack([w @ value, w @ value.square()])
            if any(ctx.needs_input_grad):
                slopes[0] += (z.T * w) @ gradient.flatten(1)
                slopes[1] += (z.T * w) @ (gradient * value[:, None]).flatten(1)
        of_mean, of_square = slopes.view(2, dim + 1, dim, size)
        ctx.save_for_backward(of_mean, 2 * (of_square - sums[0] * of_mean))
        return base + sums[0], (sums[1] - sums[0] ** 2).clamp_min(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_mean: Tensor, to_variance: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_mean, of_variance = ctx.saved_tensors
        total = of_mean * to_mean + of_variance * to_variance
        return total[0], total[1:].transpose(0, 1), None, None
