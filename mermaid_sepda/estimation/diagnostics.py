"""How well the fitted noise accounts for the cohort, and for each subject."""

import torch
from torch import Tensor

from .evidence import split
from .likelihood import Likelihood
from .observation import Observation

MOST_JUDGED = 64


def atypicality(likelihood: Likelihood, parameters: Tensor, excess: Tensor) -> Tensor:
    """Each subject's squared deformation over what the model expects, which is near 1 if the subject is typical.

    It is the largest of that ratio along the noise fields, that in all the deformation that the image shows, and the
    `excess` of what no deformation explains.
    """
    ratios = parameters.new_zeros(len(excess))
    # In all but noiseless images the model's own small errors would otherwise set the scale.
    floors = likelihood.first_guess()[-2:] * parameters.new_tensor([10, 1])
    for law in likelihood.marginals(torch.cat([parameters[:-2], torch.maximum(parameters[-2:], floors)])):
        along = (law.matched - law.endpoints @ law.overlap).square() @ law.variances
        expected = (law.posterior * law.overlap).sum().clamp_min(1)
        ratios[law.group.subjects] = torch.maximum(along / expected, law.distances() / len(law.diagonal))
    return torch.maximum(ratios, excess)


def explained_variance(observation: Observation, likelihood: Likelihood, parameters: Tensor, free: Tensor) -> float:
    """The share of held-out subjects' squared difference from their reference that moving along the fields removes.

    The amplitudes are fitted again without those subjects. Gain, bias field and drift are taken out of both sides.
    """
    alignment, view, design = observation.alignment, observation.view, likelihood.design
    training, held_out = split(observation.groups)
    parameters = Likelihood(training, design).maximise(parameters, free, tolerance=0.1)
    subjects = sorted(subject for group in held_out for subject in group.subjects)[:MOST_JUDGED]
    still = alignment.parameters.clone()
    still[:, : view.moving] = alignment.spans[:, None] * still[:, : view.moving].mean(0)
    moved = still.clone()
    for law in Likelihood([group.subset(set(subjects)) for group in held_out], design).marginals(parameters):
        moved[law.group.subjects, : view.moving] += (
            law.endpoints.to(moved) @ design.columns(law.group.time).flatten(1).T[law.active]
        )
    sums = still.new_zeros(2)
    for reference, batch in alignment.pairs(view, subjects):
        observed = alignment.observed(view, batch)
        for i, state in enumerate((still, moved)):
            sums[i] += (reference.compare(state[batch], observed).residual.square() * view.weight).sum()
    before, after = sums.tolist()
    return float(1 - after / before) if before > 1e-8 * view.weight.numel() * len(subjects) else 0.0
