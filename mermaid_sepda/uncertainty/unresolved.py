"""Displacement finer than the modes of the Laplace covariance, which knows nothing of it.

Such a displacement, of variance t along each axis, adds t |gradient|^2 to the squared residual. So t is the slope of
the squared residual against the squared gradient, measured in each patch and drawn towards the whole image's slope
where there are few edges. It is never less than the posterior variance of the modes that were left out.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..registration.stage import Stage
from .patches import Patches

POOLING = 0.5
"""A patch with this share of the typical edges is drawn halfway to the whole image."""
BINS = 32
"""Of the modes that were left out, by their variance."""


def unresolved_variance(
    stage: Stage, used: int, believed: Float[Tensor, "d *points"], covariance: Tensor, patches: Patches
) -> Float[Tensor, "*patches"]:
    """In squared units. The Hessian's slopes and the `covariance` of the `used` modes say how much the fit absorbed."""
    slopes, inside = stage.state.slopes[0], stage.images.weight[0]
    least = _left_out(stage, used, patches.mean(believed.square().mean(0)) * believed[0].numel())
    absorbed = (torch.stack([(row * believed).sum(0) for row in covariance]) * believed).sum(0)
    squares, edges = stage.state.misfit.residual[0].square() + absorbed, slopes.square().sum(0)
    if not edges.sum() > 0:
        return least
    inside = inside * (edges > 0)
    count = inside.sum()
    # Weights that flatten beyond a typical edge keep the few strongest edges from deciding the slope.
    lever = edges / (edges + edges.square().sum() / edges.sum())
    centred = (lever - lever.sum() / count) * inside
    whole = ((centred * squares).sum() / (centred * edges).sum().clamp_min(1e-3 * (lever * edges).sum())).clamp_min(0)
    flat = ((squares.sum() - whole * edges.sum()) / count).clamp_min(0)
    return torch.maximum(patches.ratio((squares - flat) * lever, edges * lever, whole, POOLING), least)


def _left_out(stage: Stage, used: int, information: Tensor) -> Tensor:
    """A short wave of prior variance s feels only the local information w, and keeps the variance s / (1 + s w)."""
    modes, fitted = stage.deformation.modes, np.sort(stage.variances[used:])
    total = torch.full_like(information, max(0.0, stage.spectrum.beyond(modes)))
    for group in np.array_split(fitted, BINS):
        if len(group):
            total += float(group.sum()) / (1 + float(np.sqrt(np.square(group).mean())) * information)
    return total
