"""How far the source's edges can be believed, place by place and direction by direction.

The Gauss-Newton Hessian counts every edge of the source as information. An edge that the target does not share, be it
noise or another person's sulcus, says nothing: integrating by parts shows that the true curvature of the mismatch
is the product of the two images' gradients. So along each axis of the local structure tensor, the source's gradient
is scaled by the share of it that the target repeats. That is the sandwich estimate, curvature^2 / score variance.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ..registration.problem import State
from .patches import Patches

DOUBT = 1.5
"""Standard errors by which a share must fall short of 1, so that white noise leaves nine edges in ten alone."""


def shared_slopes(state: State, patches: Patches) -> Float[Tensor, "d *points"]:
    """The slopes of the standardised residual, as far as the posterior counts on them."""
    slopes, misfit, at = state.slopes[0], state.misfit, state.comparison
    weights = misfit.weights[0]
    residual = torch.where(weights > 0, misfit.gradient[0] / weights, 0)
    least = _corners(weights, lambda a, b, _: torch.minimum(a, b)).sqrt_()
    own, missed = (_slopes(image, at.level.step).mul_(least) for image in (at.warped[0], residual))
    pairs = (own, own), (own, missed), (missed, missed)
    tensors = [torch.stack([patches.mean(row * b) for row in a]).movedim((0, 1), (-2, -1)) for a, b in pairs]
    axes = torch.linalg.eigh(tensors[0]).eigenvectors
    strength, lacking, noise = ((axes * (tensor @ axes)).sum(-2) for tensor in tensors)
    strength = strength.clamp_min(1e-12 * float(strength.max()) + 1e-30)
    trust = 1 - ((lacking - DOUBT * (noise.relu() * strength / patches.count).sqrt()) / strength).clamp(0, 1)
    scaling = ((axes * trust[..., None, :]) @ axes.mT).movedim((-2, -1), (0, 1))
    return torch.stack([(patches.spread(row) * slopes).sum(0) for row in scaling])


def _slopes(image: Tensor, steps: tuple[float, ...]) -> Float[Tensor, "d *points"]:
    """The gradient at the corner before each point, which sees the finest texture."""
    return torch.stack(
        [
            _corners(image, lambda a, b, axis, i=i, h=h: (a - b) / h if axis == i else (a + b) / 2)
            for i, h in enumerate(steps)
        ]
    )


def _corners(image: Tensor, combine: Callable[..., Tensor]) -> Tensor:
    """Combines each point with the one before it, along one axis after another. The first have none, and give zero."""
    for axis in range(image.dim()):
        image = combine(image, image.roll(1, axis), axis)
        image.select(axis, 0).zero_()
    return image
