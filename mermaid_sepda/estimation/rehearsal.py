"""Corrects the bias that strong noise brings, by fitting a simulated cohort whose truth is known.

The likelihood takes displacements as linear in the Wiener paths. Once amplitudes near a third of their widths, the
maps are sheared enough that it comes out a few percent low, in proportion to the square of that ratio.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.sampler import simulate
from ..errors import ConvergenceError
from .cohort import Cohort
from .design import Freedom
from .intervals import Variances
from .likelihood import Likelihood
from .observation import observe
from .study import Study

STRONG = 0.22
"""Amplitude over width, past which the bias is over 1%."""
CLOSE_FIT = 0.9
"""Under this explained variance the layout's own misfit outweighs the bias, and a simulation would not show it."""
SUBJECTS = {2: 128, 3: 32}
STEPS = 8


def roughness(model: Model, variances: Tensor, freedom: Freedom) -> Float[Tensor, " q"]:
    """For each variance, (amplitude / width)^2 of all the profiles at its place."""
    grid = model.grid
    lengths = model.noise.lengths(grid)
    cells = [max(16, math.ceil(p / lengths.min())) for p in grid.period]
    profiles = model.noise.profiles(grid, grid.cells(cells), variances).flatten(1).square()
    table = freedom.table(variances)
    local = (table.mean((0, 2)) / variances.new_tensor(lengths**2)) @ profiles
    return (profiles @ local / profiles.square().sum(1).clamp_min(1e-9))[:, None].expand_as(table).flatten()


def rehearsal(
    study: Study, model: Model, template: Tensor, fitted: Variances, freedom: Freedom, explained: float
) -> Float[Tensor, " q"]:
    """A factor for each variance; all are 1 where no correction is needed, or none can be had."""
    grid, variances = model.grid, fitted.values
    rough = roughness(model, variances, freedom)
    if study.baselines is not None or explained < CLOSE_FIT or rough[fitted.constrained].quantile(0.75) < STRONG**2:
        return torch.ones_like(variances)
    normals = np.random.default_rng(0).standard_normal(
        (SUBJECTS[grid.dim], STEPS, model.noise.count(grid.dim), grid.dim)
    )
    increments = torch.from_numpy(normals / STEPS**0.5).to(variances)
    noise = model.noise.with_amplitudes(freedom.shaped(variances.sqrt()))
    try:
        drawn = simulate(
            template,
            noise,
            model.momentum,
            grid.spacing,
            increments=increments.flatten(2),
            kernel=model.kernel,
            tolerance=0.1,
        )
    except ConvergenceError as error:
        raise ConvergenceError(
            "The subjects are deformed too strongly for profiles this narrow: raise the width."
        ) from error
    momentum = template.new_zeros(grid.dim, *grid.shape) if model.momentum is None else model.momentum
    images, times = Cohort(drawn.images, "images", template, study.mask), variances.new_ones(len(increments))
    seen = observe(
        replace(study, images=images, times=times, template=template, momentum=momentum, progress=lambda done: None),
        model.noise,
    )
    assert seen.carried is not None
    free = torch.nn.functional.pad(fitted.constrained, (0, 2), value=True)
    found = Likelihood(seen.groups, seen.carried.design(freedom)).maximise(free=free)[:-2]
    endpoints = increments.sum(1).var(0)
    truth = variances * (endpoints if freedom.anisotropic else endpoints.mean(1)).flatten()
    return 1 + (((truth - found) * rough).sum() / (found * rough**2).sum()).clamp_min(0) * rough
