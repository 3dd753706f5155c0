"""The default estimator: maximum marginal likelihood over the profiles that the images constrain."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from .intervals import Variances, inverse
from .likelihood import Likelihood

FAINTEST = 0.25
"""In voxels: a profile that would show at this amplitude is constrained, however still the cohort."""


def most_likely(likelihood: Likelihood, grid: Grid, time: float) -> tuple[Variances, Tensor]:
    """The squared amplitudes, and the likelihood's whole parameter vector.

    A profile is unconstrained if the cohort could not tell twice the typical amplitude from none. It is left out of
    the fit, where it could only grow without bound on the errors of the model.
    """
    freedom, start = likelihood.design.freedom, likelihood.first_guess()
    draws = (likelihood.count - 1) * (1 if freedom.anisotropic else grid.dim)
    error = likelihood.slope(start).information.diagonal().rsqrt()
    obscuring = error - start * (2 / draws) ** 0.5
    free = 2 * obscuring < (4 * start).clamp_min((FAINTEST * min(grid.step)) ** 2 / time)
    free[-2:] = True
    parameters = likelihood.maximise(start, free)
    slope = likelihood.slope(parameters)

    # Heavy tails scatter the subjects' gradients more than the Fisher information expects.
    covariance = inverse(slope.information, free)
    scatter = ((slope.gradients - slope.gradients.mean(0)) @ covariance).square().sum(0)
    active = (parameters > 0)[:-2]
    ratios = (scatter / covariance.diagonal())[:-2][active]
    widening = ratios.mean().clamp_min(1) if active.any() else torch.ones_like(scatter[0])
    return Variances(parameters[:-2], covariance[:-2, :-2] * widening, free[:-2], max(draws, 1)), parameters
