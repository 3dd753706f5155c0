"""The drift of a cohort whose template is unknown too, from how it has bent a known noise layout.

The images alone cannot tell a drift from a different template. But noise that acts early is carried and sheared by the
drift, so if the layout is right, the subjects' displacements are bent copies of its profiles. Real anatomy never
fits a layout that closely: then there is nothing to go by, and the drift is left at zero.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..dynamics.flow import Flow, Model
from ..dynamics.resolution import first_nodes
from ..errors import ConvergenceError
from ..geometry.band import Band
from ..geometry.basis import Basis
from .design import relative, still_columns
from .drift import fit_momentum
from .observations import Observations, split

ROUGH_FIT, CLOSE_FIT = 0.15, 0.04
"""The share of held-out subjects' deformation that the layout may leave unexplained, without and with the drift."""
NEEDED_FALL, LEAST_FALL = 0.85, 0.002
"""A spurious drift can mimic a little of the noise's own second-order terms, so a real one must do better."""
SUBJECTS_PER_FIELD = 3
"""With fewer, the subjects' deformations do not show the span of the fields."""
THRIFT = 0.03
"""The price of mean squared momentum. Rough momentum that moves nothing could otherwise bend profiles at will."""
STEPS, PERTURBATION = 2, 5e-3
"""Of the finite differences: time steps, and a size in widths that keeps them linear but above rounding."""


def hidden_drift(model: Model, group: Observations, basis: Basis) -> Tensor | None:
    """The momentum under which the layout explains the displacements clearly better, if there is one."""
    grid, like = model.grid, model.like
    count, length = model.processes, float(model.noise.lengths(grid).min())
    if SUBJECTS_PER_FIELD * count > min(group.values.shape):
        return None
    scale = group.evenness
    roots = [torch.linalg.qr(part.values * scale, mode="r")[1].T for (part,) in split([group])]
    training, held_out = (root / root.norm() for root in roots)

    def unexplained(columns: Tensor, observed: Tensor) -> Tensor:
        fields = group.project(columns.T) * scale[:, None]
        overlap, matched = fields.T @ fields, fields.T @ observed
        ridge = torch.diag(1e-6 * overlap.diagonal().max().detach().expand(len(overlap)))
        return 1 - (matched * torch.linalg.solve(overlap + ridge, matched)).sum()

    before = float(unexplained(still_columns(model.noise, basis), held_out))
    if not 2 * LEAST_FALL < before < ROUGH_FIT:
        return None
    fields = torch.eye(count + 1, count, dtype=like.dtype, device=like.device)
    scaled = (fields * PERTURBATION * length / STEPS)[:, None].expand(-1, STEPS, -1)

    def under(momentum: Tensor, observed: Tensor) -> Tensor:
        moving = replace(model, momentum=momentum)
        flow = Flow(moving, first_nodes(moving))
        moved = flow.displacements(scaled)
        return unexplained(
            relative(flow.band, moved[-1], (moved[:-1] - moved[-1]) / (PERTURBATION * length), basis), observed
        )

    def misfit(band: Band, momentum: Tensor) -> Tensor:
        # A drift u shifts a profile by u / 2 on average, which leaves about (u / length)^2 / 8 unexplained.
        return (
            4
            * length**2
            * (under(momentum, training).to(like) + THRIFT * (momentum * band.symbol.max()).square().mean())
        )

    try:
        momentum = fit_momentum(model, misfit)[0]
    except ConvergenceError:
        return None
    return momentum if under(momentum, held_out) < min(NEEDED_FALL * before - LEAST_FALL, CLOSE_FIT) else None
