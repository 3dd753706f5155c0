"""How far the source's edges can be believed, place by place.

The Gauss-Newton Hessian counts every edge of the source as information. An edge that the target does not share, be it
noise or another person's sulcus, says nothing: integrating by parts shows that the true curvature of the mismatch
is the product of the two images' gradients. So the source's gradient is scaled by the local share of it that the
target repeats, and scaled again where the residual is louder than the image's average.
"""

import math
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from .energy import Energy, State

NEIGHBOURHOOD = 0.04  # units
POOLING = 0.1
LEAST_SHARE = 0.2


def local_ratio(energy: Energy, top: Tensor, bottom: Tensor, whole: Tensor, pooling: float) -> Float[Tensor, "*grid"]:
    """The ratio of two sums around each voxel, drawn towards `whole` where the lower sum is small."""
    grid = energy.pair.grid
    nodes = [min(n, max(4, math.ceil(1.5 * p / NEIGHBOURHOOD))) for n, p in zip(grid.shape, grid.period, strict=True)]
    band = Band(grid, nodes, energy.deformation.modes.kernel, top)
    axes = zip(grid.shape, band.axes, grid.step, strict=True)
    blurs = separable.tensors([separable.gaussian_blur(n, x / h, max(2, NEIGHBOURHOOD / h)) for n, x, h in axes], top)
    top, bottom = separable.apply(blurs, torch.stack([top, bottom]))
    pooled = pooling * bottom.square().sum() / bottom.sum()
    return band.interpolate((top + pooled * whole) / (bottom + pooled))


def believed(energy: Energy, state: State) -> State:
    """`state` with the image gradient that the posterior counts on."""
    pair, residual = energy.pair, state.residual
    own = pair.whitening(residual.gain * residual.warped * pair.weight)
    shared, edges = torch.zeros_like(own), torch.zeros_like(own)
    for axis, step in enumerate(pair.step):
        both = (pair.weight * pair.weight.roll(1, axis)).index_fill_(axis, own.new_zeros(1, dtype=torch.long), 0)
        slope, missed = ((image - image.roll(1, axis)) * both / step for image in (own, residual.values))
        shared.addcmul_(slope, slope - missed)
        edges.addcmul_(slope, slope)
    if not edges.sum() > 0:
        return state
    share = local_ratio(energy, shared, edges, shared.sum() / edges.sum(), POOLING).clamp(LEAST_SHARE, 1)
    edges = residual.slopes.square().sum(0)
    squares = edges * residual.values.square()
    variance = (squares.sum() / edges.sum()).clamp_min(1e-12)
    louder = (local_ratio(energy, squares, edges, variance, POOLING) / variance).clamp_min(1)
    return replace(state, residual=replace(residual, slopes=residual.slopes * share * louder.rsqrt()))
