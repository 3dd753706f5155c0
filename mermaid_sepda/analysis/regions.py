"""The volumes of labelled structures, with their spread and their effects. Effects are linear in the log volume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from ..errors import InputError
from ..estimation.atlas import Registered
from ..estimation.regression import Regression
from ..geometry.reading import as_labels, nearest
from .cohort import CohortEffects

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

    (values, weights), regression, fit = label_weights(cohort, labels), cohort.regression, cohort.fit
    found = volumes(cohort, weights, cohort.registered).double()
    sd, degrees = regression.variance(found).sqrt(), regression.degrees
    half = stats.t.ppf(0.975, degrees) * sd / len(found) ** 0.5
    columns = {
        "volume": found.mean(0),
        "volume_low": found.mean(0) - half,
        "volume_high": found.mean(0) + half,
        "sd": sd,
    }
    columns |= {
        f"sd_{end}": sd * (degrees / stats.chi2.ppf(q, degrees)) ** 0.5 for end, q in (("low", 0.975), ("high", 0.025))
    }
    names = [] if fit.covariates is None else fit.covariates.names
    columns |= _effects(regression, found.log() + _rates(cohort, weights, cohort.shrinkage), [None, *names])
    if fit.change is not None:
        rates = _rates(cohort, weights, fit.change.slopes)
        columns |= _effects(fit.change.regression(fit.covariates), rates, ["time", *[f"time:{x}" for x in names]])
    return pandas.DataFrame({name: x.cpu().numpy() for name, x in columns.items()}, pandas.Index(values, name="label"))


def regional_z(cohort: CohortEffects, labels: Any, subjects: Registered, design: Tensor) -> Any:
    import pandas

    (values, weights), regression = label_weights(cohort, labels), cohort.regression
    normal, found = (volumes(cohort, weights, x).log() for x in (cohort.registered, subjects))
    expected = design @ regression.coefficients(normal)
    errors = (regression.variance(normal) * (1 + regression.leverage(design))[:, None]).sqrt().clamp_min(1e-9)
    t = ((found - expected) / errors).double().cpu().numpy().ravel()
    tails = stats.t.sf(abs(t), regression.degrees).clip(1e-300)
    columns = {"volume": found.exp().cpu().numpy().ravel(), "expected": expected.exp().cpu().numpy().ravel()}
    index = pandas.MultiIndex.from_product([range(len(subjects)), values], names=["scan", "label"])
    return pandas.DataFrame(columns | {"z": np.sign(t) * stats.norm.isf(tails), "p": 2 * tails}, index)


def _rates(cohort: CohortEffects, weights: Tensor, velocities: Tensor) -> Float[Tensor, "n labels"]:
    """The change in each label's log volume, to first order."""
    shares = weights.flatten(1).T / weights.flatten(1).sum(1)
    return torch.cat(
        [cohort.atlas.log_rates(x).flatten(1) @ shares for x in velocities.split(SUBJECTS_AT_ONCE)]
    ).double()


def _effects(regression: Regression, responses: Tensor, names: list[str | None]) -> dict[str, Tensor]:
    """Each named coefficient as a change in per cent, with its 95% limits and its p-value."""
    slopes, variance, columns = regression.coefficients(responses), regression.variance(responses), {}
    for name, slope, factor in zip(names, slopes, regression.covariance.diagonal(), strict=True):
        if name is not None:
            error = (factor * variance).sqrt().clamp_min(1e-30)
            half = stats.t.ppf(0.975, regression.degrees) * error
            for end, value in (("", slope), ("_low", slope - half), ("_high", slope + half)):
                columns[f"{name}_percent{end}"] = 100 * value.expm1()
            columns[f"{name}_p"] = torch.from_numpy(
                2 * stats.t.sf((slope / error).abs().cpu().numpy(), regression.degrees)
            )
    return columns


def _whole(labels: Any, cohort: CohortEffects) -> Tensor:
    image = as_labels(labels, cohort.atlas.grid.shape, cohort.atlas.reference.device)
    if image.is_floating_point() and (image != image.round()).any():
        raise InputError("labels must be whole numbers.")
    return image.long()
