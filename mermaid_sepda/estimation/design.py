"""Expresses noise fields, carried along by the drift, in the basis of the registrations.

Only the response to each Wiener path's endpoint is used. The response to the path's shape is no larger than the
second-order terms, so its variance says more about those than about the amplitudes.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..dynamics.flow import Flow, Model
from ..dynamics.response import Response, respond
from ..errors import InputError
from ..geometry import separable
from ..geometry.band import Band
from ..geometry.basis import Basis
from ..noise.base import MAX_PROFILES, Noise, phase_shares


@dataclass(frozen=True)
class VarianceStructure:
    """Which amplitudes may differ: those along different axes, and those in each of `phases` parts of `duration`."""

    dim: int
    anisotropic: bool = False
    phases: int = 1
    duration: float = 1.0

    def check(self, noise: Noise) -> None:
        if self.anisotropic and any(term.vectors for term in noise.terms):
            raise InputError("anisotropic needs scalar profiles: a vector field has its own direction.")
        if noise.count(self.dim) * self.phases * self.dim**self.anisotropic > MAX_PROFILES:
            raise InputError(
                f"That is over {MAX_PROFILES} amplitudes: use fewer profiles or phases, or isotropic noise."
            )

    def owners(self, noise: Noise, like: Tensor) -> Int[Tensor, " w"]:
        """For each Wiener process, which of a phase's variances it has."""
        owners = torch.from_numpy(noise.owners(self.dim)).to(like.device)
        return torch.arange(len(owners), device=like.device) if self.anisotropic else owners

    def shaped(self, values: Tensor) -> Tensor:
        """One value for each fitted variance, in the shape of `Noise.amplitudes`."""
        table = values.view(self.phases, -1, self.dim**self.anisotropic)
        return table if self.phases > 1 else table[0].squeeze(1)

    def exposure(self, time: float, like: Tensor) -> Float[Tensor, " phases"]:
        """How long each phase has acted by `time`."""
        return torch.from_numpy(phase_shares(self.phases, self.duration, np.array([0, time]))[0] * time).to(like)

    def loading(self, owners: Tensor, time: float) -> Float[Tensor, "w q"]:
        """From the fitted variances to that of each Wiener process's effect at `time`."""
        own = torch.nn.functional.one_hot(owners).double()
        return torch.kron(self.exposure(time, own)[None], own)


@dataclass(frozen=True)
class Design:
    """The displacement that each field gives per root of time, at a few `horizons` between which it is interpolated.

    The `pose` has d shifts that share one variance, and then turns that share another.
    """

    structure: VarianceStructure
    owners: Int[Tensor, " w"]
    horizons: list[float]
    stacked: Float[Tensor, "horizons w k"]
    pose: Float[Tensor, "m k"]

    @property
    def size(self) -> int:
        """The number of the fields' variances."""
        return self.structure.phases * (int(self.owners.max()) + 1)

    def columns(self, time: float) -> Float[Tensor, "w k"]:
        weights = self.stacked.new_tensor([np.interp(time, self.horizons, row) for row in np.eye(len(self.horizons))])
        return torch.tensordot(weights, self.stacked, 1)

    def effects(self, time: float) -> Float[Tensor, "w+m k"]:
        return torch.cat([self.columns(time), self.pose.to(self.stacked)])

    def loading(self, time: float) -> Float[Tensor, "w+m q+2"]:
        turns = torch.arange(len(self.pose), device=self.owners.device) >= self.structure.dim
        return torch.block_diag(self.structure.loading(self.owners, time), torch.stack([~turns, turns], 1).double())


def still_columns(noise: Noise, basis: Basis) -> Float[Tensor, "w k"]:
    """Without drift a field's displacement is minus itself. This is differentiable in centres and widths."""
    eye, parts = torch.eye(basis.grid.dim).to(basis.like), []
    for term in noise.terms:
        profiles = -basis.project(term.profiles(basis.grid, basis.samples, basis.like))
        parts.append(profiles if term.vectors else (eye[:, :, None] * profiles[:, None, None]).flatten(0, 1))
    return torch.cat(parts).flatten(1)


@dataclass(frozen=True)
class Carried:
    """A model's columns at the shortest, mean and longest of some times, and its response at the mean."""

    model: Model
    response: Response
    horizons: list[float]
    stacked: Float[Tensor, "horizons w k"]

    def design(self, structure: VarianceStructure, pose: Tensor) -> Design:
        return Design(structure, structure.owners(self.model.noise, pose), self.horizons, self.stacked, pose)


def carry(model: Model, basis: Basis, times: Tensor | None = None, flow: Flow | None = None) -> Carried:
    """`flow` is the model's `drift_flow`, if that is at hand."""
    response = respond(model, flow=flow, curved=False)
    if model.momentum is None:
        return Carried(model, response, [model.time], still_columns(model.noise, basis)[None])
    horizons = sorted({model.time} if times is None else {float(times.min()), model.time, float(times.max())})
    columns = []
    for time in horizons:
        at = response if time == model.time else respond(replace(model, time=time), curved=False)
        columns.append(relative(at.band, at.drift, at.sensitivity[0, :, 0] / time**0.5, basis))
    return Carried(model, response, horizons, torch.stack(columns))


def relative(band: Band, drift: Tensor, changes: Float[Tensor, "n d *nodes"], basis: Basis) -> Float[Tensor, "n k"]:
    """Small changes of the map as displacements e of the drifted reference: map(x) = drift map(x + e(x))."""
    dim = basis.grid.dim
    slopes = torch.stack(separable.partials(band.local, drift), -1).movedim(0, -2)
    undo = torch.linalg.inv(slopes + torch.eye(dim, dtype=slopes.dtype, device=slopes.device)).movedim((-2, -1), (0, 1))
    readers = band.reader(basis.samples)
    parts = [basis.project(separable.apply(readers, (undo * part[:, None]).sum(2))) for part in changes.split(32)]
    return torch.cat(parts).flatten(1)
