"""How far the source's edges can be believed, place by place and direction by direction.

The Gauss-Newton Hessian counts every edge of the source as information. An edge that the target does not share, be it
noise or another person's sulcus, says nothing: integrating by parts shows that the true curvature of the mismatch
is the product of the two images' gradients. So along each axis of the local structure tensor, the source's gradient
is scaled by the share of it that the target repeats, and scaled again where the residual is louder than on average.
A fit lines up some unrelated texture by chance, which is how a wrong local optimum looks, so a low share counts as
almost none.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from ..registration.problem import State
from .patches import Patches

CHANCE, SURE = 0.6, 0.92
"""Shares that count as none, and in full. A fit to unrelated texture reaches the first."""
LEAST_TRUST = 0.02
"""Keeps the Hessian's weights positive."""
DOUBT = 1.5
"""Standard errors by which a share must fall short of 1, so that white noise leaves the edges alone."""
LOUD = 1.3
"""Times the mean variance. A patch of white noise stays below it."""
POOLING = 0.1
"""A patch with this share of the typical edges is drawn halfway to the whole image."""


def shared_slopes(state: State) -> Float[Tensor, "d *grid"]:
    """The slopes of the standardised residual, as far as the posterior counts on them."""
    slopes, misfit, at = state.slopes[0], state.misfit, state.comparison
    edges = slopes.square().sum(0)
    if not edges.sum() > 0:
        return slopes
    patches, squares = Patches(at.level.grid, edges), edges * misfit.residual[0].square()
    variance = (squares.sum() / edges.sum()).clamp_min(1e-12)
    louder = (patches.ratio(squares, edges, variance, POOLING) / (LOUD * variance)).clamp_min(1)

    own = _slopes(misfit.whiten(misfit.weights.sqrt() * at.warped)[0], at.weight[0], at.level.step)
    missed = _slopes(misfit.residual[0], at.weight[0], at.level.step)
    pairs = (own, own), (own, missed), (missed, missed)
    tensors = [torch.stack([patches.mean(row * b) for row in a]).movedim((0, 1), (-2, -1)) for a, b in pairs]
    axes = torch.linalg.eigh(tensors[0]).eigenvectors
    strength, lacking, noise = ((axes * (tensor @ axes)).sum(-2) for tensor in tensors)
    strength = strength.clamp_min(1e-12 * float(strength.max()) + 1e-30)
    shortfall = (lacking - DOUBT * (noise.relu() * strength / patches.count).sqrt()) / strength
    trust = (1 - shortfall.clamp(0, 1)) * louder.rsqrt()[..., None]
    trust = (trust * ((trust - CHANCE) / (SURE - CHANCE)).clamp(0, 1)).clamp_min(LEAST_TRUST)

    scaling = ((axes * trust[..., None, :]) @ axes.mT).movedim((-2, -1), (0, 1))
    return torch.stack([(patches.spread(row) * slopes).sum(0) for row in scaling])


def _slopes(image: Tensor, weight: Tensor, steps: tuple[float, ...]) -> Float[Tensor, "d *grid"]:
    """The gradient at the corner before each voxel, which sees the finest texture; zero at the mask's rim."""
    whole = weight.sqrt()
    for axis in range(image.dim()):
        whole = whole * whole.roll(1, axis)
        whole.select(axis, 0).zero_()
    slopes = []
    for along, step in enumerate(steps):
        slope = image
        for axis in range(image.dim()):
            slope = (slope - slope.roll(1, axis)) / step if axis == along else (slope + slope.roll(1, axis)) / 2
        slopes.append(slope * whole)
    return torch.stack(slopes)
