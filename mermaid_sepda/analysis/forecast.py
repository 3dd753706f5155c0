"""One person's future, given their past: in each mode of the change, a Gaussian conditional on their own steps."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.inputs import as_seed, whole
from ..dynamics.sampler import MAX_RESULT_VALUES, Draws
from ..errors import InputError
from ..estimation.covariance import measure
from ..estimation.dataset import Dataset
from ..estimation.growth import kernels_of
from ..estimation.increments import Steps, poses_of_visits
from ..estimation.stack import ImageStack
from ..estimation.visits import as_times
from ..geometry.arrays import same_kind
from ..geometry.gaps import filled
from ..geometry.spline import Spline
from ..parallel import torch_has_the_cores
from .cohort import CohortEffects
from .subjects import VOXELS_AT_ONCE


@torch_has_the_cores()
def forecast(
    cohort: CohortEffects, images: Any, times: Any, at: float, count: int, seed: int | None, covariates: Any
) -> Draws:
    fit, change = cohort.fit, cohort.fit.change
    if change is None:
        raise InputError("A forecast needs a fit to visits with learned noise: give estimate subjects and times.")
    atlas, grid, count, seed = cohort.atlas, fit.grid, whole(count, "count"), as_seed(seed)
    if count * (grid.dim + 1) * atlas.reference.numel() > MAX_RESULT_VALUES:
        raise InputError(f"count {count} gives over {MAX_RESULT_VALUES} values: draw fewer, with several seeds.")
    scans = ImageStack(images, "images", atlas.reference, atlas.mask)
    when = as_times(times, len(scans))
    order = sorted(range(len(scans)), key=when.__getitem__)
    intervals = torch.tensor([*sorted(when), *as_times([at], 1)], dtype=torch.float64).diff().to(change.variances)
    if not (intervals > 0).all():
        raise InputError(f"times must differ from one another, and at={at} must lie after them all.")

    last, problems = atlas.register(scans.raw(order[-1:]))
    dataset = Dataset(grid, fit.kernel, scans, intervals, None, None, None, False, motion=atlas.motion)
    poses, strays = poses_of_visits(dataset, scans, dict.fromkeys(order[:-1], order[-1]))
    for i, reason in ({order[-1] + i: x for i, x in problems.items()} | strays).items():
        raise InputError(f"images[{i}] is not of the kind that was fitted: {reason}.")
    regression, design = change.regression(fit.covariates), cohort.design(covariates, 1)
    drift = design @ regression.coefficients(change.slopes)
    past = drift[:0]
    if len(order) > 1:
        moves = Steps(dataset, atlas, scans, [order], poses, last).measured(change.sweeps)[0]
        past = cohort.without_pose(moves - intervals[:-1, None].to(drift) * drift)
    mean, sd = _conditional(_scores(cohort, past, change.modes), intervals, change.variances)
    white = np.stack([np.random.default_rng([seed, i]).standard_normal(len(sd)) for i in range(count)])
    scores = mean + sd * (1 + regression.leverage(design)).sqrt() * torch.from_numpy(white).to(sd)
    velocities = scores.to(drift) @ change.modes + float(intervals[-1]) * drift

    source, size = Spline(filled(scans.raw(order[-1:])[0])), max(1, VOXELS_AT_ONCE // atlas.reference.numel())
    maps = torch.cat(list(atlas.changed(last, velocities.split(size))))
    drawn = torch.cat([source(grid.to_index(part)) for part in maps.split(size)])
    kind = drawn if scans.gives_tensors else None
    return Draws(same_kind(drawn, kind), same_kind(maps, kind), seed)


def _scores(cohort: CohortEffects, steps: Float[Tensor, "j size"], modes: Float[Tensor, "k size"]) -> Tensor:
    if not len(steps):
        return steps.new_zeros(0, len(modes)).double()
    basis, metric = cohort.atlas.basis, cohort.atlas.metric
    rows, span = (
        measure(basis.vectors(x, basis.at_knots), metric).double() for x in (steps, cohort.without_pose(modes))
    )
    return rows @ span.T @ torch.linalg.pinv(span @ span.T, rtol=1e-8, hermitian=True)


def _conditional(past: Float[Tensor, "j k"], intervals: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of the last step in each mode."""
    joint = torch.tensordot(variances, kernels_of(intervals[None])[0], 1)
    gains = (torch.linalg.pinv(joint[:, :-1, :-1], hermitian=True) @ joint[:, :-1, -1:])[..., 0]
    return (gains * past.T).sum(1), (joint[:, -1, -1] - (gains * joint[:, -1, :-1]).sum(1)).clamp_min(0).sqrt()
