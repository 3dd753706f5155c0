"""How each subject lay in the scanner, which is no part of its anatomy.

A pose is a matrix from a subject's positions to its reference's. Large ones are found on thumbnails and undone before
registration. What is left, and what was undone, is then a random effect of the mixed model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from torch import Tensor

from ..geometry.basis import Basis
from ..geometry.foreground import foreground
from ..geometry.gaps import filled
from ..geometry.grid import Grid, mesh
from ..geometry.pyramid import Level
from ..registration.affine import Motion, generators, identity, moved
from ..registration.alignment import align, search
from ..registration.problem import Images
from ..registration.squared_differences import SquaredDifferences, covariances
from .space import observe
from .stack import ImageStack
from .template import unwarp

THUMBNAIL = {2: 40, 3: 20}
"""Cells along the longest side: enough to show a brain's ventricles."""
AT_ONCE = 256
"""Thumbnails that are aligned together, which bounds the memory."""
LARGE = 0.03
"""In units rms over the anatomy. The registration's coarsest level follows smaller motions by itself."""

Poses = Float[Tensor, "n d+1 d+1"]


@dataclass(frozen=True, eq=False)
class Thumbnails:
    """Small standardised images, and how much each of their points counts."""

    level: Level
    values: Float[Tensor, "n *points"]
    weight: Float[Tensor, "n *points"]

    @staticmethod
    def level_of(grid: Grid) -> Level:
        return Level.tiling(grid, THUMBNAIL[grid.dim])

    @classmethod
    def of(
        cls, stack: ImageStack, grid: Grid, subjects: Sequence[int] | None = None, level: Level | None = None
    ) -> Self:
        level = level or cls.level_of(grid)
        values, weight = observe(level, stack, subjects or range(len(stack)))
        return cls(level, values, weight.expand_as(values))

    def __getitem__(self, rows: Tensor | list[int]) -> Self:
        return replace(self, values=self.values[rows], weight=self.weight[rows])

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def positions(self) -> Float[Tensor, "d *points"]:
        return mesh(self.level.axes, self.values)

    @cached_property
    def mean(self) -> Float[Tensor, "1 *points"]:
        total = self.weight.sum(0)
        return filled(torch.where(total > 1e-3, (self.values * self.weight).sum(0) / total, torch.nan))[None]

    def placed(self, poses: Poses) -> Self:
        points = moved(torch.linalg.inv(poses), self.positions, self.level.grid.dim)
        values, weight = unwarp(self.level, self.values, self.weight, points)
        return replace(self, values=values, weight=weight.clamp_max(1))

    def correlations(self, references: Float[Tensor, "#n *points"], within: Tensor | float = 1.0) -> Tensor:
        xx, xy, yy = covariances(self.values, references, self.weight * within)
        return (xy / ((xx + 1e-6) * (yy + 1e-6)).sqrt()).to(references)

    def anatomy(self, reference: Float[Tensor, "1 *points"], eroded: int = 0) -> Bool[Tensor, "*points"]:
        """The reference's foreground, less up to `eroded` layers of it as long as a third of it is left."""
        region = foreground(reference[0].cpu().numpy())
        for _ in range(eroded):
            inner = ndimage.binary_erosion(region, border_value=1)
            region = inner if 3 * inner.sum() > region.sum() else region
        return torch.from_numpy(region).to(reference.device)

    def sizes(self, poses: Poses, anatomy: Tensor) -> Float[Tensor, " n"]:
        """How far the poses move the anatomy, in units rms."""
        points = torch.nn.functional.pad(self.positions[:, anatomy], (0, 0, 0, 1), value=1.0)
        change = poses - identity(self.level.grid.dim, poses)
        return (change @ (points @ points.T / points.shape[1]) * change).sum((1, 2)).clamp_min(0).sqrt()

    def first_order(self, reference: Float[Tensor, "1 *points"]) -> Poses:
        """Rigid poses by one linear step, which costs next to nothing and is right for small ones."""
        grid, dim = self.level.grid, self.level.grid.dim
        motions = torch.from_numpy(generators("rigid", np.array(grid.extent) / 2)).to(reference)
        slopes = self.level.sampled(reference).value_and_gradient(self.positions[None])[1]
        rows = torch.cat([(moved(motions, self.positions, dim) * slopes).sum(1), reference, reference**0]).flatten(1)
        solver = torch.linalg.pinv((rows * self.weight.mean(0).flatten()).double() @ rows.double().T).to(rows) @ rows
        shares = ((self.values - reference) * self.weight).flatten(1) @ solver[: len(motions)].T
        return torch.tensordot(shares, motions, 1) + identity(dim, reference)

    def aligned(self, references: Float[Tensor, "#n *points"], motion: Motion, start: Poses | None = None) -> Poses:
        """The poses under which the images correlate best with their references."""
        found = []
        for rows in torch.arange(len(self)).tensor_split(math.ceil(len(self) / AT_ONCE)):
            source = self.level.sampled(references[rows] if len(references) > 1 else references)
            images = Images(self.level, source, self.values[rows], self.weight[rows])
            first = search(images) if start is None else start[rows]
            found.append(align(images, first, motion, SquaredDifferences(), tolerance=0.1))
        return torch.cat(found)


def centred(poses: Poses, motion: Motion) -> Poses:
    """Relative to their own mean, so that the template lies in the middle of the cohort."""
    mean = poses.mean(0)
    if motion == "rigid":
        left, _, right = torch.linalg.svd(mean[:-1, :-1])
        middle = mean.new_full((len(mean) - 1,), 0.5)
        mean[:-1, -1] += (mean[:-1, :-1] - left @ right) @ middle
        mean[:-1, :-1] = left @ right
    relative: Tensor = torch.linalg.solve(mean, poses)
    return relative


def placed_images(stack: ImageStack, grid: Grid, subjects: Sequence[int], poses: Poses) -> Iterator[Tensor]:
    """Each of `subjects` with its pose undone, and NaN for what that brings in from outside."""
    positions = grid.identity(stack.like)
    for subject, pose in zip(subjects, poses, strict=True):
        image = stack.raw([subject])
        if not torch.equal(pose, identity(grid.dim, pose)[0]):
            image = read_at(image, grid, moved(torch.linalg.inv(pose)[None], positions, grid.dim))
        yield image[0]


def read_at(images: Float[Tensor, "n *grid"], grid: Grid, points: Float[Tensor, "n d *grid"]) -> Tensor:
    """With NaN where the images have it, and beyond them."""
    images, weight = unwarp(Level.tiling(grid), images.nan_to_num(0.0), (~images.isnan()).to(images), points)
    return images.masked_fill_(weight < 0.5, torch.nan)


def pose_fields(basis: Basis, motion: Motion) -> Float[Tensor, "m size"]:
    """The coefficients of unit shifts, and then of unit turns or strains about the middle of the box."""
    motions = torch.from_numpy(generators(motion, np.mean(basis.bounds, 1))).to(basis.like)
    return basis.project(moved(motions, mesh(basis.samples, motions), basis.grid.dim)).flatten(1)


def undone(poses: Poses, basis: Basis, motion: Motion) -> Float[Tensor, "n size"]:
    """The coefficients of the displacements that undoing the poses took away, as sums of `pose_fields`."""
    motions = torch.from_numpy(generators(motion, np.mean(basis.bounds, 1))).to(poses).flatten(1)
    shares = (poses - identity(basis.grid.dim, poses)).flatten(1) @ torch.linalg.pinv(motions)
    return shares @ pose_fields(basis, motion)
