"""The energies that mermaid's optimizers minimise for the noise models.

mermaid's default step sizes and tolerances suit energies and parameters of about unit size. So each objective scales
its energy, and names the `unit` in which each amplitude is to be optimised, to bring the curvatures near one value.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dynamics.pixel_moments import pixel_derivatives
from ..estimation.fit import FittedModel
from ..geometry.grid import Grid
from ..geometry.separable import partials
from ..noise.base import Noise
from .blur import blurs

CURVATURE = 10.0
"""Plain sgd, at mermaid's learning rate and momentum, converges briskly at this and is stable up to 135."""

Similarity = Callable[[Tensor, Tensor], Tensor]


class MeanMismatch:
    """The similarity of the mean image to the target, plus the momentum's norm unless that is frozen."""

    def __init__(self, similarity: Similarity, target: Tensor, noise: Noise, grid: Grid, frozen: bool) -> None:
        amplitudes = torch.as_tensor(noise.amplitudes).to(target).abs()
        typical = amplitudes.square().mean().sqrt().clamp_min(0.3 * min(grid.step))
        rows = blurs(target, noise, grid) * typical**2
        # The measure's curvature for a unit change of the image, found along the direction that matters.
        blur = rows.sum(0).view_as(target)
        probe = blur * (0.1 * (target - target.mean()).norm() / blur.norm())
        rise = similarity(target + probe, target) + similarity(target - probe, target) - 2 * similarity(target, target)
        stiffness = (rise.abs() / probe.square().sum()).to(target)
        if frozen:
            self.gain = CURVATURE / (4 * stiffness * rows.square().sum(1).mean())
        else:  # the stiffest change of momentum is a uniform one, which shifts the image
            shift = max(slope.square().mean().item() for slope in partials(pixel_derivatives(grid, target), target))
            self.gain = 2 * CURVATURE * grid.scale**2 / (stiffness * shift)
        curvatures = 4 * self.gain * stiffness * rows.square().sum(1)
        floored = curvatures.clamp_min(0.1 * curvatures.mean()).view_as(amplitudes)
        self.unit, self.frozen = typical * (CURVATURE / floored).sqrt(), frozen

    def __call__(self, amplitudes: Tensor, momentum: Tensor, similarity: Tensor, regularity: Tensor) -> Tensor:
        return self.gain * (similarity if self.frozen else similarity + regularity)


class CohortLikelihood:
    """The negative log likelihood of the amplitudes for each subject, less its least value.

    The core fits the drift to the subjects' mean deformation before the amplitudes. Here that fit enters as the
    squared distance of the momentum from the fitted one, `drift`.
    """

    def __init__(self, fit: FittedModel, drift: Tensor | None, like: Tensor) -> None:
        assert fit.negative_log_likelihood is not None
        self.likelihood, self.count, self.drift = fit.negative_log_likelihood, fit.count, drift
        amplitudes = torch.as_tensor(fit.noise.amplitudes).to(like)
        self.constrained = torch.as_tensor(fit.constrained).to(like)
        typical = amplitudes.square().mean().sqrt().clamp_min(0.1 * min(fit.grid.step))
        self.unit = amplitudes.clamp_min(typical / 2) * self.constrained

    def __call__(self, amplitudes: Tensor, momentum: Tensor, similarity: Tensor, regularity: Tensor) -> Tensor:
        energy = 2 * self.likelihood(amplitudes) / self.count
        return energy if self.drift is None else energy + CURVATURE / 2 * (momentum - self.drift).square().sum()
