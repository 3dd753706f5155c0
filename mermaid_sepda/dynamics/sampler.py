"""Draws images and maps from the stochastic EPDiff and advection equations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ConvergenceError, InputError
from ..geometry.arrays import Array, as_image, as_tensor, same_kind
from ..geometry.grid import Grid
from ..geometry.jacobian import jacobian_determinant, stretch
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.separable import partials
from ..geometry.spline import Spline
from ..noise.families import Noise, as_noise
from .flow import Flow, Model, TracedFlow
from .inputs import as_momentum, drift_of, positive, whole
from .resolution import resolve

MAX_RESULT_VALUES = 2**32
PROBE_SEED = 2**64
SAFE_STRETCH = 0.25
"""A map whose determinant stays above this at the nodes cannot fold between them, at the resolution checked."""
CARRYING_EFFORT = 32
"""Past this much refinement, tracing the voxels is cheaper than carrying the map on a grid."""


@dataclass(frozen=True)
class Draws:
    """`images` `[n, *grid]` and their `maps` `[n, d, *grid]` in units: image = template(map)."""

    images: Array
    maps: Array
    seed: int | None
    """The seed that gives these draws again, or None if the increments were given."""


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
    steps: int = 16,
    first: int = 0,
    tolerance: float = 0.025,
) -> Draws:
    """Deforms `template` along `count` random paths. With tensors, the result is differentiable.

    Args:
        template: An image `[X, Y]` or `[X, Y, Z]`.
        noise: The noise fields, with amplitudes.
        momentum: The initial momentum `[d, *grid]`, or None for no drift.
        spacing: The physical voxel size.
        count: The number of samples.
        seed: Sample i depends on this and on i alone. None draws a fresh seed.
        increments: Wiener increments `[count, steps, profiles * d]`, the axis fastest, in place of random ones.
        kernel: Turns momentum into velocity; mermaid's default smoother unless given.
        time: How long the flow runs.
        steps: The number of Wiener increments to draw. The solver takes smaller steps within them as needed.
        first: The index of the first sample, to draw a large cohort in parts.
        tolerance: The error allowed in the maps, in voxels rms.
    """
    image = as_image(template, "template")
    grid = Grid(image.shape, spacing)
    drift = drift_of(as_momentum(momentum, grid, image))
    model = Model(grid, kernel or GaussianKernel(), as_noise(noise), drift, image, positive(time, "time"))
    count, first, tolerance = whole(count, "count"), whole(first, "first", 0), positive(tolerance, "tolerance")
    paths: Paths
    if increments is None:
        seed = int(np.random.default_rng().integers(2**53)) if seed is None else whole(seed, "seed", 0)
        paths = SeededPaths(model, seed, whole(steps, "steps", 1, 4096), range(first, first + count))
    else:
        seed, paths = None, GivenPaths(model, as_tensor(increments, "increments", image), count)
    if len(paths) * (grid.dim + 1) * image.numel() > MAX_RESULT_VALUES:
        raise InputError(f"count {len(paths)} gives over {MAX_RESULT_VALUES} values: draw them in parts with `first`.")

    spline, done = Spline(image), 0
    images, maps = image.new_empty(len(paths), *grid.shape), image.new_empty(len(paths), grid.dim, *grid.shape)
    for batch in draw_maps(model, paths, tolerance):
        maps[done : done + len(batch)] = batch
        images[done : done + len(batch)] = spline(grid.to_index(batch))
        done += len(batch)
    return Draws(same_kind(images, template), same_kind(maps, template), seed)


class SeededPaths:
    """Wiener paths with one random stream each."""

    def __init__(self, model: Model, seed: int, steps: int, indices: range) -> None:
        self.model, self.seed, self.steps, self.indices = model, seed, steps, indices

    def __len__(self) -> int:
        return len(self.indices)

    def draw(self, seed: int, indices: range) -> Float[Tensor, "n steps p d"]:
        dim = self.model.grid.dim
        shape = self.steps, self.model.noise.count(dim), dim
        normals = np.stack([np.random.default_rng([i, seed]).standard_normal(shape) for i in indices])
        return torch.from_numpy(normals * math.sqrt(self.model.time / self.steps)).to(self.model.like)

    def probes(self, count: int) -> Tensor:
        return self.draw(PROBE_SEED, range(count))

    def batches(self, size: int) -> Iterator[tuple[Tensor, slice]]:
        """Whole, aligned batches and the part of each that is wanted, so that rounding too depends on i alone."""
        low, high = self.indices.start, self.indices.stop
        for start in range(low - low % size, high, size):
            yield self.draw(self.seed, range(start, start + size)), slice(max(low - start, 0), high - start)


class GivenPaths:
    """The user's own Wiener increments."""

    def __init__(self, model: Model, increments: Tensor, count: int) -> None:
        dim = model.grid.dim
        width = model.noise.count(dim) * dim
        if increments.dim() != 3 or increments.shape[2] != width or not increments.numel():
            raise InputError(f"increments must be [count, steps, {width}], not {tuple(increments.shape)}.")
        if count not in (1, len(increments)):
            raise InputError(f"count is {count}, but increments holds {len(increments)} paths.")
        self.increments = increments.unflatten(2, (-1, dim))

    def __len__(self) -> int:
        return len(self.increments)

    def probes(self, count: int) -> Tensor:
        """Paths spread over the range of sizes, from the largest down."""
        order = self.increments.cumsum(1).square().sum((1, 2, 3)).argsort(descending=True)
        return self.increments[order[:: math.ceil(len(order) / count)]]

    def batches(self, size: int) -> Iterator[tuple[Tensor, slice]]:
        return ((batch, slice(None)) for batch in self.increments.split(size))


Paths = SeededPaths | GivenPaths


def draw_maps(model: Model, paths: Paths, tolerance: float) -> Iterator[Float[Tensor, "n d *grid"]]:
    """The maps of `paths` in batches. A path that folds is solved again more finely."""
    grid = model.grid
    probes = model.pushes(paths.probes(4 if grid.dim == 2 else 1))
    budget = 2**15 if model.like.is_cpu else 2**22
    try:
        flow = resolve(model, probes, tolerance, effort=CARRYING_EFFORT)
        size = min(256, budget // math.prod(flow.band.nodes), 32 * budget // math.prod(grid.shape))
    except ConvergenceError:
        flow = resolve(model, probes, tolerance, TracedFlow)
        size = 2 * budget // math.prod(grid.shape)
    identity = grid.identity(model.like)
    for increments, wanted in paths.batches(max(1, size)):
        pushes = model.pushes(increments)
        moved, doubtful = _displacements(flow, pushes)
        maps, doubtful, pushes = moved[wanted] + identity, doubtful[wanted], pushes[wanted]
        for i in doubtful.nonzero().flatten().tolist():
            if _folds(maps[i], grid):
                maps[i] = _traced(model, pushes[i : i + 1], tolerance)
        yield maps


def _displacements(flow: Flow, pushes: Tensor) -> tuple[Tensor, Tensor]:
    """The displacements at the voxels, and which of them might fold."""
    if isinstance(flow, TracedFlow):
        return flow.at(pushes, flow.model.grid.axes), pushes.new_ones(len(pushes), dtype=torch.bool)
    moved = flow.displacements(pushes)
    least = stretch(partials(flow.band.local, moved.detach())).flatten(1).amin(1)
    return flow.band.interpolate(moved), ~(least > SAFE_STRETCH)


def _traced(model: Model, pushes: Tensor, tolerance: float) -> Tensor:
    grid = model.grid
    traced = resolve(model, pushes, tolerance, TracedFlow).at(pushes, grid.axes)[0] + grid.identity(pushes)
    if _folds(traced, grid):
        raise ConvergenceError(
            "The noise is too strong for its width: a map is sheared so far that it folds between this image's voxels. "
            "Lower the amplitudes or raise the width."
        )
    return traced


def _folds(one_map: Tensor, grid: Grid) -> bool:
    return not jacobian_determinant(one_map.detach(), grid).min() > 0
