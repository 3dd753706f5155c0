"""How the final map answers to each noise field, to second order.

Each Wiener path is expanded in orthonormal polynomials of time. The full system is solved with a small push along
one polynomial of one field, forwards and backwards: the difference gives the sensitivity and the sum gives the
curvature. So the feedback of the noise on the velocity is kept. Then, with independent standard normal z,

    map = drift map + sum(amplitude * sensitivity * z) + sum(amplitude^2 * curvature) + terms of zero mean.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.band import Band
from ..noise.base import phase_shares
from .flow import Flow, Model
from .resolution import NODES_PER_WIDTH, first_nodes, resolve
from .transport import advection

STEPS = 4
PUSH = 0.05
"""The size of a push, in widths of its profile."""
TOLERANCE = 0.02
NODES = {True: NODES_PER_WIDTH, False: 1.5}
"""For each width of a profile, by whether the curvature is wanted, which is narrower than the profile."""


@dataclass(frozen=True)
class Response:
    """The displacement of the drift, and the terms of the expansion, on the nodes of `band`."""

    band: Band
    drift: Float[Tensor, "d *nodes"]
    sensitivity: Float[Tensor, "phases w modes d *nodes"]
    curvature: Float[Tensor, "phases w d *nodes"]

    def mean(self, variances: Float[Tensor, "phases w"]) -> Float[Tensor, "d *nodes"]:
        """The mean displacement, given the squared amplitudes."""
        return self.drift + torch.tensordot(variances, self.curvature, 2)


def drift_flow(model: Model, phases: int = 1, curved: bool = False) -> Flow:
    """A flow that resolves the drift and the profiles in `STEPS` increments a phase."""
    still = model.like.new_zeros(1, STEPS * phases, model.processes)
    return resolve(model, still, TOLERANCE, per_width=NODES[curved])


def respond(model: Model, phases: int = 1, flow: Flow | None = None, curved: bool = True) -> Response:
    """The expansion for unit amplitudes. With drift it costs 4 solves for each field and phase.

    `flow` gives the resolution to use, in place of a checked one. Unless `curved`, the curvature may be left at zero,
    which halves the cost.
    """
    if model.momentum is None:
        return _still_response(model, phases, NODES[curved])
    flow = drift_flow(model, phases, curved) if flow is None else Flow(model, flow.band.nodes, flow.substeps)
    like, count, shapes = model.like, model.processes, _time_modes(model, phases)
    lengths = model.noise.lengths(model.grid)[model.noise.owners(model.grid.dim)]
    fields = model.noise.vector_fields(model.grid, flow.band.axes, like)
    peaks = fields.detach().flatten(1).abs().amax(1).clamp_min(1e-12)
    sizes = torch.from_numpy((PUSH if curved else PUSH / 20) * lengths / math.sqrt(model.time)).to(like) / peaks
    still = like.new_zeros(1, STEPS * phases, count)
    accurate_drift = flow.displacements(still)[0]
    # A difference of two solves shares most of their error, so it can take longer steps.
    flow = Flow(model, flow.band.nodes, math.ceil(flow.substeps / 2))
    drift = flow.displacements(still)[0]

    sensitivity = like.new_empty(phases, count, shapes.shape[1], *drift.shape)
    curvature = like.new_zeros(phases, count, *drift.shape)
    batch = max(1, (2**14 if like.is_cpu else 2**21) // math.prod(flow.band.nodes))
    for phase, first in product(range(phases), range(0, count, batch)):
        some = slice(first, first + batch)
        # One path for each field and time mode.
        pushes = (shapes[phase, :, :, None] * torch.diag(sizes[some])[:, None, None]).flatten(0, 1)
        size, chosen = sizes[some].view(-1, *[1] * (drift.dim() + 1)), partial(torch.tensordot, b=fields[some], dims=1)
        ahead = (flow.displacements(pushes, chosen) - drift).view_as(sensitivity[phase, some])
        behind = (flow.displacements(-pushes, chosen) - drift).view_as(ahead) if curved else -ahead
        sensitivity[phase, some] = (ahead - behind) / (2 * size)
        curvature[phase, some] = ((ahead + behind) / (2 * size**2)).sum(1)
    return Response(flow.band, accurate_drift, sensitivity, curvature)


def _still_response(model: Model, phases: int, per_width: float) -> Response:
    """Without drift the terms are known: a field sigma gives -sigma and (D sigma) sigma / 2 for each unit of time."""
    band, dim = Band(model.grid, first_nodes(model, per_width), model.kernel, model.like), model.grid.dim
    fields = model.noise.vector_fields(model.grid, band.axes, model.like)
    shares = phase_shares(phases, model.noise.duration, np.array([0, model.time]))
    lengths = torch.from_numpy(shares * model.time).to(fields).view(phases, *[1] * (dim + 2))
    curvature = lengths / 2 * advection(fields, fields, band.local)
    return Response(band, fields.new_zeros(dim, *band.nodes), (-lengths.sqrt() * fields).unsqueeze(2), curvature)


def _time_modes(model: Model, phases: int) -> Float[Tensor, "phases modes steps"]:
    """The Wiener increments along a constant and a ramp within each phase."""
    steps = STEPS * phases
    times = np.linspace(0, model.time, steps + 1)
    lengths = (phase_shares(phases, model.noise.duration, times) * model.time / steps).T
    middles = (times[1:] + times[:-1]) / 2
    centres = lengths @ middles / lengths.sum(1).clip(1e-30)
    shapes = np.stack([np.ones_like(lengths), middles - centres[:, None]], 1)
    norms = np.sqrt((shapes**2 * lengths[:, None]).sum(2, keepdims=True))
    return torch.from_numpy(shapes * lengths[:, None] / norms.clip(1e-9)).to(model.like)
