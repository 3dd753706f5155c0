"""How the mean image answers to the amplitudes, to first order: a field sigma adds sigma . grad(sigma . grad I) / 2.

That is enough to scale the parameters for mermaid's optimizers, and to serve as the Jacobian of Gauss-Newton steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.pixel_moments import pixel_derivatives, pixel_profiles
from ..dynamics.transport import advection
from ..estimation.matching import SETTLED, Mismatch, clearing
from ..geometry.grid import Grid
from ..geometry.separable import along, partials
from ..noise.base import Noise
from ..solvers.bounded import newton

STRONGEST = 0.35
"""The largest displacement, in widths of its profile. Any mismatch that the drift leaves is lessened by blur, so a fit
needs a bound. Past about this one, the terms of fourth order that the moments leave out are over a tenth."""
DAMPING = 1e-4
"""Of the largest curvature, added to all. A profile with under 1% of the strongest's effect stays near its start."""
WORTH_A_STEP = 3e-3
"""Of the misfit. Where no noise explains the target, smaller gains would only chase what the drift has left."""
LEAST_AMPLITUDE = 1e-3
"""In voxels. It is added in quadrature, so that the root of a variance of zero has a derivative."""


def blur_jacobian(image: Float[Tensor, "*grid"], noise: Noise, grid: Grid) -> Float[Tensor, "amplitudes voxels"]:
    """The change in the mean `image` for a unit change in each squared amplitude."""
    index = torch.from_numpy(noise.amplitude_index(grid.dim)).to(image.device)
    rows = image.new_zeros(torch.as_tensor(noise.amplitudes).numel(), image.numel())
    for term, own in zip(noise.terms, index.split([len(x.owners(grid.dim)) for x in noise.terms], 1), strict=True):
        by_axis = own.view(len(own), term.count(grid.dim), -1).unbind(2)
        for part, places in zip(_second_derivatives(image, term, grid), by_axis, strict=True):
            for phase in places:
                rows.index_add_(0, phase, part.flatten(1), alpha=0.5 / len(places))
    return rows


def _second_derivatives(image: Tensor, term: Noise, grid: Grid) -> Iterator[Tensor]:
    """Along each vector field of one family, or along each axis in turn for all its scalar profiles."""
    derivatives, profiles = pixel_derivatives(grid, image), pixel_profiles(term, grid, image)
    if term.vectors:
        yield advection(profiles, advection(profiles, image[None], derivatives), derivatives)
        return
    for axis, slope in enumerate(partials(derivatives, image), -grid.dim):
        yield profiles * along(derivatives[axis], profiles * slope, axis)


def peaks_of(noise: Noise, grid: Grid, like: Tensor) -> Tensor:
    """The largest displacement for a unit of each amplitude. That of a scalar profile is taken as 1."""
    peaks = [
        pixel_profiles(term, grid, like).square().sum(1).flatten(1).amax(1).sqrt().clamp_min(1e-12)
        if term.vectors
        else like.new_ones(term.count(grid.dim))
        for term in noise.terms
    ]
    return _by_amplitude(torch.cat(peaks), noise)


def upper_bounds(noise: Noise, grid: Grid, like: Tensor) -> Tensor:
    """How large a match of the mean may make each of the amplitudes in `noise`."""
    widths = _by_amplitude(torch.from_numpy(noise.lengths(grid)).to(like), noise)
    given = torch.as_tensor(noise.amplitudes).to(like).abs()
    return torch.maximum(2 * given, STRONGEST * widths / peaks_of(noise, grid, like))


def _by_amplitude(of_profiles: Tensor, noise: Noise) -> Tensor:
    return (of_profiles if noise.amplitudes.ndim == 1 else of_profiles[:, None]).expand(noise.amplitudes.shape)


@dataclass(frozen=True)
class BlurMismatch(Mismatch):
    """Its Jacobian is only that of `blur_jacobian`, so the gradient comes from the forward model itself."""

    variances: Tensor
    noise: Noise
    image: Tensor

    @cached_property
    def gradient(self) -> Tensor:
        return torch.autograd.grad(self.value, self.variances)[0]

    @cached_property
    def hessian(self) -> Tensor:
        normal = self.jacobian @ self.jacobian.T
        return normal + torch.diag(DAMPING * normal.diagonal().max().expand(len(normal)))


@torch.enable_grad()
def match_blur(
    mean_of: Callable[[Noise], Tensor],
    noise: Noise,
    bounds: Tensor,
    target: Tensor,
    grid: Grid,
    mask: Tensor | None,
    correlate: bool,
) -> tuple[Noise, Tensor]:
    """The amplitudes whose mean image is nearest to `target`, up to gain and offset if `correlate`, and that image."""
    inside = torch.ones_like(target, dtype=torch.bool).flatten() if mask is None else mask.flatten() > 0
    wanted, peaks = target.flatten()[inside].double(), peaks_of(noise, grid, target).flatten().double()
    cleared = clearing(inside, [torch.ones_like(wanted), wanted] if correlate else [])

    def expand(point: Tensor) -> BlurMismatch:
        """At these variances of the displacements at the fields' peaks."""
        variances = point.detach().requires_grad_()
        amplitudes = (
            ((variances + (LEAST_AMPLITUDE * min(grid.step)) ** 2).sqrt() / peaks).to(target).view(bounds.shape)
        )
        image = mean_of(noise.with_amplitudes(amplitudes))
        return BlurMismatch(
            cleared((image - target).flatten()),
            lambda: cleared(blur_jacobian(image.detach(), noise, grid)) / peaks[:, None] ** 2,
            variances,
            noise.with_amplitudes(amplitudes.detach()),
            image.detach(),
        )

    @torch.no_grad()
    def tolerance(at: BlurMismatch) -> float:
        return float(SETTLED * at.variances @ at.hessian @ at.variances + WORTH_A_STEP * at.value)

    start, most = ((torch.as_tensor(x).detach().to(peaks).flatten() * peaks) ** 2 for x in (noise.amplitudes, bounds))
    found = newton(expand, start, tolerance, upper=most)[1]
    return found.noise, found.image
