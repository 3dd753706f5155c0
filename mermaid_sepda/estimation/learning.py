"""Moves and resizes radial profiles to raise the likelihood, then merges and drops those that are left over."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..noise.families import RadialNoise
from .basis import Basis
from .descent import minimise
from .design import Design, Freedom, carry, still_columns
from .evidence import Evidence
from .likelihood import Likelihood

ROUNDS = 5
ITERATIONS = 80
SAME_PLACE = 0.7
"""In widths: closer profiles of a like width are one profile."""
MINOR_SHARE = 0.08
"""A profile with less of the variance around it only mends the others' errors."""
UNSEEN_SHARE = 0.004
"""Of the most visible profile's variance, as the images show it."""


def learn_layout(model: Model, groups: Sequence[Evidence], basis: Basis, learn: Collection[str]) -> RadialNoise:
    """`learn` holds "centres", "width" or both. With both, each profile gets a width of its own."""
    noise = model.noise
    assert isinstance(noise, RadialNoise)
    width = np.asarray(torch.as_tensor(noise.width).detach().cpu(), float)
    centres = np.asarray(torch.as_tensor(noise.centres).detach().cpu(), float)
    noise = replace(
        noise, centres=centres, width=width * np.ones(len(centres)) if len(learn) == 2 else width, amplitudes=None
    )
    for done in range(ROUNDS):
        moved = _improve(replace(model, noise=noise), groups, basis, learn)
        noise = _tidied(moved) if "centres" in learn else moved
        if done and len(noise.centres) == len(moved.centres):
            break
    return noise.with_amplitudes(None)


def _improve(model: Model, groups: Sequence[Evidence], basis: Basis, learn: Collection[str]) -> RadialNoise:
    """What the drift adds to each column is held fixed while the profiles move."""
    noise, freedom = model.noise, Freedom(basis.grid.dim)
    assert isinstance(noise, RadialNoise)
    design = carry(model, basis).design(freedom)
    carried = design.stacked - still_columns(noise, basis)
    likelihood = Likelihood(groups, design)
    start = likelihood.maximise(tolerance=0.05)
    typical, roughness = start[:-2].mean().clamp_min(1e-12), likelihood.first_guess()[-2]
    width, centres = (torch.as_tensor(x, dtype=start.dtype, device=start.device) for x in (noise.width, noise.centres))
    unit = float(width.mean())

    def unpack(x: Tensor) -> tuple[RadialNoise, Tensor]:
        shifts, growth, amplitudes, nuisance = x.split([centres.numel(), width.numel(), len(centres), 2])
        layout = replace(
            noise, centres=centres + unit * shifts.view_as(centres), width=width * growth.view_as(width).exp()
        )
        return layout, torch.cat([typical * amplitudes.square(), nuisance.exp()])

    def objective(x: Tensor) -> Tensor:
        layout, parameters = unpack(x)
        moved = Design(freedom, design.horizons, carried + still_columns(layout, basis))
        return Likelihood(groups, moved)(parameters) / likelihood.count

    low, high = np.array(basis.bounds).T
    shifts = (
        np.stack([np.minimum(low - noise.centres, 0), np.maximum(high - noise.centres, 0)], -1).reshape(-1, 2) / unit
    )
    lengths = np.atleast_1d(noise.width) * noise.GAUSSIAN_WIDTH
    growth = np.log(np.stack([np.minimum(basis.pitch / lengths, 1), np.maximum(1 / lengths, 1)], -1))
    nuisance = torch.stack([torch.maximum(start[-2], roughness), start[-1] + 0.1]).log().tolist()
    bounds = [*shifts * ("centres" in learn), *growth * ("width" in learn), *[(0, None)] * len(centres)]
    first = np.concatenate([np.zeros(len(shifts) + len(growth)), (start[:-2] / typical + 0.01).sqrt().cpu(), nuisance])
    bounds += [(float(roughness.log()), nuisance[0] + 10), (-10, nuisance[1] + 10)]
    layout, parameters = unpack(minimise(objective, torch.from_numpy(first).to(start), ITERATIONS, 1e-6, bounds))
    fields = Likelihood(groups, Design(freedom, design.horizons, carried + still_columns(layout, basis))).fields
    pairs = zip(likelihood.groups, fields, strict=True)
    seen = parameters[:-2] * torch.stack([g.evenness.square() @ f.square().sum(2) for g, f in pairs]).sum(0)
    amplitudes = parameters[:-2].sqrt() * (seen >= UNSEEN_SHARE * seen.max())
    return type(noise)(layout.centres.cpu().numpy(), layout.width.cpu().numpy(), amplitudes.cpu().numpy())


def _tidied(noise: RadialNoise) -> RadialNoise:
    centres, variances = noise.centres.copy(), noise.amplitudes**2 + 1e-30
    widths = noise.width * np.ones(len(centres))
    kept: list[int] = []
    for i in np.argsort(-variances):
        for j in kept:
            near = np.linalg.norm(centres[i] - centres[j]) < SAME_PLACE * noise.GAUSSIAN_WIDTH * widths[j]
            if near and 0.6 < widths[i] / widths[j] < 1 / 0.6:
                share = variances[i] / (variances[i] + variances[j])
                centres[j] += share * (centres[i] - centres[j])
                widths[j] += share * (widths[i] - widths[j])
                variances[j] += variances[i]
                break
        else:
            kept.append(int(i))
    kept.sort()
    centres, widths, variances = centres[kept], widths[kept], variances[kept]
    squared = np.linalg.norm(centres[:, None] - centres, axis=2) ** 2 / (3 * widths) ** 2
    local = noise.bump(torch.from_numpy(squared)).numpy() ** 2 * variances
    used = (local.diagonal() >= MINOR_SHARE * local.max(1)) & (variances > 1e-6 * variances.max())
    return type(noise)(centres[used], widths[used] if np.ndim(noise.width) else noise.width)
