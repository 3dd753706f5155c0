"""How the mean image answers to the amplitudes, to first order: each profile blurs it where it stands.

That is enough to scale the parameters for mermaid's optimizers, and to serve as the Hessian of quasi-Newton steps.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.pixel_moments import pixel_derivatives, pixel_profiles
from ..geometry.grid import Grid
from ..geometry.separable import along, partials
from ..noise.base import Noise
from ..solvers.bounded import nonnegative_step

STRONGEST = 0.35
"""In profile widths. Any mismatch that the drift leaves is lessened by blur, so a fit needs a bound."""
ITERATIONS = 12
SETTLED = 3e-3
"""A step that promises under this share of the misfit, or is under this share of the variances, is not taken."""


def blurs(image: Float[Tensor, "*grid"], noise: Noise, grid: Grid) -> Float[Tensor, "amplitudes voxels"]:
    """The change in the mean `image` for a unit change in each squared amplitude."""
    derivatives, profiles = pixel_derivatives(grid, image), pixel_profiles(noise, grid, image)
    slopes = enumerate(partials(derivatives, image), -grid.dim)
    terms = (profiles * along(derivatives[axis], profiles * slope, axis) / 2 for axis, slope in slopes)
    by_axis = noise.amplitudes.ndim > 1 and noise.amplitudes.shape[-1] > 1
    rows = torch.stack(list(terms), 1) if by_axis else sum(terms, torch.zeros_like(profiles))
    return rows.reshape(-1, image.numel())


def ceiling_of(noise: Noise, grid: Grid, like: Tensor) -> Tensor:
    """How large a match of the mean may make each of the amplitudes in `noise`."""
    amplitudes = torch.as_tensor(noise.amplitudes).to(like).abs()
    lengths = torch.from_numpy(noise.lengths(grid)).to(like)
    return torch.maximum(2 * amplitudes, STRONGEST * (lengths if amplitudes.dim() == 1 else lengths[:, None]))


@torch.enable_grad()
def match_blur(
    mean_of: Callable[[Noise], Tensor],
    noise: Noise,
    ceiling: Tensor,
    target: Tensor,
    grid: Grid,
    mask: Tensor | None,
    correlate: bool,
) -> tuple[Noise, Tensor]:
    """The amplitudes whose mean image is nearest to `target`, up to gain and offset if `correlate`, and that image."""
    inside = torch.ones_like(target, dtype=torch.bool).flatten() if mask is None else mask.flatten() > 0
    wanted = target.flatten()[inside].double()
    free = torch.linalg.qr(torch.stack([torch.ones_like(wanted), wanted], 1))[0][:, : 2 * correlate]
    voxel, most = min(grid.step) ** 2, ceiling.flatten().square().to(wanted)

    def cleared(images: Tensor) -> Tensor:
        rows = images[..., inside].double()
        return rows - rows @ free @ free.T

    def evaluate(variances: Tensor) -> tuple[Noise, Tensor, Tensor]:
        trial = noise.with_amplitudes((variances + 1e-6 * voxel).sqrt().to(target).view(noise.amplitudes.shape))
        image = mean_of(trial)
        return trial, image.detach(), cleared((image - target).flatten()).square().sum() / 2

    variances = torch.as_tensor(noise.amplitudes).detach().to(wanted).flatten().square().requires_grad_()
    best, image, misfit = evaluate(variances)
    for _ in range(ITERATIONS):
        (gradient,) = torch.autograd.grad(misfit, variances)
        jacobian, here = cleared(blurs(image, noise, grid)), variances.detach()
        normal = jacobian @ jacobian.T
        normal.diagonal().add_(1e-4 * normal.diagonal().max())  # holds profiles over flat background still
        held = (here >= 0.999 * most) & (gradient < 0)
        normal.diagonal()[held] *= 1e6
        step = torch.minimum(nonnegative_step(normal, gradient, here), most - here)
        while -(gradient @ step) > SETTLED * misfit and step.norm() > SETTLED * here.norm():
            variances = (here + step).clamp_min(0).requires_grad_()
            if (trial := evaluate(variances))[2] < misfit:
                best, image, misfit = trial
                break
            step = step / 3
        else:
            break
    return best.with_amplitudes(best.amplitudes.detach()), image
