"""Runs a task of `batch` on many subjects, a batch at a time, on threads or on a cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..parallel import in_order
from . import batch as tasks
from .dataset import Dataset
from .reference import Hessian, Reference

Observed = tuple[Tensor, Tensor]
"""Some subjects' images at the points of a scale, and the weights of those."""
Own = Callable[[Sequence[int]], Tensor]
"""Gives the standardised references of a list of subjects."""

MATRIX_VALUES, POINTS_AT_ONCE, ACCELERATOR_ROOM = 2**22, 2**18, 32
"""Sizes of a batch that a processor's cache holds, and how many times more keep a GPU busy."""


def batches_of(dataset: Dataset, shared: tasks.Sweep | Hessian, subjects: Sequence[int]) -> list[list[int]]:
    room = 1 if dataset.images.like.is_cpu else ACCELERATOR_ROOM
    if isinstance(shared, tasks.Sweep):
        return dataset.images.batches(subjects, room * MATRIX_VALUES // shared.scale.size**2)
    most = min(256 * room, max(1, room * POINTS_AT_ONCE // math.prod(shared.reference.scale.level.shape)))
    count = -(-len(subjects) // most)
    if room == 1 and len(subjects) > most // 2:  # even, for two threads, and the same for one
        count = min(count + count % 2, len(subjects))
    return [list(subjects[len(subjects) * i // count : len(subjects) * (i + 1) // count]) for i in range(count)]


def sweep(
    dataset: Dataset,
    shared: tasks.Sweep | Hessian,
    task: Callable[..., tasks.Results],
    subjects: Sequence[int],
    unknowns: Float[Tensor, "n size"],
    drift: Float[Tensor, " moving"],
    own: Own | None = None,
    observed: Observed | None = None,
    more: Sequence[Tensor] = (),
    progress: Callable[[float], object] = lambda done: None,
) -> tuple[Tensor, list[tuple[list[int], list[Tensor]]]]:
    """The new unknowns of all subjects; and each batch with the rest of its results."""
    batches, all_spans = batches_of(dataset, shared, subjects), dataset.times / dataset.time
    scale = shared.scale if isinstance(shared, tasks.Sweep) else shared.reference.scale
    if isinstance(shared, Hessian):
        shared.degrees  # noqa: B018  # factorised once, before threads or workers share it

    def arguments() -> Iterator[tuple[Any, ...]]:
        done = 0
        for batch in batches:
            rows, spans = slice(done, done := done + len(batch)), all_spans[batch]
            if observed is None:
                target, weight = scale.observe(dataset.images, batch)
            else:
                target, weight = observed[0][rows], observed[1][rows if len(observed[1]) > 1 else slice(None)]
            mean = (spans[:, None] * drift).to(target)
            yield shared, None if own is None else own(batch), unknowns[batch], *more, target, weight, mean, spans

    updated, results = unknowns.clone(), []
    for batch, (found, *rest) in zip(
        batches, in_order(task, arguments(), len(batches), unknowns, dataset.client), strict=True
    ):
        updated[batch] = found
        results.append((batch, rest))
        progress(len(results) / len(batches))
    return updated, results


def hessians_of(
    sweeps: Sequence[tasks.Sweep], references: Float[Tensor, "g *grid"], mask: Tensor | None, weight: Tensor
) -> list[Hessian]:
    """The mean of the references' on each scale. `weight` is that of the points on the finest scale."""
    known, one = None if mask is None else mask[None], references.new_ones(1, dtype=torch.float64)
    weights = [*[x.scale.level.observe(references[:1], known)[1] for x in sweeps[:-1]], weight]
    return [
        Hessian(Reference(x.scale, references), x.likelihood, x.prior, w, one)
        for x, w in zip(sweeps, weights, strict=True)
    ]


def register_all(
    dataset: Dataset,
    hessians: Sequence[Hessian],
    drift: Float[Tensor, " moving"],
    own: Own | None = None,
    progress: Callable[[float], object] = lambda done: None,
) -> tuple[Float[Tensor, "n size"], Float[Tensor, " n"]]:
    """Every subject's unknowns, from the prior's mean and down all scales, and its residual excess."""
    everyone, unknowns = (
        range(len(dataset.images)),
        dataset.images.like.new_zeros(len(dataset.images), hessians[0].reference.scale.size),
    )
    unknowns[:, : len(drift)] = drift
    *coarse, finest = (hessian.stiffened for hessian in hessians)
    for hessian in coarse:
        unknowns = sweep(dataset, hessian, tasks.approach, everyone, unknowns, drift, own)[0]
    unknowns, results = sweep(dataset, finest, tasks.converge, everyone, unknowns, drift, own, progress=progress)
    return unknowns, torch.cat([rest[0] for _, rest in results])
