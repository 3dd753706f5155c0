"""Fits the amplitudes of a given layout, and if asked its centres and widths."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.moments import MapLaw
from ..dynamics.response import respond
from ..geometry.gaps import filled
from ..noise.base import Noise
from .amplitudes import most_likely
from .bootstrap import bias_factors
from .calibration import calibration
from .centres import learn_layout
from .dataset import Dataset
from .design import VarianceStructure, carry
from .diagnostics import atypicality, explained_variance, predicted_moves
from .findings import Findings
from .groupwise import evenly
from .hidden_drift import hidden_drift
from .intervals import Variances, displacement_maps
from .matching import match_moments
from .mixed import ROUGHLY, MixedModel
from .objective import DriftObjective, LayoutObjective
from .observe import Observed, observe
from .origin import template_and_drift
from .pose import Poses, pose_fields, undone
from .pose_variance import without_pose
from .space import knot_level

POSE_SUBJECTS = 100
"""Enough to show a pose of half the anatomy's own rigid variance."""
ON_ANATOMY = 0.3
"""The share of a knot's surroundings that must show structure. At under a half, the outline's knots count."""
LEARNING_HEADROOM = 0.65
"""Learning may find narrower profiles, so the basis is made for this share of the given width."""


def fit_layout(
    dataset: Dataset,
    poses: Poses,
    noise: Noise,
    structure: VarianceStructure,
    method: str,
    loss: str,
    learn: Collection[str],
) -> Findings:
    template, momentum, corrections = dataset.template, dataset.momentum, {}
    if method == "likelihood" or momentum is None or learn:
        seen = observe(dataset, noise, poses, LEARNING_HEADROOM if learn else 1.0)
        reference, momentum, pose = seen.state.references, seen.momentum, _pose(dataset, seen, poses)
        drift: DriftObjective | None = seen.drift_objective
        if dataset.baselines is not None:
            mean, deviation = dataset.baselines.levels.median(0).values
            template = mean + deviation * filled(dataset.baselines.moments()[0])
        else:
            assert isinstance(reference, Tensor)
            if template is None and momentum is None and not learn:
                momentum = hidden_drift(dataset.model(noise, None), seen.groups[0], seen.basis)
                corrections = {} if momentum is None else {"hidden_drift": float(momentum.square().mean().sqrt())}
            template, momentum, drift = template_and_drift(dataset, reference, momentum)
        if learn:
            noise = learn_layout(dataset.model(noise, momentum), seen.groups, seen.basis, pose, learn)
    assert template is not None
    model = dataset.model(noise, momentum)
    dataset.progress(0.9)
    if method == "likelihood":
        found = _by_likelihood(dataset, seen, model, template, structure, pose, poses)
        return replace(found, corrections=corrections | found.corrections, drift_objective=drift)
    law, owners = MapLaw(respond(model)), structure.owners(noise, template)
    return _findings(model, template, match_moments(dataset, template, law, owners, method, loss), structure, law)


def _pose(dataset: Dataset, seen: Observed, poses: Poses) -> Tensor:
    """The pose's fields, if the cohort moves rigidly by more than smooth anatomy and the layout would.

    Otherwise the pose would stand in for whatever the layout lacks, and take variance from its widest profiles.
    """
    basis, state, some = seen.basis, seen.state, evenly(range(len(poses)), POSE_SUBJECTS)
    fields, inside = pose_fields(basis, dataset.motion), knot_level(basis).reduce(seen.region.to(poses)) > ON_ANATOMY
    moves = state.velocities[some] - (state.spans[some, None] - 1).to(poses) * state.velocities.mean(0)

    def shows(known: Tensor | None) -> bool:
        return bool(without_pose(basis, moves, poses[some], dataset.motion, inside, known=known)[2].any())

    if not shows(None):
        return fields[:0]
    design = seen.carried.design(VarianceStructure(basis.grid.dim), fields)
    variances = MixedModel(seen.groups, design).maximise(tolerance=ROUGHLY).parameters.fields[design.owners]
    return fields if shows(design.columns(dataset.time) * variances.sqrt()[:, None]) else fields[:0]


def _by_likelihood(
    dataset: Dataset,
    seen: Observed,
    model: Model,
    template: Tensor,
    structure: VarianceStructure,
    pose: Tensor,
    poses: Poses,
) -> Findings:
    carried = seen.carried
    if carried.model.noise is not model.noise or carried.model.momentum is not model.momentum:
        carried = carry(model, seen.basis, dataset.times)
    mixed = MixedModel(seen.groups, carried.design(structure, pose))
    fitted, best = most_likely(mixed, dataset.grid, dataset.time)
    judged, posed, moved = predicted_moves(mixed, best, fitted.constrained)
    taken = undone(poses, seen.basis, dataset.motion)[judged] if dataset.motion != "none" else 0.0
    explained = explained_variance(seen.state, judged, posed - taken, moved - taken)
    name, factors = "calibration", calibration(mixed, best, seen.basis, dataset.time)
    if factors is None:
        name, factors = "bootstrap", bias_factors(dataset, model, template, fitted, mixed.design, explained)
    corrected = fitted if factors is None else fitted.scaled(factors)
    predictions = best.fields.new_zeros(len(poses), len(mixed.design.effects(dataset.time)))
    for law in mixed.marginals(best):
        rows = torch.as_tensor(law.group.subjects, device=poses.device)
        predictions[rows[:, None], law.active] = law.predictions
    return replace(
        _findings(model, template, corrected, structure, MapLaw(carried.response)),
        state=seen.state,
        excess=seen.excess,
        predictions=predictions[:, : model.processes],
        explained_variance=explained,
        atypicality=atypicality(mixed, best, seen.excess),
        objective=LayoutObjective(mixed, best, 1.0 if factors is None else factors, model, seen.basis, dataset.times),
        corrections={} if factors is None else {name: float((corrected.values.sum() / fitted.values.sum()).sqrt())},
        pose_sd=best.pose.sqrt(),
    )


def _findings(model: Model, template: Tensor, fitted: Variances, structure: VarianceStructure, law: MapLaw) -> Findings:
    loading = structure.loading(structure.owners(model.noise, template), model.time)
    covariance, limits = displacement_maps(law, fitted, loading, model.time)
    errors, intervals = fitted.amplitude_errors()
    return Findings(
        noise=model.noise.with_amplitudes(
            structure.shaped(fitted.values.sqrt()), structure.duration if structure.phases > 1 else 1.0
        ),
        standard_errors=structure.shaped(errors),
        amplitude_intervals=torch.stack([structure.shaped(x) for x in intervals.T.contiguous()], -1),
        constrained=structure.shaped(fitted.constrained),
        covariance=covariance,
        limits=limits,
        template=template,
        momentum=model.momentum,
        mean_displacement=law.response.mean((loading @ fitted.values / model.time).to(template)[None]),
    )
