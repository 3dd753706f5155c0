"""The error of the model itself, found without labels.

Noise is independent from one voxel to the next. What neighbouring residuals have in common is structure that the map
has not matched: another sulcus, muscle that has moved through the plane, a misjudged edge. A misalignment e leaves
the residual e . gradient, so the local ratio

    covariance of neighbouring residuals / |gradient|^2

is the variance of the misalignment that would explain it. That levels off once the error exceeds the texture's own
scale, where the two images' gradients no longer agree, so it is divided by their squared correlation. The fit has
absorbed most of the true error, which is taken to be a fixed multiple. On hearts, hippocampi and tissue sections this
ranks the true errors no worse than the strain or the gap to a backward registration, and one multiple suits all.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from ..registration.dispersion import neighbour_products
from ..registration.likelihood import Comparison
from ..registration.problem import State
from .patches import Patches

ABSORBED = 4.0
"""The multiple. Across contrasts much of the residual is the likelihood's own, so there it is 1."""
LENGTH = 0.06
"""In units: the standard deviation of the Gaussian that smooths the error. It sets how errors add up in a volume."""
CHANCE = 0.1
"""A correlation of neighbours that noise can show, once a spline has read it from the source between voxels."""
DOUBT = 2.0
"""Standard errors by which a patch must exceed that."""
LEAST_CORRELATION = 0.2
"""A patch shows this much by chance."""
NEGLIGIBLE = 0.01
"""Of the mean weight. A residual that is divided by less is mostly rounding."""
POOLING = 0.1
"""A patch with this share of the mean squared gradient is drawn halfway to the whole image."""


def model_variance(state: State, patches: Patches) -> Float[Tensor, "*patches"]:
    """Along each axis, in squared units. It is zero where the residual is noise."""
    weights, at = state.misfit.weights[0], state.comparison
    # In the source's intensities, less the points that count for almost nothing, where that means little.
    counted = weights / (weights + NEGLIGIBLE * weights.mean() + 1e-30)
    residual = torch.where(weights > 0, state.misfit.gradient[0] / weights, 0).mul_(counted.sqrt())
    together = neighbour_products(residual)
    together, squares, edges = patches.mean(
        torch.stack([together, residual.square(), at.slopes[0].square().sum(0) * counted])
    )
    doubt = DOUBT / (patches.count * residual.dim()) ** 0.5
    excess = together * (together / squares.clamp_min(1e-30) - CHANCE - doubt).div_(CHANCE).clamp_(0, 1)
    pooled = POOLING * edges.mean() + 1e-30
    multiple = (1.0 if state.problem.likelihood.across_contrasts else ABSORBED) / _correlation(at, patches).square()
    return multiple * (excess + pooled * excess.sum() / edges.sum().clamp_min(1e-30)) / (edges + pooled)


def _correlation(at: Comparison, patches: Patches) -> Float[Tensor, "*patches"]:
    """Of the two images' gradients: halfway between the patch's own, which is noisy, and the whole image's."""
    warped, target = (torch.stack(torch.gradient(x[0], spacing=list(at.level.step))) for x in (at.warped, at.target))
    products = torch.stack([(a * b).sum(0) for a, b in ((warped, target), (warped, warped), (target, target))])
    both, one, other = patches.mean(products * at.weight).abs_()
    local, whole = both / (one * other).sqrt().clamp_min(1e-20), both.sum() / (one.sum() * other.sum()).sqrt()
    return ((local + whole.nan_to_num()) / 2).clamp(LEAST_CORRELATION, 1)
