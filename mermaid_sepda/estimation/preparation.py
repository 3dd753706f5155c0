"""From a cohort as it comes to one that can be registered: distinct scans of one kind, in one place, on one scale."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..errors import InputError
from ..geometry.grid import Grid
from ..registration.affine import identity
from .dataset import LEAST_IMAGES, Dataset
from .pose import Poses, Thumbnails, placed_images
from .screening import Screening, find_copies, find_poses, find_strays, flatness, screen
from .stack import ImageStack

MOST_STRAYS = 1 / 3
"""With more, the cohort is two groups, and which one is meant is not ours to say."""


def prepare(dataset: Dataset) -> tuple[Dataset, Screening]:
    """The dataset of the subjects that are kept, with their large poses undone."""
    grid, stack, thumbnails = dataset.grid, dataset.images, Thumbnails.of(dataset.images, dataset.grid)
    if dataset.baselines is None:
        found = screen(thumbnails, dataset.motion, partial(flatness, stack))
    else:
        earlier = Thumbnails.of(dataset.baselines, grid).values
        poses = find_poses(thumbnails, earlier, dataset.motion)[0]
        copies = find_copies(torch.cat([earlier, thumbnails.values], 1))
        found = Screening(poses, find_strays(thumbnails, earlier, poses, partial(flatness, stack)), copies)
    check_kept(found, dataset.names)
    kept = found.kept
    dataset = replace(dataset, covariates=dataset.covariates and dataset.covariates.of_subjects(kept))
    images = placed(stack, grid, kept, found.poses[kept])
    if dataset.baselines is None:
        return replace(dataset, images=levelled(images, grid), times=dataset.times[kept]), found
    baselines = dataset.baselines.picked(kept)
    images = levelled(images, grid, Thumbnails.of(baselines, grid).values) if any(images.partial) else images
    return replace(dataset, images=images, baselines=baselines, times=dataset.times[kept]), found


def check_kept(found: Screening, names: Sequence[str]) -> None:
    kept = found.kept
    if len(found.strays) > MOST_STRAYS * (len(kept) + len(found.strays)):
        reason = max(set(found.strays.values()), key=list(found.strays.values()).count)
        first, second = (", ".join(names[i] for i in group) for group in (kept, found.strays))
        raise InputError(
            f"The images are of two kinds, which must be fitted apart. One is {first}. "
            f"The other is {second}; beside the first, {reason}."
        )
    if len(kept) < LEAST_IMAGES:
        why = "".join(f" {names[i]} is a copy of {names[j]}." for i, j in list(found.copies.items())[:3])
        why += "".join(f" {names[i]} is left out: {reason}." for i, reason in found.strays.items())
        raise InputError(f"Too few images: a variance needs at least {LEAST_IMAGES}, and {len(kept)} count.{why}")


def placed(stack: ImageStack, grid: Grid, subjects: Sequence[int], poses: Poses) -> ImageStack:
    """Some of the images, with their poses undone."""
    if torch.equal(poses, identity(grid.dim, poses).expand_as(poses)):
        return stack.picked(subjects)
    return ImageStack(placed_images(stack, grid, subjects, poses), stack.name, stack.like, stack.mask)


def levelled(stack: ImageStack, grid: Grid, references: Tensor | None = None) -> ImageStack:
    """With the levels of partial scans set so that, where they have data, they match the others' or the references'."""
    if not any(stack.partial):
        return stack
    thumbnails = Thumbnails.of(stack, grid)
    weight, whole = thumbnails.weight.flatten(1), thumbnails.weight.flatten(1).sum(1)
    references = thumbnails[whole >= whole.median()].mean if references is None else references

    def levels(images: Tensor) -> tuple[Tensor, Tensor]:
        mean = (images.flatten(1) * weight).sum(1) / whole
        return mean, (((images.flatten(1) - mean[:, None]).square() * weight).sum(1) / whole).sqrt().clamp_min(1e-3)

    (own_mean, own_sd), (mean, sd) = levels(thumbnails.values), levels(references)
    scale = stack.levels[:, 1] * own_sd / sd
    matched = copy(stack)
    matched.levels = torch.stack([stack.levels[:, 0] + stack.levels[:, 1] * own_mean - scale * mean, scale], 1)
    return matched
