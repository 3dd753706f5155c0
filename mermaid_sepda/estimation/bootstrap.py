"""Parametric bootstrap correction of the bias that strong noise brings: fit a simulated cohort whose truth is known.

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
from ..registration.affine import identity
from .dataset import Dataset
from .design import Design
from .intervals import Variances
from .mixed import MixedModel
from .observe import observe
from .stack import ImageStack

STRONG = 0.22
"""Amplitude over width, past which the bias is over 1%."""
CLOSE_FIT = 0.9
"""Under this explained variance the layout's own misfit outweighs the bias, and a simulation would not show it."""
SUBJECTS, STEPS = {2: 128, 3: 32}, 8
"""Of the simulation. Its own Wiener endpoints are known, so it needs few subjects."""


def squared_strain(model: Model, variances: Tensor, design: Design) -> Float[Tensor, " q"]:
    """For each variance, (amplitude / width)^2 along one axis, of all the fields at its place."""
    grid, lengths = model.grid, model.noise.lengths(model.grid)
    cells = [max(16, math.ceil(p / lengths.min())) for p in grid.period]
    squares = model.noise.vector_fields(grid, grid.cells(cells), variances).square().sum(1).flatten(1)
    own, phases = torch.nn.functional.one_hot(design.owners).to(variances), design.structure.phases
    each = own @ variances.view(phases, -1).mean(0) / variances.new_tensor(lengths[model.noise.owners(grid.dim)] ** 2)
    places = own.T @ squares
    return (places @ (each @ squares) / grid.dim / places.sum(1).clamp_min(1e-30)).repeat(phases)


def bias_factors(
    dataset: Dataset, model: Model, template: Tensor, fitted: Variances, design: Design, explained: float
) -> Float[Tensor, " q"] | None:
    """A factor for each variance; None where no correction is needed, or none can be had."""
    grid, variances, structure = model.grid, fitted.values, design.structure
    if dataset.baselines is not None or explained < CLOSE_FIT or not fitted.constrained.any():
        return None
    strain = squared_strain(model, variances, design)
    if strain[fitted.constrained].quantile(0.75) < STRONG**2:
        return None
    normals = np.random.default_rng(0).standard_normal((SUBJECTS[grid.dim], STEPS, model.processes))
    increments = torch.from_numpy(normals / STEPS**0.5).to(variances)
    noise = model.noise.with_amplitudes(structure.shaped(variances.sqrt()))
    try:
        drawn = simulate(
            template, noise, model.momentum, grid.spacing, increments=increments, kernel=model.kernel, tolerance=0.1
        )
    except ConvergenceError as error:
        raise ConvergenceError(
            "The subjects are deformed too strongly for profiles this narrow: raise the width."
        ) from error
    momentum = template.new_zeros(grid.dim, *grid.shape) if model.momentum is None else model.momentum
    images, times = ImageStack(drawn.images, "images", template, dataset.images.mask), variances.new_ones(len(normals))
    known = replace(
        dataset, images=images, times=times, template=template, momentum=momentum, progress=lambda done: None
    )
    seen = observe(known, model.noise, identity(grid.dim, template).expand(len(times), -1, -1))
    again = MixedModel(seen.groups, seen.carried.design(structure, seen.carried.stacked[0, :0]))
    found = again.maximise(fields=fitted.constrained).parameters.fields
    own = torch.nn.functional.one_hot(design.owners).to(variances)
    truth = variances * (increments.sum(1).var(0) @ own) / own.sum(0)
    return 1 + (((truth - found) * strain).sum() / (found * strain**2).sum()).clamp_min(0) * strain
