"""Turns a cohort into evidence about its displacements, finding the template and the drift if they are unknown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..dynamics.inputs import drift_of
from .alignment import Alignment
from .cohort import Cohort, intensity_level
from .drift import Drifter, displacement_misfit, fit_momentum, image_misfits
from .evidence import Evidence
from .region import bounding_box, choose_basis, edge_strength, foreground, pyramid
from .study import Study
from .template import plain_mean, sharpen
from .view import View

PILOT = 32
"""This many subjects teach the noise level and the prior; twice as many shape an unknown template."""
MOST_ROUNDS = 6
SETTLED = 0.8
"""Rounds go on while the noise variance falls to under this share."""


@dataclass(frozen=True)
class Observation:
    """`groups` have mean zero. `region` is where the images show structure."""

    groups: list[Evidence]
    alignment: Alignment
    view: View
    region: Tensor
    template: Tensor
    momentum: Tensor | None


def observe(study: Study, length: float | None) -> Observation:
    """Registers the cohort finely enough to see profiles of width `length`."""
    return _across_subjects(study, length) if study.baselines is None else _over_time(study, study.baselines, length)


def _across_subjects(study: Study, length: float | None) -> Observation:
    cohort, template, momentum = study.images, study.template, study.momentum
    drifter = None if drift_of(momentum) is None else Drifter(study.drift_model(momentum))
    known = template is not None and momentum is not None
    if template is not None and known:
        reference = template if drifter is None else drifter.carry(template[None], drifter.displacement(1)[None])[0]
        reference = _standardised(reference, study)
    else:
        reference = plain_mean(cohort)
    region = foreground(edge_strength(reference[None], study.grid)[0], study.mask)
    views = _views(study, region, length)
    alignment = Alignment(cohort, views[-1], reference, study.times)
    _register(alignment, views, learn_reference=not known)
    (group,) = alignment.evidence(views[-1])
    centred = (group.readings - group.readings.mean(0)) * _lost_mean(cohort)

    assert isinstance(alignment.references, Tensor)
    if template is None:
        mean, deviation = cohort.levels.median(0).values
        template = mean + deviation * (alignment.references if drifter is None else drifter.undo(alignment.references))
    elif momentum is None:
        misfits = image_misfits(views, _standardised(template, study), alignment.references)
        momentum = fit_momentum(study.drift_model(None), misfits)
    return Observation([replace(group, readings=centred)], alignment, views[-1], region, template, momentum)


def _over_time(study: Study, baselines: Cohort, length: float | None) -> Observation:
    grid, momentum = study.grid, study.momentum
    strength = torch.zeros_like(baselines.like)
    for batch in baselines.batches():
        strength += edge_strength(baselines.standardised(batch), grid).square().sum(0)
    region = foreground(strength.sqrt(), study.mask)
    views = _views(study, region, length)
    view, weight = views[-1], views[-1].observe(strength[None])[0] * views[-1].weight

    def align(momentum: Tensor | None) -> Alignment:
        references = baselines.standardised if drift_of(momentum) is None else _Drifted(study, baselines, momentum)
        alignment = Alignment(study.images, view, references, study.times)
        _register(alignment, views, learn_reference=False, pilot=PILOT // 2)
        return alignment

    def explain(coefficients: Tensor, under: Tensor | float) -> Tensor:
        moved = grid.from_index(view.displacement(coefficients[None].to(weight))[0])
        return fit_momentum(study.drift_model(None), [displacement_misfit(view, moved + under, weight)])

    if momentum is None:
        # The drift changes how noise shows in the images, so a first pass over a few subjects finds it roughly.
        first = Alignment(study.images, view, baselines.standardised, study.times)
        _register(first, views, learn_reference=False, pilot=PILOT // 2, everyone=False)
        momentum = explain(first.drift, 0.0)
    alignment = align(momentum)
    groups = alignment.evidence(view)
    rest = _common_drift(groups, alignment)
    lost = _lost_mean(study.images)
    groups = [replace(g, readings=(g.readings - g.project(rest[:, None]).T * g.time) * lost) for g in groups]
    if study.momentum is None:
        drifter = Drifter(study.drift_model(momentum))
        momentum = explain(rest * study.time, drifter.flow.band.read(drifter.displacement(study.time), view.axes))
    mean, deviation = baselines.levels.median(0).values
    return Observation(groups, alignment, view, region, mean + deviation * plain_mean(baselines), momentum)


class _Drifted:
    """Gives subjects' baselines, each moved by the drift for its own interval."""

    def __init__(self, study: Study, baselines: Cohort, momentum: Tensor | None) -> None:
        longest = float(study.times.max())
        self.drifter, self.baselines = Drifter(replace(study.drift_model(momentum), time=longest)), baselines
        horizons = np.linspace(0, 1, 5)
        self.moves = torch.stack([self.drifter.displacement(longest * t) for t in horizons[1:]])
        through = np.vander(study.times.cpu().numpy() / longest, 5) @ np.linalg.inv(np.vander(horizons))
        self.weights = torch.from_numpy(through[:, 1:]).to(self.moves)

    def __call__(self, subjects: Sequence[int]) -> Tensor:
        moves = torch.tensordot(self.weights[list(subjects)], self.moves, 1)
        return self.drifter.carry(self.baselines.standardised(subjects), moves)


def _common_drift(groups: Sequence[Evidence], alignment: Alignment) -> Tensor:
    """The displacement per unit time that all subjects share, by generalised least squares."""
    prior = alignment.spectrum.variance / alignment.times.mean()
    normal, right = torch.diag(alignment.times.mean() / prior), torch.zeros_like(prior)
    for group in groups:
        projection = group.projection.double()
        covariance = group.time * (projection * prior) @ projection.T + torch.diag(torch.ones_like(group.strengths))
        weighted = torch.cholesky_solve(projection, torch.linalg.cholesky(covariance)) * group.time
        normal += projection.T @ weighted * group.time
        right += group.readings[0] @ weighted
    drift: Tensor = torch.linalg.solve(normal, right)
    return drift


def _register(
    alignment: Alignment, views: Sequence[View], learn_reference: bool, pilot: int = PILOT, everyone: bool = True
) -> None:
    """Goes down the pyramid. On the finest view only the pilot subjects are left registered."""
    count = len(alignment.cohort)
    chosen = sorted(set(np.linspace(0, count - 1, pilot * (1 + learn_reference)).round().astype(int).tolist()))
    others = sorted(set(range(count)) - set(chosen)) if everyone else []
    for view in views:
        alignment.enter(view, chosen)
        for done in range(MOST_ROUNDS):
            before = alignment.noise
            alignment.sweep(view, chosen, learn=True, slack=3)
            if learn_reference:
                sharpen(alignment, view.basis, chosen)
            if done and alignment.noise > SETTLED * before:
                break
        if view is not views[-1] or learn_reference:
            alignment.sweep(view, others, learn=False, slack=10)
    if learn_reference and others:
        sharpen(alignment, views[-1].basis, range(count))


def _views(study: Study, region: Tensor, length: float | None) -> list[View]:
    return pyramid(choose_basis(study.grid, bounding_box(region, study.grid), length, study.images.like), study.mask)


def _standardised(image: Tensor, study: Study) -> Tensor:
    mean, deviation = intensity_level(image, None if study.mask is None else study.mask > 0, "template")
    return (image - mean) / deviation


def _lost_mean(cohort: Cohort) -> float:
    """Restores the variance that taking out the cohort's mean removes."""
    return math.sqrt(len(cohort) / (len(cohort) - 1))
