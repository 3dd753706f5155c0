"""Whether drawn subjects vary as real ones do, judged on their images and so without any registration."""

import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Model, TracedFlow
from ..dynamics.inputs import drift_of
from ..dynamics.paths import SeededPaths
from ..dynamics.resolution import first_nodes
from ..estimation.fit import FittedModel
from ..estimation.pose import Thumbnails
from ..geometry.grid import mesh
from ..geometry.pyramid import Level

DRAWS = {2: 96, 3: 32}
STEPS, NODES_PER_WIDTH = 4, 1.2
"""Coarse, since the draws are only seen as thumbnails."""


@torch.no_grad()
def drawn_scores(fit: FittedModel) -> Float[Tensor, "draws k"]:
    """Where drawn subjects lie along the principal components of the cohort's thumbnails."""
    assert fit.check is not None
    grid, template, components = fit.grid, torch.as_tensor(fit.template), fit.check.components
    model = Model(grid, fit.kernel, fit.noise, drift_of(torch.as_tensor(fit.momentum)), template)
    small, fine = Thumbnails.level_of(grid), Level.tiling(grid, 2 * max(components.shape[1:]))
    flow, source = TracedFlow(model, first_nodes(model, NODES_PER_WIDTH)), fine.spline(template[None])
    increments = SeededPaths(model, 0, STEPS, range(0)).draw(0, range(DRAWS[grid.dim]))
    parts = increments.split(max(1, 2**18 // fine.reduce(template).numel()))
    images = torch.cat(
        [source(flow.at(model.scaled_increments(x), fine.axes) + mesh(fine.axes, template)) for x in parts]
    )
    return fit.check.scores_of(small.from_level(fine, images))
