"""Fits people's visits: their anatomy as a cohort's, and the steps between visits as drift and random change."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..errors import InputError
from .atlas import Atlas, Registered
from .change import Change
from .check import MOST_IMAGES
from .covariance import measure, pointwise
from .dataset import Dataset
from .drift import displacement_misfit, fit_momentum
from .findings import Findings
from .fit import FittedModel
from .growth import PARTS, Timing, modes_of, variance_limits
from .increments import Steps, poses_of_visits
from .learned import DOUBT, FEWEST, learned_findings, measured_knots, posterior_draws, register_flows
from .objective import MeanChange
from .origin import structure_of, template_and_drift
from .pose import Poses, Thumbnails
from .pose_variance import without_pose
from .preparation import levelled, placed
from .regression import Regression
from .screening import Screening, screen
from .space import knot_level
from .stack import ImageStack
from .summary import by_image, summarise
from .visits import Visits


def fit_over_time(given: Dataset, visits: Visits) -> FittedModel:
    people, anchors, poses, left_out = _screened(given, visits)
    dataset, screening = _cross_section(given, visits, people, anchors)
    state, excess, known = register_flows(dataset)
    if not known:
        state = replace(state, references=state.recentred(range(len(people)), [1] * given.grid.dim).references)
    some = Thumbnails.of(dataset.images, dataset.grid, range(min(len(people), MOST_IMAGES)))
    atlas = Atlas.of(state, some, dataset.drift_model(None), centred=not known)
    registered = Registered(state.velocities - atlas.centre, screening.poses, excess)

    later = replace(dataset, progress=lambda done: given.progress(0.4 + 0.4 * done))
    steps = Steps(later, atlas, visits.scans, list(people.values()), poses, registered)
    timing = Timing.of([[visits.times[scan] for scan in own] for own in people.values()], atlas.reference)
    found, change = _findings(steps, timing, list(people), given.momentum)
    fit = summarise(dataset, screening, found, list(people), atlas)

    person = {scan: i for i, own in enumerate(people.values()) for scan in own}
    rows = [person.get(scan, len(people)) for scan in visits.rows]

    reasons = {row: left_out[scan] for row, scan in enumerate(visits.rows) if scan in left_out}
    return replace(
        fit,
        count=len(rows) - len(reasons),
        left_out=reasons,
        loadings=given.out(by_image(torch.as_tensor(fit.loadings), rows)),
        atypicality=given.out(by_image(torch.as_tensor(fit.atypicality), rows, math.inf)),
        observed_variance=None,
        history=state.history,
        registered=registered,
        change=change,
    )


def _screened(given: Dataset, visits: Visits) -> tuple[dict[str, list[int]], list[int], Poses, dict[int, str]]:
    """The people who count and the middle visit of each, all scans' poses to that, and why others are left out."""
    # Of two visits that are as near the middle, the choice must not depend on which came first.
    looks, times = Thumbnails.of(visits.scans, given.grid).values.flatten(1).pow(3).sum(1).tolist(), visits.times
    middle = {
        name: min(own, key=lambda i: (round(abs((times[i] - times[own[0]]) / span - 0.5), 6), looks[i]))
        for name, own in visits.people.items()
        for span in [times[own[-1]] - times[own[0]] or 1.0]
    }
    anchors = {scan: middle[name] for name, own in visits.people.items() for scan in own if scan != middle[name]}
    poses, strays = poses_of_visits(given, visits.scans, anchors)
    left_out = {scan: f"beside another visit of its person, {reason}" for scan, reason in strays.items()}
    people = {name: [scan for scan in own if scan not in strays] for name, own in visits.people.items()}
    left_out |= {own[0]: "its person has no other visit that counts" for own in people.values() if len(own) < 2}
    people = {name: own for name, own in people.items() if len(own) > 1}
    if len(people) < FEWEST:
        raise InputError(
            f"Too few people to learn their change: {len(people)} have two visits or more. "
            f"Give a layout as noise, or at least {FEWEST} people."
        )
    return people, [middle[name] for name in people], poses, left_out


def _cross_section(
    given: Dataset, visits: Visits, people: dict[str, list[int]], anchors: list[int]
) -> tuple[Dataset, Screening]:
    """One visit of each person. No one is a stray for looking unlike the others, which is no change."""
    grid, row = given.grid, {scan: row for row, scan in reversed(list(enumerate(visits.rows)))}
    # A baseline has no row of covariates, so its person's nearest follow-up lends one.
    rows = [
        row[min(row.keys() & own, key=lambda scan: abs(visits.times[scan] - visits.times[anchor]))]
        for anchor, own in zip(anchors, people.values(), strict=True)
    ]
    images: ImageStack = visits.scans.picked(anchors)
    poses = screen(Thumbnails.of(images, grid), given.motion, None).poses
    dataset = replace(
        given,
        images=levelled(placed(images, grid, range(len(anchors)), poses), grid),
        times=given.times.new_ones(len(anchors)),
        baselines=None,
        visits=None,
        momentum=None if given.template is None else images.like.new_zeros(grid.dim, *grid.shape),
        covariates=given.covariates and given.covariates.of_subjects(rows),
        progress=partial(_first_half, given),
    )
    return dataset, Screening(poses, {}, {})


def _first_half(dataset: Dataset, done: float) -> None:
    dataset.progress(done / 2)


def _findings(steps: Steps, timing: Timing, names: list[str], momentum: Tensor | None) -> tuple[Findings, Change]:
    dataset, atlas, basis = steps.dataset, steps.atlas, steps.atlas.basis
    pilot = steps.pilot()
    raw, excess = steps.measured(pilot.sweeps, lambda done: dataset.progress(0.4 + 0.8 * done))
    measured, weight = measured_knots(dataset, atlas.reference, basis)
    moves, _, pose_variances = without_pose(basis, raw, steps.step_poses, dataset.motion, weight == 1, centre=False)

    shares = timing.shares(moves[:0])
    for _ in range(2):  # the drift and the shares depend on one another, but weakly
        residuals = _about_the_drift(moves, timing, shares, dataset)[2]
        rows = measure(basis.vectors(residuals, basis.at_knots), atlas.metric)
        shares = timing.shares(rows)
    scores, variances = modes_of(timing, rows, shares)
    unmixing, hessian = torch.linalg.pinv(scores).to(moves), pilot.hessian()
    # Forecasts keep the modes as registration shows them. Whatever is reported of all people is without its shrinkage.
    modes = unmixing @ residuals
    slopes, regression, _ = _about_the_drift(moves + hessian.shrinkage(raw, len(names)), timing, shares, dataset)
    fields = basis.vectors(
        _about_the_drift(moves + hessian.shrinkage(raw, 1), timing, shares, dataset)[2], basis.at_knots
    )
    shapes = torch.tensordot(unmixing, fields, 1)

    # The last sum is all that lasts after a unit of time, which is the fit's noise.
    sums = torch.cat([torch.eye(3), torch.tensor([[1.0, 1.0, 0.0]])]).to(variances)
    parts = [shapes * x.sqrt().to(shapes).view(-1, *[1] * (shapes.dim() - 1)) for x in sums @ variances.T]
    near, far = variance_limits(timing, fields.flatten(2), shares, sums, regression.degrees)
    hidden = _along_an_axis(basis.vectors(posterior_draws(pilot), basis.at_knots))
    far[..., 1] += DOUBT * hidden * (sums / timing.sizes).amax(1, keepdim=True).to(hidden)
    modelled = torch.stack([_along_an_axis(part) for part in parts[:3]]).clamp(*near[:3].unbind(-1))
    sd, limits = (_on_grid(x, atlas) for x in (modelled, far.movedim(-1, 1)))
    limits = torch.where(measured[..., None], limits.movedim(1, -1), limits.new_tensor([0.0, torch.inf]))

    drift, time = regression.coefficients(slopes)[0], float(timing.sizes[1])
    objective = None
    if momentum is None:
        objective = _geodesic(dataset, atlas, drift * time, fields, time)
        momentum = objective.fitted
    own = basis.vectors(regression.residuals(slopes), basis.at_knots)
    found = learned_findings(atlas.drift, basis, parts[3], weight, own, regression.degrees)
    whole = found.covariance.diagonal(0, -2, -1).mean(-1).sqrt()
    sizes = timing.padded(timing.whitened(rows, shares).square().sum(1, keepdim=True))[..., 0].sum(1)
    sizes = sizes / timing.present.sum(1)
    found = replace(
        found,
        limits=_holding(limits[3], whole),
        template=template_and_drift(dataset, atlas.reference, dataset.momentum)[0],
        momentum=momentum,
        atypicality=torch.maximum(sizes / sizes.mean().clamp_min(1e-30), timing.padded(excess[:, None]).amax((1, 2))),
        drift_objective=objective,
        pose_sd=(pose_variances / 2).sqrt(),
        rank=len(modes),
    )
    maps = {name: dataset.out(x) for name, x in zip(PARTS, sd, strict=True)}
    intervals = {name: dataset.out(_holding(x, y)) for name, x, y in zip(PARTS, limits, sd, strict=False)}
    return found, Change(names, maps, intervals, slopes, regression.weights, modes, variances, pilot.sweeps)


def _about_the_drift(
    moves: Tensor, timing: Timing, shares: Tensor, dataset: Dataset
) -> tuple[Tensor, Regression, Tensor]:
    """People's slopes, their regression on the covariates, and what that leaves of the steps."""
    slopes, precisions = timing.slopes(moves, shares)
    regression = Regression.of(dataset.covariates, slopes, precisions)
    expected = (slopes - regression.residuals(slopes))[:, None] * timing.intervals[..., None].to(slopes)
    restored = (len(moves) / (len(moves) - len(regression.covariance))) ** 0.5
    return slopes, regression, (moves - expected[timing.present]) * restored


def _along_an_axis(fields: Tensor) -> Tensor:
    return pointwise(fields).diagonal(0, -2, -1).mean(-1).flatten()


def _on_grid(variances: Tensor, atlas: Atlas) -> Tensor:
    """Standard deviations in physical units, from variances `[..., knots]`."""
    roots = variances.sqrt().unflatten(-1, atlas.basis.knots)
    return knot_level(atlas.basis).at_voxels(roots).clamp_min_(0).mul_(atlas.grid.scale)


def _holding(limits: Tensor, values: Tensor) -> Tensor:
    return torch.stack([limits[..., 0].minimum(values), limits[..., 1].maximum(values)], -1)


def _geodesic(dataset: Dataset, atlas: Atlas, velocity: Tensor, fields: Tensor, time: float) -> MeanChange:
    """The momentum that gives the flow of `velocity` in this time, where the template has edges."""
    scale, reference = atlas.sweeps[-1].scale, atlas.reference
    wanted = scale.transform(velocity[None]).points[0] - scale.transform.positions
    weight = scale.level.reduce(structure_of(dataset, reference, strength=True))
    model = replace(dataset.drift_model(None), time=time)
    momentum, problem = fit_momentum(model, displacement_misfit(scale.level.axes, wanted, weight))
    return MeanChange.of(problem, momentum, time, float(fields.square().sum(1).mean()), len(fields))
