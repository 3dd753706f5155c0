"""How well the fitted noise accounts for the cohort, and for each subject."""

import torch
from torch import Tensor

from .groupwise import Groupwise
from .marginal import Parameters
from .mixed import MixedModel
from .observations import split
from .sweeping import batches_of

MOST_JUDGED = 64
"""Held-out subjects, who give the explained variance to about 1%."""


def atypicality(model: MixedModel, parameters: Parameters, excess: Tensor) -> Tensor:
    """Each subject's squared deformation over what the model expects, which is near 1 if the subject is typical.

    It is the largest of that ratio along the noise fields, that in all the deformation that the image shows, and the
    `excess` of what no deformation explains.
    """
    ratios, first = parameters.noise.new_zeros(len(excess)), model.first_guess()
    # In all but noiseless images the model's own small errors would otherwise set the scale.
    remainder, noise = (
        torch.maximum(parameters.remainder, 10 * first.remainder),
        torch.maximum(parameters.noise, first.noise),
    )
    for law in model.marginals(parameters._replace(remainder=remainder, noise=noise)):
        fields = law.active < len(model.design.owners)
        along = (law.matched - law.predictions @ law.overlap).square() @ (law.variances * fields)
        expected = (law.posterior * law.overlap)[fields].sum().clamp_min(1)
        ratios[law.group.subjects] = torch.maximum(along / expected, law.distances() / len(law.diagonal))
    return torch.maximum(ratios, excess)


def predicted_moves(model: MixedModel, parameters: Parameters, constrained: Tensor) -> tuple[list[int], Tensor, Tensor]:
    """Held-out subjects, and what the pose alone and what all effects predict of them once refitted on the others."""
    design, (training, held_out) = model.design, split(model.groups)
    parameters = MixedModel(training, design).maximise(parameters, constrained, tolerance=0.1).parameters
    judged = set(sorted(subject for group in held_out for subject in group.subjects)[:MOST_JUDGED])
    subjects, posed, moved = [], [], []
    for law in MixedModel([group.subset(judged) for group in held_out], design).marginals(parameters):
        effects = design.effects(law.group.time)[law.active]
        subjects += law.group.subjects
        posed.append((law.predictions * (law.active >= len(design.owners))).to(effects) @ effects)
        moved.append(law.predictions.to(effects) @ effects)
    return subjects, torch.cat(posed), torch.cat(moved)


def explained_variance(state: Groupwise, subjects: list[int], posed: Tensor, moved: Tensor) -> float:
    """The share of the squared difference from their reference that `subjects` lose from `posed` to `moved`.

    Both are coefficients beyond the drift. Gain and bias field are taken out of both sides.
    """
    drift = state.spans[subjects, None].to(moved) * state.velocities.mean(0)
    shading, sums, done = state.unknowns[subjects, moved.shape[1] :], moved.new_zeros(2), 0
    for batch in batches_of(state.dataset, state.shared, subjects):
        observed, rows = state.scale.observe(state.dataset.images, batch), slice(done, done := done + len(batch))
        for i, moves in enumerate((posed, moved)):
            at = state.compare(batch, torch.cat([drift[rows] + moves[rows], shading[rows]], 1), observed)
            sums[i] += ((at.warped - at.target).square() * at.weight).sum()
    before, after = sums.tolist()
    return float(1 - after / before) if before > 1e-8 * at.target[0].numel() * len(subjects) else 0.0
