"""Rigid and affine transforms. A matrix `[d + 1, d + 1]` acts on (position, 1), in units."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..geometry.grid import Axes, Grid, mesh
from .transform import Transform, Warp

Motion = Literal["none", "rigid", "affine"]

SHIFT_SD, MATRIX_SD = 0.5, 0.15
"""Of the prior: a shift may be half the image, and bodies differ in size by about this share."""


def moved(matrix: Float[Tensor, "... d+1 d+1"], points: Float[Tensor, "... d cells"], dim: int) -> Tensor:
    """The points under each matrix."""
    flat = (matrix[..., :dim, :dim] @ points.flatten(-dim)).add_(matrix[..., :dim, dim:])
    return flat.unflatten(-1, points.shape[-dim:])


def identity(dim: int, like: Tensor) -> Float[Tensor, "1 d+1 d+1"]:
    return torch.eye(dim + 1).to(like)[None]


def generators(motion: Motion, centre: NDArray[np.float64]) -> Float[np.ndarray, "m d+1 d+1"]:
    """Unit shifts along each axis, and then unit turns, or unit changes of each entry, about `centre`."""
    dim = len(centre)
    eye = np.eye(dim + 1)
    linear = {
        "none": [],
        "rigid": [np.outer(eye[j], eye[i]) - np.outer(eye[i], eye[j]) for i, j in combinations(range(dim), 2)],
        "affine": [np.outer(eye[i], eye[j]) for i, j in product(range(dim), repeat=2)],
    }[motion]
    shifts = [np.outer(eye[i], eye[dim]) for i in range(dim)] if linear else []
    centring = np.column_stack([eye[:, :dim], [*-centre, 1]])
    return np.array(shifts + linear).reshape(-1, dim + 1, dim + 1) @ centring


@dataclass(frozen=True)
class Affine(Transform):
    """start (I + A) with A = sum(unknown * generator), or for a rigid motion Cayley's start (I - A/2)^-1 (I + A/2)."""

    grid: Grid
    axes: Axes
    start: Float[Tensor, "#n d+1 d+1"]
    motion: Motion = "affine"

    @cached_property
    def size(self) -> int:
        return len(self.generators)

    @cached_property
    def generators(self) -> Float[Tensor, "size d+1 d+1"]:
        return torch.from_numpy(generators(self.motion, np.array(self.grid.extent) / 2)).to(self.start)

    @cached_property
    def sd(self) -> Float[Tensor, " size"]:
        return self.start.new_tensor([SHIFT_SD if i < self.grid.dim else MATRIX_SD for i in range(self.size)])

    @cached_property
    def positions(self) -> Float[Tensor, "d *points"]:
        return mesh(self.axes, self.start)

    def expand(self, unknowns: Float[Tensor, "n size"]) -> tuple[Tensor, Float[Tensor, "#n size d+1 d+1"]]:
        """The matrices, and their derivatives in the unknowns."""
        change, eye = torch.tensordot(unknowns, self.generators, 1), identity(self.grid.dim, unknowns)
        if self.motion != "rigid":
            return self.start @ (eye + change), self.start[:, None] @ self.generators
        half = torch.linalg.inv(eye - change / 2)
        return self.start @ (2 * half - eye), (self.start @ half)[:, None] @ self.generators @ half[:, None]

    def __call__(self, unknowns: Tensor) -> "AffineWarp":
        return AffineWarp(*self.expand(unknowns), self.positions)


class AffineWarp(Warp):
    """`positions` under `matrix`, whose `derivatives` in the unknowns are given."""

    def __init__(self, matrix: Tensor, derivatives: Tensor, positions: Float[Tensor, "d *points"]) -> None:
        self.matrix, self.derivatives, self.positions, self.dim = matrix, derivatives, positions, len(positions)

    @cached_property
    def points(self) -> Tensor:  # type: ignore[override]
        return moved(self.matrix, self.positions, self.dim)

    def jvp(self, changes: Tensor) -> Tensor:
        return moved((changes[:, :, None, None] * self.derivatives).sum(1), self.positions, self.dim)

    def vjp(self, forces: Tensor) -> Tensor:
        flat = forces.flatten(2)
        to_matrix = torch.cat([flat @ self.positions.flatten(1).mT, flat.sum(-1, keepdim=True)], -1)
        return (to_matrix[:, None] * self.derivatives[:, :, : self.dim]).sum((2, 3))
