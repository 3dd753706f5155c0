"""What a fit keeps of its registrations: enough to register new subjects in the same way, and to give anyone's map."""

import math
from collections.abc import Iterable, Iterator, Sequence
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
from ..geometry import separable
from ..geometry.basis import Basis
from ..geometry.folds import folded, smoothed_over
from ..geometry.grid import Grid
from ..geometry.jacobian import stretch
from ..geometry.pyramid import Level
from ..geometry.reading import nearest
from ..geometry.spline_periodic import PeriodicSpline
from ..parallel import Client
from ..registration.affine import Motion, identity, moved
from ..registration.spline_velocity import SplineVelocity
from . import batch as tasks
from .covariance import image_metric
from .dataset import Dataset
from .groupwise import Groupwise
from .hyperprior import Hyperprior
from .pose import Thumbnails
from .preparation import levelled, placed
from .reference import Hessian
from .screening import find_poses, find_strays, flatness, resemblance
from .stack import ImageStack
from .sweeping import hessians_of, register_all

NODES_PER_KNOT, SQUARINGS = 3, 4
"""Of the maps that are handed out, which are read by cubic splines and are then within 0.05 voxels of the flow."""
LEAST_LENGTH = 0.2
"""Where a subject's map shortens a length by more, a velocity is not scaled back in full."""
LEAST_STRETCH = 0.02
"""A determinant on the lattice is not resolved below this."""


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

    @cached_property
    def hessians(self) -> list[Hessian]:
        """On each scale."""
        return hessians_of(self.sweeps, self.reference[None], self.mask, self.weight)

    @cached_property
    def metric(self) -> Float[Tensor, "d d *knots"]:
        return image_metric(self.hessians[-1])

    def register(
        self, images: Any, client: Client | None = None, beyond: float = math.inf
    ) -> tuple[Registered, dict[int, str]]:
        """New subjects, and the reason for each that is no deformed copy of the reference.

        One whose residuals exceed the usual by `beyond` may bend as no one in the cohort does. It is registered again
        under the prior that held before anyone was seen.
        """
        grid, stack = self.grid, ImageStack(images, "images", self.reference, self.mask)
        thumbnails, everyone = Thumbnails.of(stack, grid), range(len(stack))
        small = thumbnails.level.reduce(self.reference[None])
        poses = find_poses(thumbnails, small, self.motion, self.usual[0])[0]
        strays = find_strays(thumbnails, small, poses, partial(flatness, stack), self.usual)
        stack, times = levelled(placed(stack, grid, everyone, poses), grid, small), self.mean.new_ones(len(stack))
        dataset = Dataset(grid, self.drift.kernel, stack, times, None, None, None, False, client=client)
        unknowns, excess = register_all(dataset, self.hessians, self.mean)
        if odd := [i for i in (excess > beyond).nonzero().flatten().tolist() if i not in strays]:
            first, few = Hyperprior.of(self.basis).first, replace(dataset, images=stack.picked(odd), times=times[odd])
            wider = [replace(h, prior=replace(h.prior, variances=h.prior.variances + first)) for h in self.hessians]
            unknowns[odd], excess[odd] = register_all(few, wider, self.mean)
        return Registered(unknowns[:, : len(self.mean)] - self.centre, poses, excess), strays

    def maps(self, subjects: Registered, inverse: bool = False, mended: bool = True) -> Float[Tensor, "n d *grid"]:
        """In units, with subject = template(map); or the `inverse` maps, on the template's grid. None that is
        `mended` folds."""
        maps = self._maps(subjects.velocities, subjects.poses, inverse)
        return self._mended(maps) if mended else maps

    def changed(self, subject: Registered, changes: Iterable[Float[Tensor, "n size"]]) -> Iterator[Tensor]:
        """Maps `[n, d, *grid]` of one subject's own image, for batches of velocities on the reference.

        Each is pulled back to the subject and then followed, so that it is a flow there too.
        """
        dim, positions = self.grid.dim, self._transform.positions
        there = self._flowed(subject.velocities, moved(subject.poses, positions, dim), False)
        slopes = torch.stack(separable.partials(self._derivatives, there[0]), -1).movedim(0, -2)
        damped = slopes.mT @ slopes + LEAST_LENGTH**2 * torch.eye(dim).to(slopes)
        back = torch.linalg.solve(damped, slopes.mT).movedim((-2, -1), (0, 1)) * (1 + LEAST_LENGTH**2)
        for velocities in changes:
            fields = self.basis.vectors(velocities, self._transform.matrices)
            own = (back * self._read(fields, there.expand_as(fields))[:, None]).sum(2)
            yield self._mended(self.lattice.at_voxels(self._exponential(own)).add_(self.grid.identity(own)))

    def _mended(self, maps: Tensor) -> Tensor:
        for i in folded(maps, self.grid).flatten(1).any(1).nonzero().flatten().tolist():
            if (mended := smoothed_over(maps[i], self.grid)) is None:
                raise ConvergenceError(
                    "A subject's map folds: it differs from the template by more than a deformation."
                )
            maps[i] = mended
        return maps

    def log_jacobians(self, subjects: Registered) -> Float[Tensor, "n *lattice"]:
        """Of each subject's volume over the reference's."""
        logs = (
            stretch(separable.partials(self._derivatives, self._displacement(subjects.velocities, True)))
            .clamp_min_(LEAST_STRETCH)
            .log_()
        )
        return logs.sub_(torch.linalg.det(subjects.poses).log().view(-1, *[1] * self.grid.dim))

    def log_rates(self, velocities: Float[Tensor, "n size"]) -> Float[Tensor, "n *lattice"]:
        """The same to first order, for small changes: minus the divergence."""
        fields = self.basis.vectors(velocities, self.basis.at(self.lattice.axes)).unbind(1)
        parts = zip(self._derivatives, fields, range(-self.grid.dim, 0), strict=True)
        return -torch.stack([separable.along(*part) for part in parts]).sum(0)

    def on_reference(self, labels: Tensor) -> Tensor:
        """From the template's grid."""
        if self.drift.momentum is None:
            return labels
        return nearest(labels, self.grid.to_index(self._drifted(self.grid.identity(self.reference)[None], False)[0]))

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
        return self._read(self._displacement(velocities, inverse), points).add_(points)

    def _displacement(self, velocities: Tensor, inverse: bool) -> Float[Tensor, "n d *lattice"]:
        transform = self._transform
        if not self.sweeps[-1].scale.transform.flows:
            return (transform.inverse(velocities) if inverse else transform(velocities).points) - transform.positions
        return self._exponential(self.basis.vectors(-velocities if inverse else velocities, transform.matrices))

    def _exponential(self, velocities: Float[Tensor, "n d *lattice"]) -> Float[Tensor, "n d *lattice"]:
        """By cubic splines and from a midpoint step: the linear squaring of a registration is too rough to keep."""
        positions, field = self._transform.positions, velocities / 2**SQUARINGS
        field = self._read(field, positions + field / 2)
        for _ in range(SQUARINGS):
            field = field + self._read(field, positions + field)
        return field

    def _read(self, fields: Tensor, points: Tensor) -> Tensor:
        return torch.stack([self.lattice.sampled(field)(points) for field in fields.unbind(1)], 1)

    @cached_property
    def _transform(self) -> SplineVelocity:
        return SplineVelocity(self.basis, self.lattice.axes, flows=False)

    @cached_property
    def _derivatives(self) -> list[Tensor]:
        parts = zip(self.lattice.shape, self.lattice.step, strict=True)
        return separable.tensors(
            [separable.natural_spline(n, np.arange(float(n)), True) / h for n, h in parts], self.reference
        )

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
    def lattice(self) -> Level:
        """Over the whole image, since the flow carries the box's border a little way."""
        gap, grid = self.basis.pitch / NODES_PER_KNOT, self.grid
        axes = [
            np.linspace(0, side, min(n, round(side / gap) + 4)) for side, n in zip(grid.extent, grid.shape, strict=True)
        ]
        return Level(grid, axes, tuple(float(x[1]) for x in axes), (0.0,) * grid.dim)
