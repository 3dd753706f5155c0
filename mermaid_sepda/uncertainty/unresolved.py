"""Displacement finer than the fitted band, which the Laplace covariance knows nothing of.

Such a displacement, of variance t along each axis, adds t |gradient|^2 to the squared residual. So t is the slope of
the squared residual against the squared gradient, measured around each voxel and drawn towards the whole image's
slope where there are few edges. It is never less than the variance that the prior puts outside the band.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from .energy import Energy, State
from .patches import Patches

POOLING = 0.5


def unresolved_variance(
    energy: Energy, state: State, believed: Float[Tensor, "d *grid"], covariance: Float[Tensor, "d d *grid"]
) -> Float[Tensor, "*grid"]:
    """In squared units. The Hessian's image gradient and the resolved covariance say how much the fit absorbed."""
    pair, slopes = energy.pair, state.residual.slopes
    inside, outside = pair.weight, energy.prior.variance_outside(energy.deformation.count)
    absorbed = (torch.stack([(row * believed).sum(0) for row in covariance]) * believed).sum(0)
    squares, edges = state.residual.values.square() + absorbed, slopes.square().sum(0)
    mean_edge, mean_square = edges.sum() / pair.count, squares.sum() / pair.count
    if not mean_edge > 0:
        return torch.full_like(edges, outside)
    # Weights that flatten beyond a typical edge keep the few strongest edges from deciding the slope.
    lever = edges / (edges + edges.square().sum() / edges.sum())
    centred = (lever - lever.sum() / pair.count) * inside
    whole = ((centred * squares).sum() / (centred * edges).sum().clamp_min(1e-3 * (lever * edges).sum())).clamp_min(0)
    flat = (mean_square - whole * mean_edge).clamp_min(0)

    patches = Patches(pair.grid, edges)
    local = patches.ratio((squares - flat) * lever, edges * lever, whole, POOLING)
    return patches.spread(local).clamp_min(outside)


def unresolved_fields(energy: Energy, normals: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *grid"]:
    """Smooth random fields of unit variance at every voxel, from white noise on the band's nodes."""
    band, grid = energy.deformation.band, energy.pair.grid
    axes = zip(band.nodes, grid.axes, band.axes, band.step, strict=True)
    blurs = [separable.gaussian_blur(m, (x - nodes[0]) / h, 1.0) for m, x, nodes, h in axes]
    matrices = [blur / np.linalg.norm(blur, axis=1, keepdims=True) for blur in blurs]
    return separable.apply(separable.tensors(matrices, normals), normals)
