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
"""128 a side in 3D, where the fields of one path take about a gigabyte."""
MAX_EFFORT = 256
"""Times the work of the first guess. It only bounds how long a flow that cannot be resolved takes to be refused."""
MAX_PROFILE_VALUES = 2**30
"""Of all profiles on the nodes: 4 GB."""
NODES_PER_WIDTH = 2.2
"""A spline through them holds a Gaussian to 0.04% of its peak. This is a first guess, which `resolve` checks."""
KERNEL_FLOOR = 4e-3
"""Of the kernel's peak: ten times the ripples that sampling leaves in mermaid's default. A first guess too."""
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


def first_nodes(model: Model, per_width: float = NODES_PER_WIDTH) -> tuple[int, ...]:
    """A first guess, from the narrowest profile and the kernel."""
    grid = model.grid
    length = float(model.noise.lengths(grid).min())
    if length < min(grid.step) / 2:
        raise InputError(f"The noise's width is too narrow: {length / min(grid.step):.2g} voxels, under half a voxel.")
    smooth = [0] * grid.dim if model.momentum is None else kernel_nodes(grid, model.kernel)
    return tuple(_rounded(max(8, k, per_width * p / length)) for k, p in zip(smooth, grid.period, strict=True))


def resolve(
    model: Model,
    probes: Float[Tensor, "n steps w"],
    tolerance: float,
    kind: type[Flow] = Flow,
    effort: int = MAX_EFFORT,
    per_width: float = NODES_PER_WIDTH,
) -> Flow:
    """The cheapest flow found whose maps for the paths `probes` are within `tolerance` voxels rms of finer ones.

    Nodes times substeps may grow to `effort` times the first guess, or a grid of 24 nodes a side.
    """
    grid, first = model.grid, first_nodes(model, per_width)
    axes = grid.cells([min(n, m * 3 // 2) for n, m in zip(grid.shape, first, strict=True)])

    def solve(nodes: tuple[int, ...], substeps: int) -> Tensor:
        size = math.prod(nodes)
        too_large = size > min(MAX_NODES, MAX_PROFILE_VALUES / model.noise.count(grid.dim))
        if too_large or substeps > effort / 4 or size * substeps > effort * max(math.prod(first), 24**grid.dim):
            raise ConvergenceError(
                "No grid or time step within the limits resolves this flow: the noise is too strong or too narrow, or "
                "the momentum too large. Lower the amplitudes or the momentum, or raise the width."
            )
        with torch.no_grad():
            return kind(model, nodes, substeps).at(probes, axes)

    nodes, substeps, coarse = first, 1, solve(first, 1)
    while True:
        slower = solve(nodes, 2 * substeps)
        time_error = _size(slower - coarse, grid) * 4 / 3
        if not time_error < 0.7 * tolerance:
            substeps, coarse = 2 * substeps, slower
            continue
        more = tuple(_rounded(1.25 * m) for m in nodes)
        finer = solve(more, substeps)
        if math.hypot(time_error, _size(finer - coarse, grid) * 1.25) < tolerance:
            return kind(model, nodes, substeps)
        nodes, coarse = more, finer


def _size(difference: Tensor, grid: Grid) -> float:
    squares = grid.to_index(difference).square().sum(1)
    return float(torch.maximum(squares.mean(), squares.max() / PEAK_TO_RMS**2).sqrt())


def _rounded(count: float) -> int:
    return 4 * math.ceil(count / 4)
