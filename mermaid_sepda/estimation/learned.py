"""Learns noise fields from the cohort: registers it by flows, and estimates the covariance of their velocities."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import drift_of
from ..errors import InputError
from ..geometry.basis import Basis
from ..noise.fields import FieldNoise
from .carrying import carried_tensors, uncarried
from .covariance import (
    BACKGROUND,
    MOST_SUBJECTS,
    Fields,
    Sample,
    at_voxels,
    best_threshold,
    image_metric,
    measure,
    principal,
    steadied,
)
from .dataset import LEAST_IMAGES, Dataset
from .diagnostics import MOST_JUDGED, explained_variance
from .distributions import variance_factors
from .drift import Drifter
from .findings import Findings
from .groupwise import Groupwise, descend, evenly
from .hyperprior import Hyperprior
from .intervals import Variances
from .observations import held_out
from .origin import first_reference, structure_of, template_and_drift
from .pose import Poses
from .pose_variance import without_pose
from .regression import Regression
from .space import bounding_box, coverage, flow_basis, knot_level, pyramid
from .sweeping import hessians_of, register_all

FEWEST = 6
"""Subjects: two to hold out, and four for a template and a first component."""
PILOTS = {2: 64, 3: 32}
"""Subjects who shape the template and the prior. More sharpen neither."""
DRAWS = 64
"""From the posterior. They give its variance at a point to an eighth."""
TAIL = 0.002
"""The share of the variance in the last principal components, which are dropped."""
DOUBT = 4.0
"""Times the posterior variance: what shrinkage took from faint tissue, and pixel noise added, where truth was known."""


@dataclass(frozen=True)
class CompleteData:
    """The negative log likelihood of the amplitudes, less its least value, given the subjects' fitted velocities."""

    variances: Tensor
    count: int

    def __call__(self, amplitudes: Tensor) -> Tensor:
        ratios = self.variances.to(amplitudes) / amplitudes.square().flatten().clamp_min(1e-30)
        return (ratios - ratios.log() - 1).sum() * (self.count - 1) / 2


def register_flows(dataset: Dataset) -> tuple[Groupwise, Tensor, bool]:
    """Every subject on the finest scale, each one's residual excess, and whether the reference was given.

    The held-out subjects shape neither the reference nor the prior. All are then registered afresh and alike, as
    new subjects will be.
    """
    grid, everyone = dataset.grid, range(len(dataset.images))
    if len(everyone) < FEWEST:
        raise InputError(f"Too few images to learn the noise: give a layout as noise, or at least {FEWEST} images.")
    pilots = evenly(sorted(set(everyone) - set(held_out(len(everyone)))), PILOTS[grid.dim])
    drifter = None if drift_of(dataset.momentum) is None else Drifter(dataset.drift_model(dataset.momentum))
    reference, known = first_reference(dataset, drifter, pilots)
    basis = flow_basis(grid, bounding_box(structure_of(dataset, reference), grid), reference)
    state = descend(dataset, pyramid(basis, True), reference, Hyperprior.of(basis), pilots, (), not known)
    assert isinstance(state.references, Tensor) and state.weight is not None
    hessians = hessians_of(state.sweeps, state.references[None], dataset.images.mask, state.weight)
    unknowns, excess = register_all(
        dataset, hessians, state.drift, progress=lambda done: dataset.progress(0.4 + 0.4 * done)
    )
    return replace(state, unknowns=unknowns), excess, known


def learn_noise(dataset: Dataset, poses: Poses) -> Findings:
    state, excess, known = register_flows(dataset)
    grid, count, basis = dataset.grid, len(poses), state.scale.transform.basis
    some = evenly(range(count), MOST_SUBJECTS)
    reference = (state if known else state.recentred(some, [1] * grid.dim)).references
    assert isinstance(reference, Tensor)
    template, momentum, drift_objective = template_and_drift(dataset, reference, dataset.momentum)
    measured, weight = measured_knots(dataset, reference, basis)
    anatomy, unseen_pose, pose_variances = without_pose(basis, state.velocities, poses, dataset.motion, weight == 1)
    regression = Regression.of(dataset.covariates, anatomy)
    residuals = regression.residuals(anatomy) * ((count - 1) / regression.degrees) ** 0.5
    subjects = basis.vectors(residuals, basis.at_knots) * availability(dataset, basis)
    unseen = basis.vectors(posterior_draws(state), basis.at_knots)
    dataset.progress(0.9)

    judges = [some[i] for i in held_out(len(some))]
    others = sorted(set(some) - set(judges))
    centre = subjects[others].mean(0)
    training = Sample((subjects[others] - centre) / (len(others) - 1) ** 0.5, unseen, image_metric(state.hessian()))
    threshold = best_threshold(training, (subjects[judges] - centre) / (len(judges) * (1 + 1 / len(others))) ** 0.5)
    # What chance adds to an eigenvalue falls as the root of the number of subjects.
    components, remainder = replace(training, subjects=subjects[some] / (len(some) - 1) ** 0.5).fields(
        threshold * (len(others) / len(some)) ** 0.5
    )
    fields = torch.cat(
        [
            components,
            steadied(components, remainder, unseen, subjects, weight, training.metric),
            basis.vectors(unseen_pose, basis.at_knots),
        ]
    )
    model = dataset.drift_model(momentum)
    found = learned_findings(model, basis, fields, weight, subjects, count - 1)
    hidden = at_voxels(basis, unseen).diagonal(0, -2, -1).mean(-1) * grid.scale**2
    counts = dataset.images.counts - (count - 1 - regression.degrees)
    return replace(
        found,
        limits=sd_limits(found.covariance.diagonal(0, -2, -1).mean(-1), hidden, counts, measured),
        template=template,
        state=state,
        explained_variance=_explained(
            state, torch.cat(training.fields(threshold)), training.metric, judges[:MOST_JUDGED], anatomy
        ),
        atypicality=torch.maximum(_squared_z(subjects, torch.cat([subjects / count**0.5, unseen]), weight), excess),
        drift_objective=drift_objective,
        pose_sd=pose_variances.sqrt(),
        rank=len(components),
        excess=excess,
    )


def learned_findings(
    model: Model, basis: Basis, fields: Fields, weight: Tensor, subjects: Fields, degrees: int
) -> Findings:
    """The principal components of `fields` as the noise of `model`. The caller adds the limits and the template."""
    variances, modes = principal(fields, weight.sqrt())
    kept = max(1, int((variances.cumsum(0) < (1 - TAIL) * variances.sum()).sum()) + 1)
    variances, modes = variances[:kept], modes[:kept]
    sd = (variances / weight.sum()).sqrt().clamp_min(1e-12)
    shapes = modes / sd.view(-1, *[1] * (basis.grid.dim + 1))
    fields, drift = uncarried(model, basis, -shapes)
    errors, intervals = Variances(sd**2, torch.diag(2 * sd**4 / degrees), sd > 0, degrees).amplitude_errors()
    return Findings(
        noise=FieldNoise(fields, sd, box=basis.bounds),
        standard_errors=errors,
        amplitude_intervals=intervals,
        constrained=sd > 0,
        covariance=carried_tensors(model, at_voxels(basis, modes)) * basis.grid.scale**2,
        limits=Tensor(),
        template=Tensor(),
        momentum=model.momentum,
        mean_displacement=drift,
        predictions=(subjects * weight).flatten(1) @ shapes.flatten(1).T / weight.sum(),
        objective=CompleteData(sd**2, degrees + 1),
    )


def measured_knots(dataset: Dataset, reference: Tensor, basis: Basis) -> tuple[Bool[Tensor, "*grid"], Tensor]:
    """Where enough subjects have data and the reference has edges nearby or all around; and the knots' weights."""
    counts = dataset.images.counts
    enclosed = ndimage.binary_fill_holes((structure_of(dataset, reference) | (counts == 0)).cpu().numpy())
    measured = torch.from_numpy(enclosed).to(counts.device) & (counts >= LEAST_IMAGES)
    return measured, (knot_level(basis).reduce(measured.to(reference)) > 0.3).to(reference).clamp_min(BACKGROUND)


def availability(dataset: Dataset, basis: Basis) -> Tensor | float:
    """Factors `[n, 1, *knots]` under which each knot has the variance of the subjects who have data there."""
    if (present := coverage(dataset.images, basis)) is None:
        return 1.0
    shares = (present / present.amax(0).clamp_min(1e-3)).mul_(4).clamp_(0, 1).clamp_min_(1e-3)
    counts = shares.square().sum(0)
    return torch.where(counts >= LEAST_IMAGES, shares * (len(present) / counts).sqrt(), 1.0)[:, None]


def posterior_draws(state: Groupwise) -> Float[Tensor, "draws size"]:
    """Their outer products add up to a subject's posterior covariance, under the prior that the whole cohort suggests.

    Registration used a wider one, so as not to decide the match.
    """
    hyperprior, moves = state.hyperprior, state.velocities - state.velocities.mean(0)
    fitted = hyperprior.updated(moves, state.hessian().recovered(hyperprior.probes), 0.0)
    return replace(state, hyperprior=fitted).hessian().draws(DRAWS)[:, : moves.shape[1]] / DRAWS**0.5


def sd_limits(variance: Tensor, hidden: Tensor, counts: Tensor, measured: Tensor) -> Float[Tensor, "*grid 2"]:
    """95% limits of the root of a `variance` along an axis, of which `hidden` was filled in by the prior.

    The rest is chi-squared on the subjects' degrees of freedom. Noise in the images can account for as much of it as
    is hidden, since what the posterior leaves open, noise can move.
    """
    dim, most = variance.dim(), int(counts.max())
    draws = dim * (torch.arange(most + 1).double() - 1).clamp_min(1).numpy()
    factors = variance.new_tensor(variance_factors(draws))[counts.long().clamp_min(0)]
    seen = (variance - hidden).clamp_min(0)
    low = (seen * factors[..., 0] - DOUBT * hidden).clamp_min(0)
    limits = torch.stack([low, seen * factors[..., 1] + DOUBT * (variance - seen)], -1).sqrt()
    return torch.where(measured[..., None], limits, variance.new_tensor([0.0, torch.inf]))


def _squared_z(subjects: Fields, fields: Fields, weight: Tensor) -> Float[Tensor, " n"]:
    variance = fields.square().sum((0, 1)).clamp_min(1e-20)
    return (subjects.square().sum(1) * (weight / variance)).flatten(1).sum(1) / weight.sum()


def _explained(state: Groupwise, fields: Fields, metric: Tensor, judges: list[int], anatomy: Tensor) -> float:
    """By the `fields` that the other subjects give."""
    basis, rows = state.scale.transform.basis, measure(fields, metric)
    own, gram = measure(basis.vectors(anatomy[judges], basis.at_knots), metric), (rows @ rows.T).double()
    gram.diagonal().add_(TAIL * gram.diagonal().mean() + 1e-30)
    moves = torch.linalg.solve(gram, (rows @ own.T).double()).T.to(own) @ basis.adjoint(fields, basis.at_knots).flatten(
        1
    )
    posed = (state.velocities - state.velocities.mean(0) - anatomy)[judges]
    return explained_variance(state, judges, posed, posed + moves)
