"""Learned fields are seen where the drift has carried them. These go between that frame and the model's own."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Flow, Model
from ..dynamics.response import STEPS, drift_flow
from ..geometry import separable
from ..geometry.basis import Basis
from ..geometry.grid import mesh
from ..noise.fields import FieldNoise
from .covariance import Fields
from .design import relative
from .space import knot_level

REFINED, REFINEMENTS = 24, 2
"""The leading fields are corrected so many times by solving the full system along them. Each leaves about a third."""
PERTURBATION = 0.01
"""In gaps between knots: linear, but well above rounding."""


def uncarried(model: Model, basis: Basis, seen: Fields) -> tuple[Fields, Float[Tensor, "d *nodes"] | None]:
    """The noise fields that the model's drift turns into those `seen`, and the drift's displacement.

    Noise acts all along the way, so on average it is carried by half of the drift.
    """
    if model.momentum is None:
        return seen, None
    flow, dim = drift_flow(model), basis.grid.dim
    band, drift = flow.band, flow.displacements(seen.new_zeros(1, STEPS, model.processes))[0]
    knots = (level := knot_level(basis)).axes
    points = (mesh(knots, seen) - band.read(drift, knots) / 2).expand(len(seen) * dim, dim, *basis.knots)
    moved = level.sampled(seen.flatten(0, 1))(points).view_as(seen)
    slopes = [band.read(slope, knots) for slope in separable.partials(band.local, drift)]
    fields = moved + sum(slope * part for slope, part in zip(slopes, moved.split(1, 1), strict=True)) / 2

    leading, nodes = slice(0, REFINED), tuple(max(m, 2 * k) for m, k in zip(band.nodes, basis.knots, strict=True))
    sizes = PERTURBATION * basis.pitch / seen[leading].flatten(1).abs().amax(1)
    scaled = torch.nn.functional.pad(torch.diag(sizes / STEPS), (0, 0, 0, 1))[:, None].expand(-1, STEPS, -1)
    for _ in range(REFINEMENTS):
        perturbed = Flow(replace(model, noise=FieldNoise(fields[leading], box=basis.bounds)), nodes, 2 * flow.substeps)
        ends = torch.cat([perturbed.displacements(part) for part in scaled.split(4)])
        found = relative(perturbed.band, ends[-1], ends[:-1] - ends[-1], basis) / sizes[:, None]
        fields[leading] += seen[leading] + basis.vectors(found, basis.at_knots)
    return fields, drift


def carried_tensors(model: Model, tensors: Float[Tensor, "*grid d d"]) -> Float[Tensor, "*grid d d"]:
    """From the covariance of a displacement e to that of the map, drift(x + e(x))."""
    if model.momentum is None:
        return tensors
    flow = drift_flow(model)
    drift = flow.displacements(tensors.new_zeros(1, STEPS, model.processes))[0]
    slopes = torch.stack([flow.band.interpolate(x) for x in separable.partials(flow.band.local, drift)], -1)
    jacobian = slopes.movedim(0, -2) + torch.eye(model.grid.dim).to(tensors)
    return jacobian @ tensors @ jacobian.mT
