"""How the final map answers to each noise field, to second order.

Each Wiener path is expanded in orthonormal polynomials of time. The full system is perturbed along one polynomial of
one field, with both signs: the central difference gives the sensitivity, and the second difference the curvature. So
the feedback of the noise on the velocity is kept. Then, with independent standard normal z,

    map = drift map + sum(amplitude * sensitivity * z) + sum(amplitude^2 * curvature) + terms of zero mean.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry.band import Band
from ..noise.base import phase_shares, unit_fields
from .flow import Flow, Model
from .resolution import NODES_PER_WIDTH, first_nodes, resolve
from .transport import advection

STEPS = 4
"""Increments in a phase. A staircase of n steps holds 1 - 1 / n^2 of the variance of the ramp, the weaker mode."""
PERTURBATION = {True: 0.05, False: 0.05**2}
"""In widths of the profile. Central differences err by its square and one-sided ones by itself: 0.25% either way."""
TOLERANCE = 0.02
"""In voxels rms, for the drift. No coarser than the sampler, whose draws these moments describe."""
NODES = {True: NODES_PER_WIDTH, False: 1.5}
"""For each width of a profile, by whether the curvature is wanted: a product of two, narrower by about root 2."""
NODES_AT_ONCE, NODES_AT_ONCE_ACCELERATOR = 2**14, 2**21
"""Of all fields that are solved for together: what a processor's cache holds, and what keeps a GPU busy."""
MAX_VALUES = 2**29
"""Of a response that is held whole: 2 GB."""
MAX_NODE_STEPS = 2**28
"""Fields times nodes times substeps, with a drift: a few minutes on one core."""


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

    def covariance(self, variances: Float[Tensor, "phases w"]) -> Float[Tensor, "d d *nodes"]:
        parts = self.sensitivity.unbind(3)
        return torch.stack([torch.stack([torch.tensordot(variances, (a * b).sum(2), 2) for b in parts]) for a in parts])


def drift_flow(model: Model, phases: int = 1, curved: bool = False) -> Flow:
    """A flow that resolves the drift and the profiles in `STEPS` increments a phase."""
    still = model.like.new_zeros(1, STEPS * phases, model.processes)
    return resolve(model, still, TOLERANCE, per_width=NODES[curved])


def respond(model: Model, phases: int = 1, flow: Flow | None = None, curved: bool = True) -> Response:
    """The expansion for unit amplitudes. With drift it costs 4 solves for each field and phase.

    `flow` gives the resolution to use, in place of a checked one. Unless `curved`, the curvature may be left at zero,
    which halves the cost.
    """
    whole = None
    for some, part in responses(model, phases, flow, curved, held=True):
        if whole is None:
            terms = (x.new_empty(phases, model.processes, *x.shape[2:]) for x in (part.sensitivity, part.curvature))
            whole = Response(part.band, part.drift, *terms)
        whole.sensitivity[:, some], whole.curvature[:, some] = part.sensitivity, part.curvature
    assert whole is not None
    return whole


def responses(
    model: Model, phases: int = 1, flow: Flow | None = None, curved: bool = True, held: bool = False
) -> Iterator[tuple[slice, Response]]:
    """As `respond`, for a few Wiener processes at a time. `held` says that the caller keeps them all."""
    if model.momentum is None:
        flow = Flow(model, first_nodes(model, NODES[curved]))
    else:
        flow = drift_flow(model, phases, curved) if flow is None else Flow(model, flow.band.nodes, flow.substeps)
    _check_size(flow, phases, held)
    like, nodes = model.like, math.prod(flow.band.nodes)
    batch = max(
        1, (NODES_AT_ONCE if like.is_cpu and model.momentum is not None else NODES_AT_ONCE_ACCELERATOR) // nodes
    )
    parts = unit_fields(flow.synthesise, model.processes, batch, like)
    return _still(flow, phases, parts) if model.momentum is None else _carried(flow, phases, parts, curved)


def _check_size(flow: Flow, phases: int, held: bool) -> None:
    model, band = flow.model, flow.band
    size, drifts = phases * model.processes * math.prod(band.nodes), model.momentum is not None
    what = f"The response to {phases * model.processes} noise fields on {' x '.join(map(str, band.nodes))} nodes"
    advice = "Use fewer or wider fields, or average what simulate draws."
    if drifts and size * flow.substeps > MAX_NODE_STEPS:
        raise InputError(f"{what}, in {flow.substeps} substeps, is past the limit of {MAX_NODE_STEPS} in all. {advice}")
    if held and size * model.grid.dim * (2 + drifts) > MAX_VALUES:
        raise InputError(f"{what} is past the limit of {MAX_VALUES} values. {advice}")


def _still(flow: Flow, phases: int, parts: Iterator[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Response]]:
    """Without drift the terms are known: a field sigma gives -sigma and (D sigma) sigma / 2 for each unit of time."""
    model, band, dim = flow.model, flow.band, flow.model.grid.dim
    shares = phase_shares(phases, model.noise.duration, np.array([0, model.time]))
    times = torch.from_numpy(shares * model.time).to(model.like).view(phases, *[1] * (dim + 2))
    for some, fields in parts:
        curvature = times / 2 * advection(fields, fields, band.local)
        yield some, Response(band, fields.new_zeros(dim, *band.nodes), (-times.sqrt() * fields).unsqueeze(2), curvature)


def _carried(
    flow: Flow, phases: int, parts: Iterator[tuple[slice, Tensor]], curved: bool
) -> Iterator[tuple[slice, Response]]:
    model, shapes = flow.model, _time_modes(flow.model, phases)
    lengths = torch.from_numpy(model.noise.lengths(model.grid)[model.noise.owners(model.grid.dim)]).to(model.like)
    still = model.like.new_zeros(1, STEPS * phases, model.processes)
    accurate_drift = flow.displacements(still)[0]
    # A difference of two solves shares most of their error, so it can take longer steps.
    flow = Flow(model, flow.band.nodes, math.ceil(flow.substeps / 2))
    drift = flow.displacements(still)[0]
    for some, fields in parts:
        peaks = fields.detach().flatten(1).abs().amax(1).clamp_min(1e-12)
        sizes = PERTURBATION[curved] * lengths[some] / math.sqrt(model.time) / peaks
        size, synthesise = sizes.view(-1, *[1] * (drift.dim() + 1)), partial(torch.tensordot, b=fields, dims=1)
        sensitivities, curvatures = [], []
        for modes in shapes:
            paths = (modes[:, :, None] * torch.diag(sizes)[:, None, None]).flatten(0, 1)  # for each field and mode
            ahead = (flow.displacements(paths, synthesise) - drift).unflatten(0, (len(fields), -1))
            behind = (flow.displacements(-paths, synthesise) - drift).view_as(ahead) if curved else -ahead
            sensitivities.append((ahead - behind) / (2 * size))
            curvatures.append(((ahead + behind) / (2 * size**2)).sum(1))
        yield some, Response(flow.band, accurate_drift, torch.stack(sensitivities), torch.stack(curvatures))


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
