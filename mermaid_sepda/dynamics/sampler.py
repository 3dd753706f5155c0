"""Draws images and maps from the stochastic EPDiff and advection equations."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ConvergenceError, InputError
from ..geometry.arrays import Array, as_image, as_tensor, same_kind
from ..geometry.band import Band
from ..geometry.folds import folded, smoothed_over
from ..geometry.grid import Grid
from ..geometry.jacobian import stretch
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.separable import partials
from ..geometry.spline import Spline
from ..noise.base import Noise, as_noise
from ..parallel import Client, in_order, torch_has_the_cores
from .flow import Flow, Model, TracedFlow
from .inputs import as_momentum, as_seed, drift_of, positive, whole
from .paths import GivenPaths, SeededPaths
from .resolution import first_nodes, resolve

MAX_RESULT_VALUES = 2**32
"""Of one call's images and maps: 16 GB."""
SAFE_STRETCH = 0.25
"""A map whose determinant stays above this at the nodes cannot fold between them, at the resolution checked."""
CARRYING_EFFORT = 32
"""Past this much refinement, tracing the voxels is cheaper than carrying the map on a grid."""
CARRIED_STRAIN = 1.0
"""Noise whose slope, summed along a path, reaches this makes filaments that no such refinement holds."""


@dataclass(frozen=True)
class Draws:
    """`images` `[n, *grid]` and their `maps` `[n, d, *grid]` in units: image = template(map)."""

    images: Array
    maps: Array
    seed: int | None
    """The seed that gives these draws again, or None if the increments were given."""


@torch_has_the_cores()
def simulate(
    template: Any,
    noise: Noise,
    momentum: Any = None,
    spacing: Any = None,
    count: int = 1,
    seed: int | None = None,
    increments: Any = None,
    *,
    kernel: Kernel | None = None,
    time: float = 1.0,
    steps: int = 8,
    first: int = 0,
    tolerance: float = 0.025,
    client: Client | None = None,
) -> Draws:
    """Deforms `template` along `count` random paths. With tensors, the result is differentiable.

    Args:
        template: An image `[X, Y]` or `[X, Y, Z]`.
        noise: The noise fields, with amplitudes.
        momentum: The initial momentum `[d, *grid]`, or None for no drift.
        spacing: The physical voxel size.
        count: The number of samples.
        seed: Sample i depends on this and on i alone. None draws a fresh seed.
        increments: Wiener increments `[count, steps, processes]` in place of random ones. Scalar profiles have d
            processes each, the axis fastest.
        kernel: Turns momentum into velocity; mermaid's default smoother unless given.
        time: How long the flow runs.
        steps: The number of Wiener increments to draw. The solver takes smaller steps within them as needed.
        first: The index of the first sample, to draw a large cohort in parts.
        tolerance: The error allowed in the maps, in voxels rms.
        client: A Dask client, or any executor, to draw the batches on.

    Returns:
        The images `[count, *grid]`, their maps `[count, d, *grid]` in units, and the seed.
    """
    image = as_image(template, "template")
    grid = Grid(image.shape, spacing)
    drift = drift_of(as_momentum(momentum, grid, image))
    model = Model(grid, kernel or GaussianKernel(), as_noise(noise), drift, image, positive(time, "time"))
    count, first, tolerance = whole(count, "count"), whole(first, "first", 0), positive(tolerance, "tolerance")
    paths: SeededPaths | GivenPaths
    if increments is None:
        seed = as_seed(seed)
        paths = SeededPaths(model, seed, whole(steps, "steps", 1, 4096), range(first, first + count))
    else:
        seed, paths = None, GivenPaths(model, as_tensor(increments, "increments", image), count)
    if len(paths) * (grid.dim + 1) * image.numel() > MAX_RESULT_VALUES:
        raise InputError(f"count {len(paths)} gives over {MAX_RESULT_VALUES} values: draw them in parts with `first`.")

    drawer = Drawer(model, Spline(image), paths.probes(4 if grid.dim == 2 else 1), tolerance)
    images, maps = image.new_empty(len(paths), *grid.shape), image.new_empty(len(paths), grid.dim, *grid.shape)
    done, batches = 0, math.ceil(len(paths) / drawer.batch)
    for some_images, some_maps in in_order(drawer.draw, paths.batches(drawer.batch), batches, image, client):
        images[done : done + len(some_maps)], maps[done : done + len(some_maps)] = some_images, some_maps
        done += len(some_maps)
    return Draws(same_kind(images, template), same_kind(maps, template), seed)


class Drawer:
    """Turns batches of Wiener increments into images and maps, at a resolution checked on the increments `probes`."""

    def __init__(self, model: Model, template: Spline, probes: Tensor, tolerance: float) -> None:
        self.model, self.template, self.tolerance, grid = model, template, tolerance, model.grid
        budget = 2**16 if model.like.is_cpu else 2**22
        self.flow = _carrying(model, model.scaled_increments(probes), tolerance) or resolve(
            model, model.scaled_increments(probes), tolerance, TracedFlow
        )
        if isinstance(self.flow, TracedFlow):
            self.lattice = _lattice(self.flow, model.scaled_increments(probes[:1]), tolerance)
            size = 2 * budget // math.prod(self.lattice.nodes)
        else:
            size = min(budget // math.prod(self.flow.band.nodes), 16 * budget // math.prod(grid.shape))
        self.batch = max(1, min(size, budget // 256))
        self.identity = grid.identity(model.like)

    def draw(self, increments: Float[Tensor, "n steps w"], wanted: slice) -> tuple[Tensor, Tensor]:
        """The `wanted` part of the batch. A path that folds is traced, and smoothed there if it still does."""
        grid, flow, scaled = self.model.grid, self.flow, self.model.scaled_increments(increments)
        if isinstance(flow, TracedFlow):
            moved, doubtful = flow.at(scaled, self.lattice.axes), scaled.new_ones(len(scaled), dtype=torch.bool)
            maps = (moved if self.lattice.nodes == grid.shape else self.lattice.interpolate(moved)) + self.identity
        else:
            moved = flow.displacements(scaled)
            maps = flow.band.interpolate(moved).add_(self.identity)
            doubtful = ~(stretch(partials(flow.band.local, moved.detach())).flatten(1).amin(1) > SAFE_STRETCH)
        maps, scaled = maps[wanted], scaled[wanted]
        suspects = doubtful[wanted].nonzero().flatten()
        for i in suspects[folded(maps[suspects], grid).flatten(1).any(1)].tolist() if len(suspects) else ():
            maps[i] = self._unfolded(maps[i].clone(), scaled[i : i + 1])
        return self.template(grid.to_index(maps)), maps

    def _unfolded(self, map: Tensor, scaled: Tensor) -> Tensor:
        grid = self.model.grid
        if not isinstance(self.flow, TracedFlow):
            map = resolve(self.model, scaled, self.tolerance, TracedFlow).at(scaled, grid.axes)[0] + self.identity
        if (mended := smoothed_over(map, grid)) is None:
            raise ConvergenceError(
                "The noise is too strong for its width: a map is sheared so far that it folds between this image's "
                "voxels. Lower the amplitudes or raise the width."
            )
        return mended


def _carrying(model: Model, scaled: Tensor, tolerance: float) -> Flow | None:
    """A flow that carries the map on its own grid, if one can."""
    first = Flow(model, first_nodes(model))
    slopes = torch.stack(partials(first.band.local, first.synthesise(scaled.sum(1)).detach()))
    if slopes.abs().max() > CARRIED_STRAIN:
        return None
    try:
        return resolve(model, scaled, tolerance, effort=CARRYING_EFFORT)
    except ConvergenceError:
        return None


@torch.no_grad()
def _lattice(flow: TracedFlow, scaled: Tensor, tolerance: float) -> Band:
    """The coarsest cells to trace from which the voxels can be interpolated, or else the voxels themselves."""
    model, grid = flow.model, flow.model.grid
    checks = grid.cells([min(n, 31) for n in grid.shape])
    exact = flow.at(scaled, checks)
    for factor in (1, 1.5, 2.25):
        band = Band(
            grid,
            [min(n, round(factor * m)) for n, m in zip(grid.shape, flow.band.nodes, strict=True)],
            model.kernel,
            model.like,
        )
        if 2 * math.prod(band.nodes) > math.prod(grid.shape):
            break
        if (
            grid.to_index(band.read(flow.at(scaled, band.axes), checks) - exact).square().sum(1).mean()
            < tolerance**2 / 2
        ):
            return band
    return Band(grid, grid.shape, model.kernel, model.like)
