"""The mean and variance of an image that is read at Gaussian points, by Gauss-Hermite rules."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..geometry.spline import Spline

LEAST_VARIANCE = 1e-4
"""In voxels squared. Added to every covariance, so that its root has a derivative. It blurs by 0.01 voxels."""
MAX_ORDER = {2: 15, 3: 7}
"""Bounds the cost at under 200 points a voxel. In 2D that gives a brain slice's blur to 1%, up to 2.7 voxels sd."""
LEAST_WEIGHT = 1e-5
"""Of a point that is kept. All the others together weigh under 0.1%."""
POINTS_AT_ONCE = 2**20
"""Some tens of megabytes of values and gradients."""


def read_moments(
    image: Spline, centres: Float[Tensor, "d n"], covariance: Float[Tensor, "d d n"], order: int
) -> tuple[Tensor, Tensor]:
    """With `order` points along each axis. Lengths are in voxels, and both results are differentiable in them."""
    mean, variance = _Quadrature.apply(centres, cholesky(covariance, LEAST_VARIANCE), image, order)
    return mean, variance


def cholesky(matrix: Float[Tensor, "d d ..."], floor: float) -> Float[Tensor, "d d ..."]:
    """The lower factor of `matrix + floor I` at every point, as whole-field operations."""
    dim = len(matrix)
    factor = [[torch.zeros_like(matrix[0, 0])] * dim for _ in range(dim)]
    for i in range(dim):
        for j in range(i + 1):
            rest = matrix[i, j] - sum(factor[i][k] * factor[j][k] for k in range(j))
            factor[i][j] = (rest.clamp_min(0) + floor).sqrt() if i == j else rest / factor[j][j]
    return torch.stack([torch.stack(row) for row in factor])


@lru_cache(16)
def _rule(order: int, dim: int) -> tuple[Tensor, Tensor]:
    """Tensor-product Gauss-Hermite points and weights, less corners of no weight."""
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.indices([order] * dim).reshape(dim, -1).T
    weights = (weights / weights.sum())[index].prod(1)
    kept = weights > LEAST_WEIGHT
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
        sums, traced = centre.new_zeros(2, size), any(ctx.needs_input_grad)
        slopes = centre.new_zeros(2, dim + 1, dim * size * traced)
        chunk = max(1, POINTS_AT_ONCE // size)
        for z, w in zip(points.split(chunk), weights.split(chunk), strict=True):
            value, gradient = template.value_and_gradient((z @ affine).view(-1, dim, size))
            value = value - base
            sums += torch.stack([w @ value, w @ value.square()])
            if traced:
                slopes[0] += (z.T * w) @ gradient.flatten(1)
                slopes[1] += (z.T * w) @ (gradient * value[:, None]).flatten(1)
        if traced:
            of_mean, of_square = slopes.view(2, dim + 1, dim, size)
            ctx.save_for_backward(of_mean, 2 * (of_square - sums[0] * of_mean))
        return base + sums[0], (sums[1] - sums[0] ** 2).clamp_min(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_mean: Tensor, to_variance: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_mean, of_variance = ctx.saved_tensors
        total = of_mean * to_mean + of_variance * to_variance
        return total[0], total[1:].transpose(0, 1), None, None
