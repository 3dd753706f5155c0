"""The first-order moment equations on the pixel grid, as published:

    d<m>/dt = -ad*_<u> <m> + 1/2 sum_k ad*_sigma_k ad*_sigma_k <m>                  (20)
    d<I>/dt = -grad <I> . <u> + 1/2 sum_k grad(grad <I> . sigma_k) . sigma_k        (21)

Derivatives are mermaid's: central, and zero across the border. For scalar profiles, whose fields each lie along one
axis, the sums over k reduce to products of the profiles at neighbouring voxels. These are added up once, and the cost
of a time step does not depend on their number. Vector fields are summed over at each step, as written above.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchdiffeq import odeint_adjoint

from ..errors import ConvergenceError, InputError
from ..geometry import separable
from ..geometry.grid import Grid
from ..noise.base import Noise
from .transport import advection, coadjoint

MAX_STEPS = 2000
"""A hundred times mermaid's default: more than a drift across a large image needs."""
MAX_PROFILE_VALUES = 2**29
"""Of all profiles at the voxels: 2 GB."""
MAX_FIELD_VALUES = 2**24
"""Of all vector fields at the voxels. The adjoint of one time step keeps some tens of arrays of that size."""
STABLE = 2.5
"""The largest rate times time step allowed. The classical Runge-Kutta scheme is stable to about 2.8."""
GROWTH = 4.0
"""The adjoint runs the diffusion backwards. It restarts from a stored state before errors grow by e to this power,
which costs under two of float32's seven digits."""


def pixel_derivatives(grid: Grid, like: Tensor) -> list[Tensor]:
    """mermaid's derivative matrix for each axis."""
    matrices = [separable.central_difference(n) / h for n, h in zip(grid.shape, grid.step, strict=True)]
    return separable.tensors([np.pad(matrix[1:-1], ((1, 1), (0, 0))) for matrix in matrices], like)


def pixel_profiles(noise: Noise, grid: Grid, like: Tensor, most: int = MAX_PROFILE_VALUES) -> Tensor:
    """Every profile of one family at every voxel."""
    if (count := noise.count(grid.dim)) * grid.dim**noise.vectors * math.prod(grid.shape) > most:
        raise InputError(
            f"{count} profiles on an image of shape {grid.shape} pass the limit of {most} values for "
            "matching the mean image: use fewer profiles, or the likelihood."
        )
    return noise.profiles(grid, grid.axes, like)


def ito_coefficients(noise: Noise, grid: Grid, like: Tensor) -> Float[Tensor, "d 3 factors *grid"]:
    """For each axis j, 1/2 sum_k a_kj^2 psi_k phi_k, with phi_k read one voxel ahead along j, one behind, and in place.

    phi_k is a profile and a_kj its amplitude along j. The factors psi_k are phi_k and then its d derivatives. The
    first two are scaled to be the weights of the stencil f -> 1/2 sum_k a_kj^2 psi_k D_j(phi_k f).
    """
    table, profiles = noise.table(like, grid.dim), pixel_profiles(noise, grid, like)
    factors = [profiles, *separable.partials(pixel_derivatives(grid, like), profiles)]

    def weights(amplitudes: Tensor, j: int, shift: int) -> Tensor:
        inner = torch.nn.functional.pad(like.new_ones(grid.shape[j] - 2), (1, 1)).view(-1, *[1] * (grid.dim - 1 - j))
        read = profiles.roll(shift, 1 + j) * (inner / (2 * grid.step[j]) if shift else 1)
        return torch.stack([torch.tensordot(amplitudes.square() / 2, psi * read, 1) for psi in factors])

    # The products are made again for the gradient: kept, they would outweigh the profiles many times over.
    terms = [
        checkpoint(weights, table[0, :, j], j, s, use_reentrant=False) for j in range(grid.dim) for s in (-1, 1, 0)
    ]
    return torch.stack(terms).unflatten(0, (grid.dim, 3))


class PixelMoments:
    """The right-hand side for the state (momentum `[1, d, *grid]`, images `[n, channels, *grid]`)."""

    def __init__(self, noise: Noise, grid: Grid, smooth: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self.grid, self.smooth = grid, smooth
        self.derivatives = pixel_derivatives(grid, like)
        if len(noise.weights(like, grid.dim)) > 1:
            raise InputError("The published moment equations take amplitudes that are constant in time.")
        none = like.new_zeros(grid.dim, 3, 1 + grid.dim, *grid.shape)
        self.coefficients = sum((ito_coefficients(x, grid, like) for x in noise.terms if not x.vectors), none)
        fields = [
            torch.einsum("k...,k->k...", pixel_profiles(x, grid, like, MAX_FIELD_VALUES), x.weights(like, grid.dim)[0])
            for x in noise.terms
            if x.vectors
        ]
        self.fields = torch.cat([like.new_zeros(0, grid.dim, *grid.shape), *fields])

    def __call__(self, time: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        momentum, images = state
        velocity = self.smooth(momentum)
        of_momentum = -coadjoint(velocity, momentum, self.derivatives)
        of_images = -advection(velocity, images, self.derivatives)
        slopes = separable.partials(self.derivatives, images)
        for axis, (ahead, behind, here) in enumerate(self.coefficients, -self.grid.dim):
            slope, component = slopes[axis], momentum[:, axis, None]
            following, preceding = momentum.roll(-1, axis), momentum.roll(1, axis)
            flux = ahead[0] * following - behind[0] * preceding + here[1:] * component
            source = ahead[1:] * (following[:, axis, None] + component)
            source = source - behind[1:] * (preceding[:, axis, None] + component)
            of_momentum = of_momentum + separable.along(self.derivatives[axis], flux, axis) + source
            of_images = of_images + ahead[0] * slope.roll(-1, axis) - behind[0] * slope.roll(1, axis)
        if len(self.fields):
            of_momentum = of_momentum + self._twice(coadjoint, momentum)
            of_images = of_images + self._twice(advection, images)
        return of_momentum, of_images

    def _twice(self, act: Callable[..., Tensor], state: Tensor) -> Tensor:
        """Half the sum over the vector fields of each one's action, taken twice."""
        fields = self.fields[:, None]
        return act(fields, act(fields, state, self.derivatives), self.derivatives).sum(0) / 2

    @torch.no_grad()
    def rates(self, momentum: Tensor) -> tuple[float, float]:
        """Bounds on the fastest oscillation by advection at the start, and on the fastest decay by diffusion."""
        speed = self.grid.to_index(self.smooth(momentum)).abs().sum(1).max()
        decay = self.grid.to_index(self.grid.to_index(self.coefficients[:, 2, 0])).sum(0)
        decay += self.grid.to_index(self.fields).abs().sum(1).square().sum(0) / 2
        return float(speed), float(decay.max())


def pixel_moments(
    images: Float[Tensor, "n channels *grid"],
    momentum: Float[Tensor, "1 d *grid"],
    noise: Noise,
    grid: Grid,
    smooth: Callable[[Tensor], Tensor],
    steps: int = 20,
    time: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The mean momentum and the mean images at `time`, with gradients by the adjoint method.

    Takes `steps` Runge-Kutta steps, or more where that many would be unstable. `smooth` turns momentum into velocity.
    """
    equations = PixelMoments(noise, grid, smooth, images)
    speed, decay = equations.rates(momentum)
    needed = time * math.hypot(speed, decay) / STABLE
    if not needed < MAX_STEPS:
        raise ConvergenceError(f"The momentum or the noise is too strong for {MAX_STEPS} time steps on this grid.")
    spans = max(1, math.ceil(time * decay / GROWTH))
    steps = max(steps, math.ceil(needed))
    times = torch.linspace(0, time, steps + 1, dtype=images.dtype, device=images.device)
    stored = torch.cat([times[: -1 : max(1, steps // spans)], times[-1:]])

    def time_grid(equations: object, state: object, span: Tensor) -> Tensor:
        inside = times[(times >= span.min()) & (times <= span.max())]
        return inside if span[0] < span[-1] else inside.flip(0)

    momenta, means = odeint_adjoint(
        equations,
        (momentum, images),
        stored,
        method="rk4",
        options={"grid_constructor": time_grid},
        adjoint_params=tuple(x for x in (equations.coefficients, equations.fields) if x.requires_grad),
    )
    if not (means[-1].isfinite().all() and momenta[-1].isfinite().all()):
        raise ConvergenceError("The moment equations blew up: lower the momentum or take more time steps.")
    return momenta[-1], means[-1]
