"""Opens the folder of a fit in result format 1, which has images and tables but no model file."""

import csv
import math
from typing import Any

import numpy as np
import torch

from ..dynamics.flow import Model
from ..estimation.drift import Drifter
from ..estimation.fit import FittedModel
from ..estimation.summary import principal_modes
from ..noise.families import SinusoidalNoise
from ..plugin.laplace_settings import smoother_kernel
from ..plugin.quiet import quiet
from .result import Result


def migrated(result: Result) -> FittedModel:
    """It has all that the folder holds. It cannot register new subjects, and has no loadings."""
    grid, noise, template, figures = (
        result.geometry.grid,
        result.noise,
        result.image("template"),
        result.record["figures"],
    )
    rows, shape = _table(result, "amplitudes"), noise.amplitudes.shape

    def column(name: str, blank: float) -> Any:
        values = [float(row[f"{name}_{result.record['unit']}"] or blank) for row in rows]
        return (np.array(values, np.float32) / grid.scale).reshape(shape)

    low, high = result.image("displacement_sd_low"), result.image("displacement_sd_high")
    weights, shares, _ = principal_modes(noise, torch.from_numpy(template), grid)
    momentum, subjects = result.momentum, _table(result, "subjects") if "subjects" in result.files else None
    with quiet():
        kernel = smoother_kernel(result.record["settings"], grid)
    drift = None
    if momentum is not None and momentum.any():
        model = Model(grid, kernel, SinusoidalNoise(1), torch.as_tensor(momentum), torch.from_numpy(template))
        drift = Drifter(model).displacement(1.0)
    return FittedModel(
        noise=noise,
        standard_errors=column("standard_error", math.inf),
        amplitude_intervals=np.stack([column("low", 0), column("high", math.inf)], -1),
        constrained=np.array([row["constrained"] == "yes" for row in rows]).reshape(shape),
        displacement_covariance=result.covariance.astype(np.float32),
        displacement_sd=result.image("displacement_sd"),
        displacement_sd_interval=np.stack([low, np.where(high < np.float32(grid.scale), high, np.inf)], -1),
        subject_counts=np.full(grid.shape, figures["subjects"], np.int32),
        momentum=np.zeros((grid.dim, *grid.shape), np.float32) if momentum is None else momentum,
        template=template,
        grid=grid,
        kernel=kernel,
        count=figures["subjects"],
        mode_shares=shares.numpy(),
        mode_weights=weights.numpy(),
        observed_variance=result.image("variance_observed") if "variance_observed" in result.files else None,
        explained_variance=figures["explained_variance"],
        atypicality=None if subjects is None else np.array([row["atypicality"] for row in subjects], np.float32),
        mean_displacement=drift,
        history=tuple(figures["history"]),
    )


def _table(result: Result, name: str) -> list[dict[str, str]]:
    with open(result.file(name), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
