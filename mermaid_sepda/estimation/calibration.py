"""Scales the amplitudes of a layout that is not the true one, so that it moves each place as much as the subjects do.

Subjects' displacements are correlated in ways that a wrong layout can only imitate, and the most
likely imitation is too large in some places and too small in others. The likelihood's mix of scales is kept, and its
size is matched to the subjects' own second moments.
"""

import torch
from torch import Tensor

from ..geometry.basis import Basis
from .marginal import Parameters
from .mixed import MixedModel

STEPS = 40
"""Of Richardson and Lucy's iteration. More would only chase sampling error."""
MISMATCH = 0.15
"""How far the model's variance map may be from the subjects', beyond sampling error, for the layout to stand.
The expansion to first order leaves up to a third of this where the layout is right."""


MOST_FACTOR = 100.0
"""Either way. A profile that the subjects hardly show could otherwise be driven to zero or without bound."""


def calibration(model: MixedModel, parameters: Parameters, basis: Basis, time: float) -> Tensor | None:
    """A factor for each fitted variance, by multiplicative steps that keep it positive; None if none is called for."""
    design, dim, columns = model.design, basis.grid.dim, model.design.columns(time)
    count, every = len(columns), len(design.effects(time))
    seen, expected = parameters.noise.new_zeros(every, every), parameters.noise.new_zeros(every)
    for law in model.marginals(parameters):
        subjects = len(law.predictions)
        seen[law.active[:, None], law.active] += law.predictions.T @ law.predictions + subjects * law.posterior
        expected[law.active] += subjects * law.variances
    at = basis.at(basis.samples)
    fields, mixed = (basis.vectors(c, at).flatten(2) for c in (columns, seen[:count, :count].to(columns) @ columns))
    wanted = (fields * mixed).sum((0, 1)).double().clamp_min(0)
    own = torch.nn.functional.one_hot(design.owners).to(wanted)
    parts = own.T @ (fields.square().sum(1) * expected[:count, None])
    sampling = 3 / (dim * model.count) ** 0.5  # about two standard errors of a variance
    if (parts.sum(0) - wanted).norm() <= (MISMATCH + sampling) * wanted.norm():
        return None
    factors = torch.ones_like(parts[:, 0])
    for _ in range(STEPS):
        ratio = wanted / (factors @ parts).clamp_min(1e-100)
        factors = factors * (parts @ ratio + 1e-100) / (parts.sum(1) + 1e-100)
    return factors.clamp(1 / MOST_FACTOR, MOST_FACTOR).repeat(design.structure.phases)
