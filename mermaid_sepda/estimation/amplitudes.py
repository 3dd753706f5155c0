"""The default estimator: maximum marginal likelihood over the profiles that the images constrain."""

from ..geometry.grid import Grid
from .intervals import Variances, inverse
from .marginal import Parameters
from .mixed import MixedModel, Scoring

FAINTEST = 0.25
"""In voxels: a profile that would show at this amplitude is constrained, however still the cohort."""


def most_likely(model: MixedModel, grid: Grid, time: float) -> tuple[Variances, Parameters]:
    """The squared amplitudes, and all of the model's parameters.

    A profile is unconstrained if the cohort could not tell twice the typical amplitude from none. It is left out of
    the fit, where it could only grow without bound on the errors of the model.
    """
    design, start = model.design, model.first_guess()
    draws = (model.count - 1) * int(design.owners.bincount().min())
    error = Parameters.of(Scoring(model, start).hessian.diagonal().rsqrt()).fields
    obscuring = error - start.fields * (2 / draws) ** 0.5
    constrained = 2 * obscuring < (4 * start.fields).clamp_min((FAINTEST * min(grid.step)) ** 2 / time)
    found = model.maximise(start, constrained)
    best, size = found.parameters, design.size

    # Heavy tails scatter the subjects' scores more than the Fisher information expects.
    free = Parameters(constrained, best.pose > 0, best.remainder >= 0, best.noise >= 0)
    covariance = inverse(found.hessian, free.vector)
    scatter = ((found.scores - found.scores.mean(0)) @ covariance).square().sum(0)
    ratios = (scatter / covariance.diagonal())[:size][best.fields > 0]
    widening = ratios.mean().clamp_min(1) if len(ratios) else 1.0
    return Variances(best.fields, covariance[:size, :size] * widening, constrained, max(draws, 1)), best
