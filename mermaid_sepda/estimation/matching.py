"""The method of moments: matches the model's mean image, as the paper does, or its variance image.

Both are smooth and nearly linear in the squared amplitudes, so a few Gauss-Newton steps do. The mean is matched by
SSD, or by NCC, which frees its gain and offset. The variance has a constant and a squared-mean term beside it, for
pixel noise and for differences in gain.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.moments import MapLaw, image_moments, quadrature_order
from ..errors import ConvergenceError, InputError
from ..geometry.spline import Spline
from .design import Freedom
from .intervals import Variances, inverse
from .likelihood import bounded_step
from .study import Study

ITERATIONS = 40
MAX_JACOBIAN_VALUES = 2**29
FAINT = 1e-3
"""A profile that changes the image by under this share of the median profile's change is unconstrained."""


def match_moments(study: Study, template: Tensor, law: MapLaw, freedom: Freedom, method: str, loss: str) -> Variances:
    grid, cohort, spline = study.grid, study.images, Spline(template)
    products, curvature = law.products[0], law.response.curvature[0]
    products, curvature = (x.flatten(0, 1) if freedom.anisotropic else x.sum(1) for x in (products, curvature))
    if len(products) * template.numel() > MAX_JACOBIAN_VALUES:
        raise InputError(f"method '{method}' cannot hold {len(products)} profiles on this grid: use 'likelihood'.")
    inside = (torch.ones_like(template) if study.mask is None else study.mask).flatten() > 0
    mean = sum(cohort.raw(batch).double().sum(0) for batch in cohort.batches()) / len(cohort)

    def statistics(batch: list[int]) -> Float[Tensor, "n voxels"]:
        """Each subject's part in the matched image."""
        images = cohort.raw(batch).double()
        parts = images if method == "mean" else (images - mean).square() * len(cohort) / (len(cohort) - 1)
        return parts.flatten(1)[:, inside]

    target = sum(statistics(batch).sum(0) for batch in cohort.batches()) / len(cohort)
    assert isinstance(target, Tensor) and isinstance(mean, Tensor)
    beside = [torch.ones_like(target), target if method == "mean" else mean.flatten()[inside].square()]
    nuisance = torch.linalg.qr(torch.stack(beside, 1))[0][:, : 0 if (method, loss) == ("mean", "ssd") else 2]

    def cleared(rows: Tensor) -> Tensor:
        return rows - rows @ nuisance @ nuisance.T

    def linearise(variances: Tensor, order: int, fixed: bool) -> tuple[Tensor, Callable[[], Tensor], int]:
        table = freedom.table(variances).expand(-1, -1, grid.dim).to(template)
        law_of_map = [law.mean_map(table).requires_grad_(), law.covariance(table).requires_grad_()]
        order = order if fixed else max(order, quadrature_order(grid, law_of_map[1]))
        image = image_moments(spline, grid, law_of_map[0], law_of_map[1], order)[method == "variance"]

        def jacobian() -> Tensor:
            # A voxel depends only on its own mean and covariance, so the gradient of the sum holds all derivatives.
            of_mean, of_covariance = torch.autograd.grad(image.sum(), law_of_map)
            at_voxels = law.response.band.interpolate
            rows = [
                (at_voxels(shift) * of_mean).sum(0) + (at_voxels(spread) * of_covariance).sum((0, 1))
                for shift, spread in zip(curvature, products, strict=True)
            ]
            return cleared(torch.stack(rows).flatten(1)[:, inside].double())

        return cleared(image.detach().flatten()[inside].double() - target), jacobian, order

    # The quadrature only gets finer, or the steps could cycle between two rules.
    variances, order = target.new_full((len(products),), min(grid.step) ** 2), 1
    for _ in range(ITERATIONS):
        residual, jacobian_at, order = linearise(variances, order, fixed=False)
        jacobian = jacobian_at()
        normal, step = jacobian @ jacobian.T, torch.zeros_like(variances)
        free = normal.diagonal() > FAINT**2 * normal.diagonal().quantile(0.75)
        variances = variances * free
        step[free] = bounded_step(normal[free][:, free], (jacobian @ residual)[free], variances[free])
        step = step * (10 * variances.max().clamp_min(min(grid.step) ** 2) / step.max().clamp_min(1e-30)).clamp_max(1)
        while step @ normal @ step > 1e-5 * (variances @ normal @ variances + residual @ residual):
            if linearise((variances + step).clamp_min(0), order, fixed=True)[0].norm() < residual.norm():
                break
            step = step / 3
        else:
            break
        variances = (variances + step).clamp_min(0)
    else:
        raise ConvergenceError(f"method '{method}' did not converge: use 'likelihood', or fewer profiles.")

    # The estimate is linear in the mean of the subjects' parts, so their scatter gives its covariance.
    influence = inverse(normal, free) @ jacobian
    shifts = torch.cat([(statistics(batch) - target) @ influence.T for batch in cohort.batches()])
    draws = (len(cohort) - 1) * (1 if freedom.anisotropic else grid.dim)
    return Variances(variances, shifts.T @ shifts / (len(cohort) * (len(cohort) - 1)), free, draws)
