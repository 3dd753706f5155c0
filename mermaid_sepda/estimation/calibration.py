"""Scales the amplitudes of a layout that is not the true one, so that it moves each place as much as the subjects do.

Subjects' displacements are correlated in ways that independent bumps on a lattice can only imitate, and the most
likely imitation is too large in some places and too small in others. The likelihood's mix of scales is kept, and its
size is matched to the subjects' own second moments.
"""

import torch
from torch import Tensor

from .basis import Basis
from .likelihood import Likelihood

STEPS = 40
MISMATCH = 0.15
"""How far the model's variance map may be from the subjects', beyond sampling error, for a given layout to stand."""


def calibration(likelihood: Likelihood, parameters: Tensor, basis: Basis, time: float, chosen: bool) -> Tensor | None:
    """A factor for each fitted variance, by multiplicative steps that keep it positive; None if none is called for."""
    design, dim = likelihood.design, basis.grid.dim
    columns = design.columns(time).flatten(1).T
    seen, expected = parameters.new_zeros(len(columns), len(columns)), parameters.new_zeros(len(columns))
    for law in likelihood.marginals(parameters):
        seen[law.active[:, None], law.active] += law.endpoints.T @ law.endpoints + len(law.endpoints) * law.posterior
        expected[law.active] += len(law.endpoints) * law.variances
    at = basis.at(basis.samples)
    fields, mixed = (
        basis.evaluate(c.unflatten(1, (dim, -1)), at).flatten(2) for c in (columns, seen.to(columns) @ columns)
    )
    wanted = (fields * mixed).sum((0, 1)).double().clamp_min(0)
    parts = (fields.square().sum(1) * expected[:, None]).unflatten(0, (-1, dim)).sum(1)
    if (
        not chosen
        and (parts.sum(0) - wanted).norm() <= (MISMATCH + 3 / (dim * likelihood.count) ** 0.5) * wanted.norm()
    ):
        return None
    factors = torch.ones_like(parts[:, 0])
    for _ in range(STEPS):
        ratio = wanted / (factors @ parts).clamp_min(1e-100)
        factors = factors * (parts @ ratio + 1e-100) / (parts.sum(1) + 1e-100)
    table = design.freedom.table(parameters[:-2])
    return factors.clamp(1e-2, 1e2)[:, None].expand_as(table).flatten()
