"""The volumes of labelled structures, with their spread and their effects. Effects are linear in the log volume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import InputError
from ..estimation.atlas import Registered
from ..estimation.distributions import normal_deviate, t_limit, two_sided_p, variance_factors
from ..estimation.regression import Regression
from ..estimation.space import knot_level
from ..geometry.reading import as_labels, nearest
from .cohort import MOSTLY, CohortEffects

MOST_LABELS = 1024
SUBJECTS_AT_ONCE = 16


def template_labels(cohort: CohortEffects, labels: Any) -> Tensor:
    """Labels on the template's grid. Those of some subjects, as {index: labels}, are carried there and vote."""
    atlas, grid, fit = cohort.atlas, cohort.atlas.grid, cohort.fit
    if not isinstance(labels, Mapping):
        return _whole(labels, cohort)
    assert fit.registered is not None
    if fit.change is not None or not labels:
        raise InputError("labels must be an image on the template's grid, or for a cohort a dict {index: labels}.")
    votes: dict[int, Tensor] = {}
    for index, own in labels.items():
        if index not in range(len(fit.registered)) or index in fit.left_out:
            raise InputError(f"labels are given for image {index}, which is not one of those that count.")
        carried = nearest(_whole(own, cohort), grid.to_index(atlas.maps(fit.registered[[index]], inverse=True)[0]))
        for value in carried.unique().tolist():
            votes[value] = votes.get(value, 0) + (carried == value).short()
    values = torch.tensor(list(votes), device=atlas.reference.device)
    return values[torch.stack(list(votes.values())).argmax(0)]


def label_weights(cohort: CohortEffects, labels: Any) -> tuple[list[int], Float[Tensor, "labels *lattice"]]:
    """The labels but 0, and the physical volume of each at each point of the atlas's lattice."""
    atlas, image = cohort.atlas, template_labels(cohort, labels)
    image, values = atlas.on_reference(image), [value for value in image.unique().tolist() if value]
    if not 0 < len(values) <= MOST_LABELS:
        raise InputError(f"labels has {len(values)} values other than 0, where 1 to {MOST_LABELS} are needed.")
    voxel = float(np.prod(atlas.grid.spacing))
    return values, torch.stack(
        [atlas.lattice.gathered((image == value).to(atlas.reference) * voxel) for value in values]
    )


def volumes(cohort: CohortEffects, weights: Tensor, subjects: Registered) -> Float[Tensor, "n labels"]:
    parts = (subjects[i : i + SUBJECTS_AT_ONCE] for i in range(0, len(subjects), SUBJECTS_AT_ONCE))
    found = torch.cat([cohort.atlas.log_jacobians(part).exp_().flatten(1) @ weights.flatten(1).T for part in parts])
    return found.clamp_min(1e-12)


def volume_table(cohort: CohortEffects, labels: Any) -> Any:
    import pandas

    values, weights = label_weights(cohort, labels)
    fit = cohort.fit
    rows = (
        fit.change.people if fit.change else [i for i in range(fit.count + len(fit.left_out)) if i not in fit.left_out]
    )
    return pandas.DataFrame(volumes(cohort, weights, cohort.registered).cpu().numpy(), rows, values)


def region_table(cohort: CohortEffects, labels: Any) -> Any:
    import pandas

    (values, weights), fit, rows = label_weights(cohort, labels), cohort.fit, []
    names, found = [] if fit.covariates is None else fit.covariates.names, volumes(cohort, weights, cohort.registered)
    logs = found.double().log() + _rates(cohort, weights, cohort.shrinkage)
    rates = None if fit.change is None else _rates(cohort, weights, fit.change.slopes)
    for i, counted in enumerate(_counted(cohort, weights)):
        regression, own = cohort.regression.among(counted), found[:, i].double()
        mean, sd = float(own[counted].mean()), float(regression.variance(own).sqrt())
        half = t_limit(regression.degrees) * sd / int(counted.sum()) ** 0.5
        low, high = sd * variance_factors(regression.degrees) ** 0.5
        row = {"volume": mean, "volume_low": mean - half, "volume_high": mean + half}
        row |= {"sd": sd, "sd_low": low, "sd_high": high} | _effects(regression, logs[:, i], [None, *names])
        if fit.change is not None and rates is not None:
            over_time = fit.change.regression(fit.covariates).among(counted)
            row |= _effects(over_time, rates[:, i], ["time", *[f"time:{x}" for x in names]])
        rows.append(row)
    return pandas.DataFrame(rows, pandas.Index(values, name="label"))


def regional_z(cohort: CohortEffects, labels: Any, subjects: Registered, design: Tensor) -> Any:
    import pandas

    (values, weights), design, each = label_weights(cohort, labels), design.double(), []
    normal, found = (volumes(cohort, weights, x).double().log() for x in (cohort.registered, subjects))
    for i, counted in enumerate(_counted(cohort, weights)):
        regression = cohort.regression.among(counted)
        expected = design @ regression.coefficients(normal[:, i])
        errors = (regression.variance(normal[:, i]) * (1 + regression.leverage(design))).sqrt().clamp_min(1e-9)
        t, sizes = ((found[:, i] - expected) / errors).cpu().numpy(), torch.stack([found[:, i], expected]).exp()
        each.append([*sizes.cpu().numpy(), normal_deviate(t, regression.degrees), two_sided_p(t, regression.degrees)])
    index = pandas.MultiIndex.from_product([range(len(subjects)), values], names=["scan", "label"])
    return pandas.DataFrame(np.transpose(each, (2, 0, 1)).reshape(-1, 4), index, ["volume", "expected", "z", "p"])


def _counted(cohort: CohortEffects, weights: Tensor) -> Bool[Tensor, "labels n"]:
    """Whether each subject has data on `MOSTLY` all of each label, as far as any has."""
    if cohort.fit.present is None:
        return weights.new_ones(len(weights), len(cohort.registered), dtype=torch.bool)
    at_knots = knot_level(cohort.atlas.basis).from_level(cohort.atlas.lattice, weights).flatten(1).relu()
    seen = at_knots @ cohort.fit.present.flatten(1).T.to(at_knots)
    return seen >= MOSTLY * seen.amax(1, keepdim=True)


def _rates(cohort: CohortEffects, weights: Tensor, velocities: Tensor) -> Float[Tensor, "n labels"]:
    """The change in each label's log volume, to first order."""
    shares = weights.flatten(1).T / weights.flatten(1).sum(1)
    return torch.cat(
        [cohort.atlas.log_rates(x).flatten(1) @ shares for x in velocities.split(SUBJECTS_AT_ONCE)]
    ).double()


def _effects(regression: Regression, response: Float[Tensor, " n"], names: list[str | None]) -> dict[str, float]:
    """Each named coefficient as a change in per cent, with its 95% limits and its p-value."""
    errors, columns = (regression.covariance.diagonal() * regression.variance(response)).sqrt().clamp_min(1e-30), {}
    for name, slope, error in zip(names, regression.coefficients(response), errors, strict=True):
        if name is not None:
            half = t_limit(regression.degrees) * error
            for end, value in (("", slope), ("_low", slope - half), ("_high", slope + half)):
                columns[f"{name}_percent{end}"] = 100 * float(value.expm1())
            columns[f"{name}_p"] = float(two_sided_p(float(slope / error), regression.degrees))
    return columns


def _whole(labels: Any, cohort: CohortEffects) -> Tensor:
    image = as_labels(labels, cohort.atlas.grid.shape, cohort.atlas.reference.device)
    if image.is_floating_point() and (image != image.round()).any():
        raise InputError("labels must be whole numbers.")
    return image.long()
