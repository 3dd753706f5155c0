"""What a fit keeps of its registrations: enough to register new subjects in the same way, and to give anyone's map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.characteristics import Characteristics
from ..dynamics.flow import Model
from ..dynamics.response import drift_flow
from ..errors import ConvergenceError
from ..geometry.basis import Basis
from ..geometry.folds import folded, smoothed_over
from ..geometry.grid import Grid
from ..geometry.pyramid import Level
from ..geometry.spline_periodic import PeriodicSpline
from ..parallel import Client
from ..registration.affine import Motion, identity, moved
from ..registration.spline_velocity import SplineVelocity
from . import batch as tasks
from .dataset import Dataset
from .groupwise import Groupwise
from .hyperprior import Hyperprior
from .pose import Thumbnails
from .preparation import levelled, placed
from .screening import find_poses, find_strays, flatness, resemblance
from .stack import ImageStack

NODES_PER_KNOT, SQUARINGS = 3, 6
"""Of the maps that are handed out, which are read by cubic splines and are then within 0.05 voxels of the flow."""


@dataclass(frozen=True)
class Registered:
    """Subjects, each as reference(exp(velocity)(pose(x))). `excess` is their squared residual over the usual."""

    velocities: Float[Tensor, "n size"]
    poses: Float[Tensor, "n d+1 d+1"]
    excess: Float[Tensor, " n"]

    def __len__(self) -> int:
        return len(self.velocities)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.velocities[rows], self.poses[rows], self.excess[rows])


@dataclass(frozen=True, eq=False)
class Atlas:
    """The standardised `reference`, and how subjects were registered to it on each scale.

    `drift` takes the template to the reference, once that is moved by `centre`. `mean` is the prior's, `weight` that
    of a typical subject's points on the finest scale, and `usual` what `resemblance` gives for a typical subject.
    """

    drift: Model
    reference: Float[Tensor, "*grid"]
    mask: Tensor | None
    sweeps: tuple[tasks.Sweep, ...]
    mean: Float[Tensor, " size"]
    centre: Float[Tensor, " size"]
    weight: Float[Tensor, "1 *points"]
    motion: Motion
    usual: tuple[float, float]

    @classmethod
    def of(cls, state: Groupwise, some: Thumbnails, drift: Model, centred: bool) -> Self:
        dataset, reference = state.dataset, state.references
        assert isinstance(reference, Tensor) and state.weight is not None
        still = identity(dataset.grid.dim, reference).expand(len(some), -1, -1)
        left, inside = resemblance(some, some.level.reduce(reference[None]), still)
        centre, usual = state.velocities.mean(0) * centred, (float(left.median()), float(inside.median()))
        return cls(
            drift,
            reference,
            dataset.images.mask,
            state.sweeps,
            state.drift,
            centre,
            state.weight,
            dataset.motion,
            usual,
        )

    @property
    def grid(self) -> Grid:
        return self.drift.grid

    @property
    def basis(self) -> Basis:
        return self.sweeps[-1].scale.transform.basis

    def register(self, images: Any, client: Client | None = None) -> tuple[Registered, dict[int, str]]:
        """New subjects, and the reason for each that is no deformed copy of the reference."""
        grid, stack = self.grid, ImageStack(images, "images", self.reference, self.mask)
        thumbnails, everyone = Thumbnails.of(stack, grid), range(len(stack))
        small = thumbnails.level.reduce(self.reference[None])
        poses = find_poses(thumbnails, small, self.motion, self.usual[0])[0]
        strays = find_strays(thumbnails, small, poses, partial(flatness, stack), self.usual)
        stack, times = levelled(placed(stack, grid, everyone, poses), grid, small), self.mean.new_ones(len(stack))
        dataset = Dataset(grid, self.drift.kernel, stack, times, None, None, None, False, client=client)
        unknowns, first = stack.like.new_zeros(len(stack), self.sweeps[0].scale.size), Hyperprior.of(self.basis)
        unknowns[:, : len(self.mean)] = self.mean
        for sweep in self.sweeps:
            finest, hyperprior = sweep is self.sweeps[-1], replace(first, prior=sweep.prior)
            weight = (
                self.weight
                if finest
                else sweep.scale.level.observe(self.reference[None], None if self.mask is None else self.mask[None])[1]
            )
            state = Groupwise(
                dataset, sweep.scale, self.reference, sweep.likelihood, hyperprior, unknowns, self.mean, weight
            )
            state, results = state.swept(tasks.converge if finest else tasks.approach, everyone)
            unknowns = state.unknowns
        return Registered(state.velocities - self.centre, poses, torch.cat([rest[0] for _, rest in results])), strays

    def maps(self, subjects: Registered, inverse: bool = False) -> Float[Tensor, "n d *grid"]:
        """In units, with subject = template(map); or the `inverse` maps, on the template's grid. None folds."""
        maps = self._maps(subjects.velocities, subjects.poses, inverse)
        for i in folded(maps, self.grid).flatten(1).any(1).nonzero().flatten().tolist():
            if (mended := smoothed_over(maps[i], self.grid)) is None:
                raise ConvergenceError(
                    "A subject's map folds: it differs from the template by more than a deformation."
                )
            maps[i] = mended
        return maps

    def on_template(self, fields: Float[Tensor, "n *grid"]) -> Float[Tensor, "n *grid"]:
        """From the reference's grid."""
        if self.drift.momentum is None:
            return fields
        points = self._drifted(self.grid.identity(fields)[None], inverse=True)
        return Level.tiling(self.grid).sampled(fields)(points.expand(len(fields), *points.shape[1:]))

    def _maps(self, velocities: Tensor, poses: Tensor, inverse: bool) -> Tensor:
        grid = self.grid
        positions = grid.identity(velocities).expand(len(poses), grid.dim, *grid.shape)
        if inverse:
            return moved(
                torch.linalg.inv(poses), self._flowed(velocities, self._drifted(positions, True), True), grid.dim
            )
        return self._drifted(self._flowed(velocities, moved(poses, positions, grid.dim), False), False)

    def _flowed(self, velocities: Tensor, points: Tensor, inverse: bool) -> Tensor:
        level, flows = self._lattice, self.sweeps[-1].scale.transform.flows
        transform = SplineVelocity(self.basis, level.axes, flows=False)

        def read(fields: Tensor, at: Tensor) -> Tensor:
            return torch.stack([level.sampled(field)(at) for field in fields.unbind(1)], 1)

        if flows:
            field = self.basis.vectors(velocities / (-1 if inverse else 1) / 2**SQUARINGS, transform.matrices)
            field = read(field, transform.positions + field / 2)
            for _ in range(SQUARINGS):
                field = field + read(field, transform.positions + field)
        else:
            field = (transform.inverse(velocities) if inverse else transform(velocities).points) - transform.positions
        return read(field, points).add_(points)

    def _drifted(self, points: Tensor, inverse: bool) -> Tensor:
        if self.drift.momentum is None:
            return points
        return points + torch.stack([self._drifts[inverse](x) for x in points])

    @cached_property
    def _drifts(self) -> Sequence[PeriodicSpline]:
        flow = drift_flow(self.drift)
        assert flow.momentum is not None
        paths, cells = Characteristics(flow.band, flow.momentum * self.drift.time), [2 * m for m in flow.band.nodes]
        return [PeriodicSpline(paths.displacement(cells, inverse), self.grid) for inverse in (False, True)]

    @cached_property
    def _lattice(self) -> Level:
        """Over the whole image, since the flow carries the box's border a little way."""
        gap, grid = self.basis.pitch / NODES_PER_KNOT, self.grid
        axes = [
            np.linspace(0, side, min(n, round(side / gap) + 4)) for side, n in zip(grid.extent, grid.shape, strict=True)
        ]
        return Level(grid, axes, tuple(float(x[1]) for x in axes), (0.0,) * grid.dim)
