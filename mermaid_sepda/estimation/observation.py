"""Turns a cohort into evidence about its displacements, finding the template and the drift if they are unknown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..dynamics.flow import Flow
from ..dynamics.inputs import drift_of
from ..errors import InputError
from ..noise.families import Noise
from .alignment import Alignment
from .basis import Basis
from .cohort import Cohort, intensity_levels
from .design import Carried, carry
from .drift import Drifter, displacement_misfit, fit_momentum, image_misfits
from .evidence import Evidence
from .hidden_drift import hidden_drift
from .longitudinal import DriftedBaselines, common_drift
from .prior import Prior
from .region import bounding_box, choose_basis, edge_strength, foreground, pyramid
from .study import Study
from .template import plain_mean, sharpen
from .view import View

PILOT = 32
"""This many subjects teach the residuals' size and the prior; twice as many shape an unknown template."""
MOST_ROUNDS = 6
SETTLED = 0.8
"""Rounds go on while the residual variance falls to under this share."""
OWN_BASELINE_COARSENESS = 1.3
"""Subjects with their own baselines each need their own Hessian, so their basis is this much coarser."""


@dataclass(frozen=True)
class Observation:
    """`groups` have mean zero. `region` is where the images show structure, and `carried` the layout that was used."""

    groups: list[Evidence]
    alignment: Alignment
    view: View
    region: Tensor
    template: Tensor
    momentum: Tensor | None
    carried: Carried | None


def observe(study: Study, noise: Noise | None, headroom: float = 1.0) -> Observation:
    """Registers the cohort finely enough to see the profiles of `noise`, made narrower by `headroom`."""
    length = None if noise is None else float(noise.lengths(study.grid).min()) * headroom
    if study.baselines is None:
        return _across_subjects(study, noise, length, trusted=headroom == 1)
    return _over_time(study, study.baselines, noise, length)


def _across_subjects(study: Study, noise: Noise | None, length: float | None, trusted: bool) -> Observation:
    cohort, template, momentum = study.images, study.template, study.momentum
    drifter = (
        None
        if drift_of(momentum) is None
        else Drifter(study.drift_model(momentum) if noise is None else study.model(noise, momentum))
    )
    known = template is not None and momentum is not None
    if template is not None and known:
        reference = template if drifter is None else drifter.carry(template[None], drifter.displacement(1)[None])[0]
        reference = _standardised(reference, study)
    else:
        reference = plain_mean(cohort)
    region = foreground(edge_strength(reference[None], study.grid)[0], study.mask)
    basis = choose_basis(study.grid, bounding_box(region, study.grid), length, cohort.like)
    views = pyramid(basis, study.mask)
    carried, prior = _prior(study, noise, momentum, basis, None if drifter is None else drifter.flow)
    alignment = Alignment(study, views[-1], reference, prior)
    _register(alignment, views, PILOT if known else 2 * PILOT, learn_reference=not known)
    (group,) = alignment.evidence(views[-1], lambda done: study.progress(0.4 + 0.35 * done))
    group = replace(group, readings=(group.readings - group.readings.mean(0)) * _lost_mean(cohort))

    assert isinstance(alignment.references, Tensor)
    if template is None:
        if momentum is None and noise is not None and trusted:
            momentum = hidden_drift(study.model(noise, None), group, basis)
            drifter = None if momentum is None else Drifter(study.drift_model(momentum))
        mean, deviation = cohort.levels.median(0).values
        template = mean + deviation * (alignment.references if drifter is None else drifter.undo(alignment.references))
    elif momentum is None:
        misfits = image_misfits(views, _standardised(template, study), alignment.references)
        momentum = fit_momentum(study.drift_model(None), misfits, soften=True)
    return Observation([group], alignment, views[-1], region, template, momentum, carried)


def _over_time(study: Study, baselines: Cohort, noise: Noise | None, length: float | None) -> Observation:
    grid, momentum = study.grid, study.momentum
    strength = torch.zeros_like(baselines.like)
    for batch in baselines.batches():
        strength += edge_strength(baselines.standardised(batch), grid).square().sum(0)
    region = foreground(strength.sqrt(), study.mask)
    basis = choose_basis(grid, bounding_box(region, grid), length, baselines.like, OWN_BASELINE_COARSENESS)
    views = pyramid(basis, study.mask)
    view, weight = views[-1], views[-1].observe(strength[None])[0] * views[-1].weight

    def explain(coefficients: Tensor, under: Tensor | float) -> Tensor:
        moved = grid.from_index(view.displacement(coefficients[None].to(weight))[0])
        return fit_momentum(study.drift_model(None), [displacement_misfit(view, moved + under, weight)])

    if momentum is None:
        # The drift changes how noise shows in the images, so a first pass over a few subjects finds it roughly.
        first = Alignment(study, view, baselines.standardised, Prior(basis, None))
        _register(first, views, PILOT, everyone=False, rounds=2)
        momentum = explain(first.drift, 0.0)
    carried, prior = _prior(study, noise, momentum, basis)
    references = baselines.standardised if drift_of(momentum) is None else DriftedBaselines(study, baselines, momentum)
    alignment = Alignment(study, view, references, prior)
    _register(alignment, views, PILOT // 2)
    groups = alignment.evidence(view, lambda done: study.progress(0.4 + 0.35 * done))
    rest, lost = common_drift(groups, prior, study.time), _lost_mean(study.images)
    groups = [replace(g, readings=(g.readings - g.project(rest[:, None]).T * g.time) * lost) for g in groups]
    if study.momentum is None:
        drifter = Drifter(study.drift_model(momentum))
        momentum = explain(rest * study.time, drifter.flow.band.read(drifter.displacement(study.time), view.axes))
    mean, deviation = baselines.levels.median(0).values
    return Observation(groups, alignment, view, region, mean + deviation * plain_mean(baselines), momentum, carried)


def _prior(
    study: Study, noise: Noise | None, momentum: Tensor | None, basis: Basis, flow: Flow | None = None
) -> tuple[Carried | None, Prior]:
    if noise is None:
        return None, Prior(basis, None)
    carried = carry(study.model(noise, momentum), basis, study.times, flow)
    return carried, Prior(basis, carried.stacked[len(carried.stacked) // 2].flatten(0, 1))


def _register(
    alignment: Alignment,
    views: Sequence[View],
    pilot: int,
    learn_reference: bool = False,
    everyone: bool = True,
    rounds: int = MOST_ROUNDS,
) -> None:
    """Goes down the pyramid. On the finest view only the pilot subjects are left fully registered."""
    study, count = alignment.study, len(alignment.cohort)
    chosen = sorted(set(np.linspace(0, count - 1, pilot).round().astype(int).tolist()))
    others = sorted(set(range(count)) - set(chosen)) if everyone else []
    for level, view in enumerate(views):
        alignment.enter(view, chosen)
        for done in range(rounds):
            study.progress(0.4 * everyone * (level + done / rounds) / len(views))
            before = alignment.noise.level
            alignment.learn(view, chosen)
            if learn_reference:
                sharpen(alignment, view.basis, chosen, [max(1, stride // 2) for stride in view.strides])
            if done and alignment.noise.level > SETTLED * before:
                break
        if others and (view is not views[-1] or learn_reference):
            alignment.sweep(view, others, roughly=view is not views[-1])
    if learn_reference:
        sharpen(alignment, views[-1].basis, range(count), [1] * study.grid.dim)


def _standardised(image: Tensor, study: Study) -> Tensor:
    mean, deviation = intensity_levels(image[None], study.images.inside)[0]
    if not deviation > 0:
        raise InputError("template is constant inside the mask, so it shows no deformation.")
    return (image - mean) / deviation


def _lost_mean(cohort: Cohort) -> float:
    """Restores the variance that taking out the cohort's mean removes."""
    return math.sqrt(len(cohort) / (len(cohort) - 1))
