"""Chooses the grid and the step count of a flow by solving a few paths again more finely."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ConvergenceError, InputError
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from .flow import Flow, Model

MAX_NODES = 2**21
MAX_EFFORT = 256
"""Nodes times substeps may grow to this many times the first guess, or a grid of 32 nodes a side."""
MAX_PROFILE_VALUES = 2**30
NODES_PER_WIDTH = 2.2
KERNEL_FLOOR = 4e-3
PEAK_TO_RMS = 30
"""The worst node may be off by this many tolerances, which holds narrow noise to account."""


def kernel_nodes(grid: Grid, kernel: Kernel) -> list[int]:
    """For each axis, the nodes that hold every frequency where the kernel is still strong."""
    counts = []
    for axis, size in enumerate(grid.shape):
        line = [np.arange(size // 2 + 1 if i == axis else 1) for i in range(grid.dim)]
        symbol = abs(kernel.symbol(grid, line).ravel())
        counts.append(min(size, 2 * int(np.flatnonzero(symbol >= KERNEL_FLOOR * symbol.max())[-1]) + 4))
    return counts


def first_nodes(model: Model) -> tuple[int, ...]:
    """A first guess, from the narrowest profile and the kernel."""
    grid = model.grid
    length = float(model.noise.lengths(grid).min())
    if length < min(grid.step) / 2:
        raise InputError(f"The noise's width is too narrow: {length / min(grid.step):.2g} voxels, under half a voxel.")
    smooth = [0] * grid.dim if model.momentum is None else kernel_nodes(grid, model.kernel)
    return tuple(_rounded(max(8, k, NODES_PER_WIDTH * p / length)) for k, p in zip(smooth, grid.period, strict=True))


def bounded_flow(model: Model, nodes: tuple[int, ...], substeps: int) -> Flow:
    size = math.prod(nodes)
    too_slow = size * substeps > MAX_EFFORT * max(math.prod(first_nodes(model)), 32 ** len(nodes))
    if (
        too_slow
        or substeps > MAX_EFFORT / 4
        or size > min(MAX_NODES, MAX_PROFILE_VALUES / model.noise.count(len(nodes)))
    ):
        raise ConvergenceError(
            "No grid or time step within the limits resolves this flow: the noise is too strong for its width, or the "
            "momentum too large. Lower the amplitudes or the momentum, or raise the width."
        )
    return Flow(model, nodes, substeps)


def resolve(model: Model, probes: Float[Tensor, "n steps p d"], tolerance: float, start: Flow | None = None) -> Flow:
    """The cheapest flow found whose maps for the pushes `probes` are within `tolerance` voxels rms of finer ones."""
    nodes, substeps = (first_nodes(model), 1) if start is None else (start.band.nodes, start.substeps)
    with torch.no_grad():
        flow = bounded_flow(model, nodes, substeps)
        coarse = flow.displacements(probes)
        while True:
            slower = bounded_flow(model, flow.band.nodes, 2 * flow.substeps)
            in_time = slower.displacements(probes)
            time_error = _size(in_time - coarse, model.grid) * 4 / 3
            if not time_error < 0.7 * tolerance:
                flow, coarse = slower, in_time
                continue
            finer = bounded_flow(model, tuple(_rounded(1.25 * m) for m in flow.band.nodes), flow.substeps)
            in_space = finer.displacements(probes)
            space_error = _size(in_space - flow.band.read(coarse, finer.band.axes), model.grid) * 1.25
            if math.hypot(time_error, space_error) < tolerance:
                break
            flow, coarse = finer, in_space
    return Flow(model, flow.band.nodes, flow.substeps)


def _size(difference: Tensor, grid: Grid) -> float:
    squares = grid.to_index(difference).square().sum(1)
    return float(torch.maximum(squares.mean(), squares.max() / PEAK_TO_RMS**2).sqrt())


def _rounded(count: float) -> int:
    return 4 * math.ceil(count / 4)
