"""How the mean image answers to the amplitudes, to first order: each profile blurs it where it stands.

That is enough to scale the parameters for mermaid's optimizers, and to take Gauss-Newton steps that need no adjoint.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.pixel_moments import pixel_derivatives
from ..estimation.likelihood import bounded_step
from ..geometry.grid import Grid
from ..geometry.separable import along, partials
from ..noise.families import Noise

ITERATIONS = 12


def blurs(image: Float[Tensor, "*grid"], noise: Noise, grid: Grid) -> Float[Tensor, "amplitudes voxels"]:
    """The change in the mean `image` for a unit change in each squared amplitude."""
    derivatives, profiles = pixel_derivatives(grid, image), noise.profiles(grid, grid.axes, image)
    slopes = enumerate(partials(derivatives, image), -grid.dim)
    terms = (profiles * along(derivatives[axis], profiles * slope, axis) / 2 for axis, slope in slopes)
    by_axis = noise.amplitudes.ndim > 1 and noise.amplitudes.shape[-1] > 1
    rows = torch.stack(list(terms), 1) if by_axis else sum(terms, torch.zeros_like(profiles))
    return rows.reshape(-1, image.numel())


@torch.no_grad()
def match_blur(
    mean_of: Callable[[Noise], Tensor], noise: Noise, target: Tensor, grid: Grid, mask: Tensor | None, correlate: bool
) -> Noise:
    """The amplitudes whose mean image is nearest to `target`; up to gain and offset if `correlate`."""
    inside = torch.ones_like(target, dtype=torch.bool).flatten() if mask is None else mask.flatten() > 0
    wanted = target.flatten()[inside].double()
    free = torch.linalg.qr(torch.stack([torch.ones_like(wanted), wanted], 1))[0][:, : 2 * correlate]
    amplitudes = torch.as_tensor(noise.amplitudes).to(wanted)
    best, least = noise, float("inf")
    for _ in range(ITERATIONS):
        image = mean_of(noise)
        rows = torch.cat([(image - target).view(1, -1), blurs(image, noise, grid)])[:, inside].double()
        residual, jacobian = (rows - rows @ free @ free.T).tensor_split([1])
        misfit, before = residual.square().sum().item(), least
        if misfit < least:
            best, least = noise, misfit
        if not misfit < 0.999 * before:
            break
        normal, variances = jacobian @ jacobian.T, amplitudes.flatten().square()
        normal.diagonal().add_(1e-6 * normal.diagonal().max())  # holds profiles over flat background still
        step = bounded_step(normal, jacobian @ residual[0], variances)
        amplitudes = (
            (variances + step).clamp(0, 9 * max(variances.max().item(), min(grid.step) ** 2)).sqrt().view_as(amplitudes)
        )
        noise = noise.with_amplitudes(amplitudes.to(target))
    return best
