"""The change from each visit of a person to the next, as a velocity on the template.

All of a person's visits go to the template through one map, so that map adds no change. Each step is registered in
both directions, and half the difference is kept. Whatever a registration does to any pair, such as shrinking a thin
shape, then cancels, and reversing time reverses the sign.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.pyramid import Level
from ..registration.affine import identity, moved
from .atlas import Atlas, Registered
from .batch import Sweep
from .dataset import Dataset
from .groupwise import Groupwise, descend, evenly
from .hyperprior import Hyperprior
from .pose import Poses, Thumbnails, read_at
from .screening import find_strays, flatness
from .stack import ImageStack
from .sweeping import hessians_of, register_all
from .template import complete_images

POSE_CELLS = {2: 128, 3: 48}
"""Along the longest side. They place a visit to a small part of a voxel."""
PILOT_STEPS = {2: 16, 3: 8}
"""They set the prior and the likelihood, each in both directions."""


def poses_of_visits(dataset: Dataset, scans: ImageStack, anchors: dict[int, int]) -> tuple[Poses, dict[int, str]]:
    """Of all scans, to the visit that `anchors` gives for some of them; and why any is not of that visit's person.

    Even the smallest are undone: seen through a person's map, a shift is no longer rigid, and would pass for change.
    """
    grid, others = dataset.grid, list(anchors)
    poses = identity(grid.dim, scans.like).repeat(len(scans), 1, 1)
    if not others:
        return poses, {}
    own, references = Thumbnails.of(scans, grid, others), Thumbnails.of(scans, grid, list(anchors.values())).values
    if dataset.motion != "none":
        poses[others], level = own.aligned(references, dataset.motion), Level.tiling(grid, POSE_CELLS[grid.dim])
        for batch in scans.batches(others):
            finer = Thumbnails.of(scans, grid, batch, level)
            sources = level.reduce(complete_images(scans, [anchors[i] for i in batch]))
            poses[batch] = finer.aligned(sources, dataset.motion, poses[batch])
    strays = find_strays(own, references, poses[others], partial(flatness, scans.picked(others)))
    return poses, {others[i]: reason for i, reason in strays.items()}


@dataclass(frozen=True, eq=False)
class Steps:
    """`people` lists the `scans` of each in time. `poses` take those to the visit that is `registered`."""

    dataset: Dataset
    atlas: Atlas
    scans: ImageStack
    people: Sequence[Sequence[int]]
    poses: Poses
    registered: Registered

    def pilot(self) -> Groupwise:
        """A few steps, registered under the prior and the likelihood that they suggest."""
        some = evenly(range(len(self._ends) // 2), PILOT_STEPS[self.dataset.grid.dim])
        pilots, scales = [2 * i + way for i in some for way in (0, 1)], [sweep.scale for sweep in self.atlas.sweeps]
        prior = Hyperprior.of(self.atlas.basis)
        return descend(self._targets, scales, self._sources, prior, pilots, typical=self._typical)

    def measured(
        self, sweeps: Sequence[Sweep], progress: Callable[[float], object] = lambda done: None
    ) -> tuple[Float[Tensor, "m size"], Float[Tensor, " m"]]:
        """The velocity of each step, person after person, and its squared residual over the usual."""
        atlas = self.atlas
        hessians = hessians_of(sweeps, self._typical, atlas.mask, atlas.weight)
        unknowns, excess = register_all(self._targets, hessians, 0 * atlas.mean, self._sources, progress)
        return (unknowns[::2] - unknowns[1::2])[:, : len(atlas.mean)] / 2, excess.view(-1, 2).mean(1)

    @property
    def step_poses(self) -> Poses:
        """What was undone of each step."""
        earlier, later = ([scan for own in self.people for scan in own[part]] for part in (slice(-1), slice(1, None)))
        relative: Tensor = torch.linalg.solve(self.poses[earlier], self.poses[later])
        return relative

    @cached_property
    def _ends(self) -> list[tuple[int, int]]:
        """The source and the target of each step, forwards and then backwards, among the warped scans."""
        ends, done = [], 0
        for own in self.people:
            ends += [end for i in range(done, done + len(own) - 1) for end in ((i, i + 1), (i + 1, i))]
            done += len(own)
        return ends

    @cached_property
    def _warped(self) -> ImageStack:
        def images() -> Iterator[Tensor]:
            for i, own in enumerate(self.people):
                points = self.atlas.maps(self.registered[[i]], inverse=True, mended=False)
                there = moved(torch.linalg.inv(self.poses[list(own)]), points[0], self.atlas.grid.dim)
                yield from read_at(self.scans.raw(own), self.atlas.grid, there)

        return ImageStack(images(), self.scans.name, self.scans.like, self.atlas.mask)

    @cached_property
    def _typical(self) -> Tensor:
        """A person has edges that the template has lost."""
        return self._complete.raw(evenly(range(len(self._warped)), PILOT_STEPS[self.atlas.grid.dim] // 2))

    @cached_property
    def _complete(self) -> ImageStack:
        """With their gaps filled once, since each is a source on every level."""
        warped = self._warped
        return ImageStack((x for batch in warped.batches() for x in complete_images(warped, batch)), warped.name)

    @cached_property
    def _targets(self) -> Dataset:
        images = self._warped.picked([target for _, target in self._ends])
        return replace(self.dataset, images=images, times=images.like.new_ones(len(images)))

    def _sources(self, steps: Sequence[int]) -> Tensor:
        return self._complete.raw([self._ends[i][0] for i in steps])
