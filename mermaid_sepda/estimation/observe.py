"""Registers a cohort for a given layout, and turns the registrations into whitened observations."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..dynamics.flow import Flow
from ..dynamics.inputs import drift_of
from ..geometry.basis import Basis
from ..noise.base import Noise
from . import batch as tasks
from .dataset import Dataset
from .design import Carried, carry
from .drift import Drifter, Stiffened, displacement_misfit, fit_momentum
from .groupwise import Groupwise, descend, evenly
from .hyperprior import Hyperprior
from .longitudinal import DriftedBaselines, common_drift
from .objective import MeanChange
from .observations import Observations, whitened
from .origin import first_reference, structure_of
from .pose import Poses, undone
from .regression import Regression
from .space import Scale, bounding_box, layout_basis, pyramid
from .stack import ImageStack
from .sweeping import Own
from .template import complete_images

PILOTS = 32
"""Subjects who set the hyperparameters, to about a tenth. Twice as many shape an unknown template."""
OWN_BASELINE_COARSENESS = 1.3
"""Of the basis, where each subject has its own baseline and Hessian. In 2D that leaves a fifth of the work."""
SAME_COVERAGE = 0.8
"""A scan that has less of the usual information where it has data gets a Hessian of its own."""


@dataclass(frozen=True)
class Observed:
    """The `groups` have mean zero. `carried` is the layout that served as the prior, under the drift `momentum`."""

    groups: list[Observations]
    state: Groupwise
    excess: Tensor
    momentum: Tensor | None
    carried: Carried
    region: Tensor
    """Where the images show structure."""
    drift_objective: MeanChange | None = None

    @property
    def basis(self) -> Basis:
        return self.state.scale.transform.basis


def observe(dataset: Dataset, noise: Noise, poses: Poses, headroom: float = 1.0) -> Observed:
    """Finely enough to see the profiles of `noise`, made narrower by `headroom`. The `poses` have been undone."""
    length = float(noise.lengths(dataset.grid).min()) * headroom
    if dataset.baselines is None:
        seen = _across_subjects(dataset, noise, length, poses)
    else:
        seen = _over_time(dataset, dataset.baselines, noise, length, poses)
    restored = math.sqrt(len(poses) / (len(poses) - 1))  # the variance that taking out the mean removes
    return replace(seen, groups=[replace(group, values=group.values * restored) for group in seen.groups])


def _across_subjects(dataset: Dataset, noise: Noise, length: float, poses: Poses) -> Observed:
    grid, everyone = dataset.grid, range(len(dataset.images))
    drifter = None if drift_of(dataset.momentum) is None else Drifter(dataset.model(noise, dataset.momentum))
    reference, known = first_reference(dataset, drifter)
    region = structure_of(dataset, reference)
    basis = layout_basis(grid, bounding_box(region, grid), length, reference)
    carried, hyperprior = _prior(dataset, noise, dataset.momentum, basis, None if drifter is None else drifter.flow)
    pilots = evenly(everyone, PILOTS if known else 2 * PILOTS)
    others = sorted(set(everyone) - set(pilots))
    state = descend(dataset, pyramid(basis, False), reference, hyperprior, pilots, others, not known)
    if not known:
        state = state.swept(tasks.converge, others)[0].recentred(everyone, [1] * grid.dim)
    state, results = state.swept(tasks.converge, everyone, progress=partial(_report, dataset))

    groups: list[Observations] = []
    hessian, short = state.hessian(), _short_scans(state)
    for subjects in [sorted(set(everyone) - set(short)), *[[i] for i in short]]:
        own = hessian if not groups else replace(hessian, weight=state.scale.observe(dataset.images, subjects)[1])
        groups.append(
            Observations(subjects, 1.0, *whitened(own, 0, state.unknowns[subjects], state.drift, state.spans[0]))
        )
    groups = _with_poses(groups, dataset, poses, basis)
    if dataset.covariates is not None:
        own_rows = Regression.of(dataset.covariates.of_subjects(groups[0].subjects), groups[0].values)
        left = own_rows.residuals(groups[0].values) * ((len(own_rows.design) - 1) / own_rows.degrees) ** 0.5
        groups[0] = replace(groups[0], values=left + groups[0].values.mean(0))
    if short:
        mean = common_drift(groups, state.hyperprior.prior, 1.0)
        groups = [group.shifted(-mean[None]) for group in groups]
    else:
        groups = [replace(groups[0], values=groups[0].values - groups[0].values.mean(0))]
    return Observed(groups, state, torch.cat([rest[0] for _, rest in results]), dataset.momentum, carried, region)


def _over_time(dataset: Dataset, baselines: ImageStack, noise: Noise, length: float, poses: Poses) -> Observed:
    grid, momentum, everyone = dataset.grid, dataset.momentum, range(len(baselines))
    region = structure_of(dataset)
    basis = layout_basis(grid, bounding_box(region, grid), length, baselines.like, OWN_BASELINE_COARSENESS)
    scales, plain = pyramid(basis, False), partial(complete_images, baselines)
    finest = scales[-1]
    weight = finest.level.reduce(structure_of(dataset, strength=True))

    def explain(coefficients: Tensor, under: Tensor | float) -> tuple[Tensor, Stiffened]:
        moved = basis.vectors(coefficients[None].to(weight), finest.transform.matrices)[0]
        return fit_momentum(dataset.drift_model(None), displacement_misfit(finest.level.axes, moved + under, weight))

    if momentum is None:
        # The drift changes how noise shows in the images, so a first pass over a few subjects finds it roughly.
        quiet = replace(dataset, progress=lambda done: None)
        momentum = explain(
            descend(quiet, scales, plain, Hyperprior.of(basis), evenly(everyone, PILOTS), rounds=2).drift, 0.0
        )[0]
    carried, hyperprior = _prior(dataset, noise, momentum, basis)
    references = plain if drift_of(momentum) is None else DriftedBaselines(dataset, baselines, momentum)
    state, groups, excess = _own_references(dataset, scales, references, hyperprior)
    groups = _with_poses(groups, dataset, poses, basis)
    rest, change = common_drift(groups, state.hyperprior.prior, dataset.time), None
    if dataset.momentum is None:
        # Whatever registration does to any pair, such as shrinking a thin shape, it does backwards in time too.
        earlier = (image for batch in baselines.batches() for image in references(batch))
        backwards = replace(quiet, images=ImageStack(earlier, baselines.name, baselines.like, baselines.mask))
        back, reversed_groups, _ = _own_references(
            backwards, scales, partial(complete_images, dataset.images), hyperprior
        )
        reversed_groups = _with_poses(reversed_groups, dataset, torch.linalg.inv(poses), basis)
        both = (rest - common_drift(reversed_groups, back.hyperprior.prior, dataset.time)) / 2
        drifter = Drifter(dataset.drift_model(momentum))
        under = drifter.flow.band.read(drifter.displacement(dataset.time), finest.level.axes)
        momentum, problem = explain(both * dataset.time, under)
        scatter = basis.vectors(state.velocities[evenly(everyone, PILOTS)], finest.transform.matrices).var(0).sum(0)
        variance = float((scatter * weight).sum() / weight.sum())
        change = MeanChange.of(problem, momentum, dataset.time, variance, len(everyone))
    groups = [group.shifted(-rest[None] * group.time) for group in groups]
    return Observed(groups, state, excess, momentum, carried, region, change)


def _own_references(
    dataset: Dataset, scales: list[Scale], references: Own, hyperprior: Hyperprior
) -> tuple[Groupwise, list[Observations], Tensor]:
    """Each subject registered to its own reference, as a group by itself; and the residuals' excess."""
    everyone, times = range(len(dataset.images)), dataset.times.tolist()
    pilots = evenly(everyone, PILOTS // 2)
    state = descend(dataset, scales, references, hyperprior, pilots, sorted(set(everyone) - set(pilots)))
    state, results = state.swept(tasks.linearise, everyone, progress=partial(_report, dataset))
    groups = [
        Observations([subject], times[subject], *parts[3 * i : 3 * i + 3])
        for batch, (_, *parts) in results
        for i, subject in enumerate(batch)
    ]
    return state, groups, torch.cat([parts[0] for _, parts in results])


def _prior(
    dataset: Dataset, noise: Noise, momentum: Tensor | None, basis: Basis, flow: Flow | None = None
) -> tuple[Carried, Hyperprior]:
    carried = carry(dataset.model(noise, momentum), basis, dataset.times, flow)
    return carried, Hyperprior.of(basis, carried.stacked[len(carried.stacked) // 2])


def _short_scans(state: Groupwise) -> list[int]:
    stack = state.dataset.images
    partial_scans = [i for i, flag in enumerate(stack.partial) if flag]
    if not partial_scans:
        return []
    hessian = state.hessian()
    reference = hessian.reference
    edges = reference.spline.value_and_gradient(reference.positions)[1].square().sum(1).flatten()
    shares = torch.cat([state.scale.observe(stack, b)[1].flatten(1) @ edges for b in stack.batches(partial_scans)])
    usual = (
        shares.median()
        if len(partial_scans) > len(stack) / 2
        else shares.max().clamp_min(hessian.weight.flatten() @ edges)
    )
    return [i for i, share in zip(partial_scans, shares, strict=True) if share < SAME_COVERAGE * usual]


def _with_poses(groups: list[Observations], dataset: Dataset, poses: Poses, basis: Basis) -> list[Observations]:
    """As they would be had the poses not been undone, so that the mixed model sees how large those are."""
    if dataset.motion == "none":
        return groups
    moves = undone(poses, basis, dataset.motion)
    moves -= moves.mean(0) * (dataset.baselines is None)
    return [group.shifted(moves[group.subjects]) for group in groups] if moves.any() else groups


def _report(dataset: Dataset, done: float) -> None:
    dataset.progress(0.4 + 0.35 * done)
