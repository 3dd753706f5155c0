"""The method of moments: matches the model's mean image, as the paper does, or its variance image.

Both are smooth and nearly linear in the squared amplitudes, so a few Gauss-Newton steps do. The mean is matched by
SSD, or by NCC, which frees its gain and offset. The variance has a constant and a squared-mean term beside it, for
pixel noise and for differences in gain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..dynamics.moments import MapLaw, image_moments, quadrature_order
from ..errors import ConvergenceError, InputError
from ..geometry.spline import Spline
from ..solvers.bounded import newton
from .dataset import LEAST_IMAGES, Dataset
from .intervals import Variances, inverse

MAX_JACOBIAN_VALUES = 2**29
"""Profiles times voxels: 4 GB in float64."""
GROWTH = 100
"""Of the variances in one solve: a tenfold blur, past which its quadrature rule is far too coarse."""
FAINT = 1e-3
"""A profile that changes the image by under this share of the median profile's change is unconstrained."""
SETTLED = 1e-5
"""A step that promises under this share of the image's squared change and misfit moves amplitudes by 0.2% or less."""


@dataclass(frozen=True)
class Mismatch:
    """Half the squared `residual` of an image, about one point. `differentiate` gives the residual's Jacobian."""

    residual: Float[Tensor, " voxels"]
    differentiate: Callable[[], Float[Tensor, "q voxels"]]

    @property
    def value(self) -> Tensor:
        return self.residual.square().sum() / 2

    @cached_property
    def jacobian(self) -> Tensor:
        return self.differentiate()

    @cached_property
    def gradient(self) -> Tensor:
        return self.jacobian @ self.residual

    @cached_property
    def hessian(self) -> Tensor:
        return self.jacobian @ self.jacobian.T


def clearing(inside: Bool[Tensor, " voxels"], patterns: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Keeps the `inside` of flat images, in float64, less any multiples of `patterns`, which lie there too."""
    free = torch.linalg.qr(torch.stack(patterns, 1))[0] if patterns else None

    def cleared(images: Tensor) -> Tensor:
        rows = images[..., inside].double()
        return rows if free is None else rows - rows @ free @ free.T

    return cleared


def match_moments(dataset: Dataset, template: Tensor, law: MapLaw, owners: Tensor, method: str, loss: str) -> Variances:
    """`owners` says which variance each Wiener process has."""
    grid, stack, spline, size = dataset.grid, dataset.images, Spline(template), int(owners.max()) + 1
    if size * template.numel() > MAX_JACOBIAN_VALUES:
        raise InputError(f"method '{method}' cannot hold {size} profiles on this grid: use 'likelihood'.")
    parts = law.products[0], law.response.curvature[0]
    products, curvature = (x.new_zeros(size, *x.shape[1:]).index_add_(0, owners, x) for x in parts)
    counts = stack.counts.flatten().double()
    inside = counts >= LEAST_IMAGES
    mean = torch.stack([stack.raw(batch).double().nansum(0) for batch in stack.batches()]).sum(0).flatten() / counts

    def statistics(batch: list[int]) -> Float[Tensor, "n voxels"]:
        """Each subject's part in the matched image, with NaN where it has none."""
        images = stack.raw(batch).double().flatten(1)
        return images if method == "mean" else (images - mean).square() * (counts / (counts - 1))

    target = sum((statistics(batch).nansum(0) for batch in stack.batches()), 0 * counts) / counts
    beside = [torch.ones_like(target[inside]), target[inside] if method == "mean" else mean[inside].square()]
    cleared = clearing(inside, [] if (method, loss) == ("mean", "ssd") else beside)

    def law_at(variances: Tensor) -> list[Tensor]:
        weights = variances[None, owners].to(template)
        return [law.mean_map(weights).requires_grad_(), law.covariance(weights).requires_grad_()]

    def expand(variances: Tensor) -> Mismatch:
        law_of_map = law_at(variances)
        image = image_moments(spline, grid, law_of_map[0], law_of_map[1], order)[method == "variance"]

        def jacobian() -> Tensor:
            # A voxel depends only on its own mean and covariance, so the gradient of the sum holds all derivatives.
            of_mean, of_covariance = torch.autograd.grad(image.sum(), law_of_map)
            at_voxels = law.response.band.interpolate
            rows = [
                (at_voxels(shift) * of_mean).sum(0) + (at_voxels(spread) * of_covariance).sum((0, 1))
                for shift, spread in zip(curvature, products, strict=True)
            ]
            return cleared(torch.stack(rows).flatten(1))

        return Mismatch(cleared(image.detach().flatten() - target), jacobian)

    def tolerance(at: Mismatch) -> float:
        return SETTLED * float(variances @ at.hessian @ variances + 2 * at.value)

    # Each solve keeps one quadrature rule, or its steps could cycle between two. Nor may it outgrow that rule far.
    variances, order, bounded = counts.new_full((size,), min(grid.step) ** 2), 0, True
    while (needed := quadrature_order(grid, law_at(variances)[1])) > order or bounded:
        order, most = (
            max(order, needed),
            torch.full_like(variances, GROWTH * float(variances.max()) + min(grid.step) ** 2),
        )
        strength = expand(variances).hessian.diagonal()
        free = strength > FAINT**2 * strength.quantile(0.75)
        variances, found, converged = newton(expand, variances * free, tolerance, free, most)
        if not converged or variances.max() > 1:
            raise ConvergenceError(f"method '{method}' did not converge: use 'likelihood', or fewer profiles.")
        bounded = bool((variances >= most).any())

    # The estimate is linear in the mean of the subjects' parts, so their scatter gives its covariance.
    influence = inverse(found.hessian, free) @ found.jacobian / counts[inside]
    shifts = torch.cat([(statistics(b) - target)[:, inside].nan_to_num(0.0) @ influence.T for b in stack.batches()])
    draws = (len(stack) - 1) * int(owners.bincount().min())
    return Variances(variances, shifts.T @ shifts * len(stack) / (len(stack) - 1), free, draws)
