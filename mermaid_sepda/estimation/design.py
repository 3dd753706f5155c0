"""Expresses noise fields, carried along by the drift, in the basis that the evidence uses.

Only the response to each Wiener path's endpoint is used. The response to the path's shape is no larger than the
second-order terms, so its variance says more about those than about the amplitudes.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Flow, Model
from ..dynamics.response import Response, respond
from ..errors import InputError
from ..geometry import separable
from ..geometry.band import Band
from ..noise.families import Noise, phase_shares
from .basis import Basis

Columns = Float[Tensor, "p d k"]
"""The displacement that each field gives per root of time, at unit amplitude."""
MAX_VARIANCES = 2048


@dataclass(frozen=True)
class Freedom:
    """Which amplitudes may differ: those along different axes, and those in each of `phases` parts of `duration`."""

    dim: int
    anisotropic: bool = False
    phases: int = 1
    duration: float = 1.0

    def check(self, noise: Noise) -> None:
        if noise.count(self.dim) * self.phases * self.dim**self.anisotropic > MAX_VARIANCES:
            raise InputError(
                f"That is over {MAX_VARIANCES} amplitudes: use fewer profiles or phases, or isotropic noise."
            )

    def table(self, values: Tensor) -> Float[Tensor, "phases p 1_or_d"]:
        """Lays out one value for each fitted variance."""
        return values.view(self.phases, -1, self.dim**self.anisotropic)

    def shaped(self, values: Tensor) -> Tensor:
        """One value for each fitted variance, in the shape of `Noise.amplitudes`."""
        return self.table(values) if self.phases > 1 else self.table(values)[0].squeeze(1)

    def exposure(self, time: float, like: Tensor) -> Float[Tensor, " phases"]:
        """How long each phase has acted by `time`."""
        return torch.from_numpy(phase_shares(self.phases, self.duration, np.array([0, time]))[0] * time).to(like)


@dataclass(frozen=True)
class Design:
    """The columns at a few `horizons`, between which they are interpolated."""

    freedom: Freedom
    horizons: list[float]
    stacked: Float[Tensor, "horizons p d k"]

    def columns(self, time: float) -> Float[Tensor, "k components fields"]:
        """A component is the fields that share an amplitude."""
        weights = self.stacked.new_tensor([np.interp(time, self.horizons, row) for row in np.eye(len(self.horizons))])
        fields = 1 if self.freedom.anisotropic else self.freedom.dim
        return torch.tensordot(weights, self.stacked, 1).flatten(0, 1).T.unflatten(1, (-1, fields))


def still_columns(noise: Noise, basis: Basis) -> Columns:
    """Without drift a field's displacement is its profile. This is differentiable in centres and widths."""
    profiles = -basis.project(noise.profiles(basis.grid, basis.samples, basis.like))
    eye = torch.eye(basis.grid.dim, dtype=profiles.dtype, device=profiles.device)
    return (eye[:, :, None] * profiles[:, None, None]).flatten(2)


def still_design(noise: Noise, basis: Basis, freedom: Freedom) -> Design:
    return Design(freedom, [1.0], still_columns(noise, basis)[None])


@dataclass(frozen=True)
class Carried:
    """A model's columns at the shortest, mean and longest of some times, and its response at the mean."""

    model: Model
    response: Response
    horizons: list[float]
    stacked: Float[Tensor, "horizons p d k"]

    def design(self, freedom: Freedom) -> Design:
        return Design(freedom, self.horizons, self.stacked)


def carry(model: Model, basis: Basis, times: Tensor | None = None, flow: Flow | None = None) -> Carried:
    """`flow` is the model's `drift_flow`, if that is at hand."""
    response = respond(model, flow=flow, curved=False)
    if model.momentum is None:
        return Carried(model, response, [model.time], still_columns(model.noise, basis)[None])
    horizons = sorted({model.time} if times is None else {float(times.min()), model.time, float(times.max())})
    columns = []
    for time in horizons:
        at = response if time == model.time else respond(replace(model, time=time), curved=False)
        endpoint = at.sensitivity[0, :, :, 0] / time**0.5
        columns.append(relative(at.band, at.drift, endpoint.flatten(0, 1), basis).unflatten(0, endpoint.shape[:2]))
    return Carried(model, response, horizons, torch.stack(columns))


def relative(band: Band, drift: Tensor, changes: Float[Tensor, "n d *nodes"], basis: Basis) -> Float[Tensor, "n k"]:
    """Small changes of the map as displacements e of the drifted reference: map(x) = drift map(x + e(x))."""
    dim = basis.grid.dim
    slopes = torch.stack(separable.partials(band.local, drift), -1).movedim(0, -2)
    undo = torch.linalg.inv(slopes + torch.eye(dim, dtype=slopes.dtype, device=slopes.device)).movedim((-2, -1), (0, 1))
    readers = band.reader(basis.samples)
    parts = [basis.project(separable.apply(readers, (undo * part[:, None]).sum(2))) for part in changes.split(32)]
    return torch.cat(parts).flatten(1)
