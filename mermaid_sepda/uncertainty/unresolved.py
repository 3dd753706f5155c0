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
from ..geometry.band import Band
from ..registration.stage import Stage
from .patches import Patches

POOLING = 0.5
"""A patch with this share of the typical edges is drawn halfway to the whole image."""


def unresolved_variance(
    stage: Stage, believed: Float[Tensor, "d *grid"], covariance: Float[Tensor, "d d *grid"]
) -> Float[Tensor, "*grid"]:
    """In squared units. The Hessian's slopes and the resolved covariance say how much the fit absorbed."""
    slopes, inside, count = stage.state.slopes[0], stage.images.weight[0], stage.images.count
    modes, used = stage.shooting.synthesis.modes, stage.shooting.synthesis.count
    unused = np.sign(modes.symbol[used:]) @ stage.spectrum.variances(modes)[used:]
    outside = max(0.0, float(unused) + stage.spectrum.beyond(modes))
    absorbed = (torch.stack([(row * believed).sum(0) for row in covariance]) * believed).sum(0)
    squares, edges = stage.state.misfit.residual[0].square() + absorbed, slopes.square().sum(0)
    mean_edge, mean_square = edges.sum() / count, squares.sum() / count
    if not mean_edge > 0:
        return torch.full_like(edges, outside)
    # Weights that flatten beyond a typical edge keep the few strongest edges from deciding the slope.
    lever = edges / (edges + edges.square().sum() / edges.sum())
    centred = (lever - lever.sum() / count) * inside
    whole = ((centred * squares).sum() / (centred * edges).sum().clamp_min(1e-3 * (lever * edges).sum())).clamp_min(0)
    flat = (mean_square - whole * mean_edge).clamp_min(0)

    patches = Patches(modes.grid, edges)
    local = patches.ratio((squares - flat) * lever, edges * lever, whole, POOLING)
    return patches.spread(local).clamp_min(outside)


def unresolved_fields(band: Band, normals: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *grid"]:
    """Smooth random fields of unit variance at every voxel, from white noise on the band's nodes."""
    axes = zip(band.nodes, band.grid.axes, band.axes, band.step, strict=True)
    blurs = [separable.gaussian_blur(m, (x - nodes[0]) / h, 1.0) for m, x, nodes, h in axes]
    matrices = [blur / np.linalg.norm(blur, axis=1, keepdims=True) for blur in blurs]
    return separable.apply(separable.tensors(matrices, normals), normals)
