"""How well the fitted noise accounts for the cohort, and for each subject."""

import torch
from torch import Tensor

from .evidence import split
from .likelihood import Likelihood
from .observation import Observation

MOST_JUDGED = 64


def atypicality(likelihood: Likelihood, parameters: Tensor, count: int) -> Tensor:
    """Each subject's squared deformation over what the model expects: the larger of that within the noise fields and
    that in all that the image shows. It is near 1 for a typical subject."""
    ratios = parameters.new_zeros(count)
    for group, fields, variances, factor in likelihood.factors(parameters):
        white = torch.linalg.solve_triangular(factor, group.readings.T, upper=False)
        scaled = torch.linalg.solve_triangular(factor, (fields * variances[:, None].sqrt()).flatten(1), upper=False)
        within = (scaled.T @ white).square().sum(0) / scaled.square().sum().clamp_min(1)
        ratios[group.subjects] = torch.maximum(within, white.square().mean(0))
    return ratios


def explained_variance(observation: Observation, likelihood: Likelihood, parameters: Tensor, free: Tensor) -> float:
    """The share of held-out subjects' squared difference from their reference that moving along the fields removes.

    The amplitudes are fitted again without those subjects. Gain, bias field and drift are taken out of both sides.
    """
    alignment, view, design = observation.alignment, observation.view, likelihood.design
    training, held_out = split(observation.groups)
    parameters = Likelihood(training, design).maximise(parameters, free, tolerance=2.0)[0]
    subjects = sorted(subject for group in held_out for subject in group.subjects)[:MOST_JUDGED]
    moves = alignment.parameters[:, : view.moving]
    still = alignment.parameters.clone()
    still[:, : view.moving] = alignment.spans[:, None] * moves.mean(0)
    moved = still.clone()
    judged = Likelihood([group.subset(set(subjects)) for group in held_out], design)
    for group, fields, variances, factor in judged.factors(parameters):
        weights = torch.cholesky_solve(group.readings.T, factor).T @ (fields * variances[:, None]).flatten(1)
        moved[group.subjects, : view.moving] += weights.to(moved) @ design.columns(group.time).flatten(1).T
    before = after = 0.0
    for reference, batch in alignment.pairs(view, subjects):
        observed = view.observe(alignment.cohort.standardised(batch))
        before += float(reference.misfit(still[batch], observed)[0].sum())
        after += float(reference.misfit(moved[batch], observed)[0].sum())
    return 1 - after / before if before > 1e-8 * view.weight.numel() * len(subjects) else 0.0
