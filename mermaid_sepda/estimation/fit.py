"""A fitted model of a cohort, as data. The public `Fit` adds the questions that can be put to it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..dynamics.moments import image_moments
from ..geometry.arrays import Array, same_kind
from ..geometry.band import Band
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..geometry.pyramid import Level
from ..geometry.spline import Spline
from ..noise.base import Noise
from .appearance import Appearance
from .atlas import Atlas, Registered
from .change import Change
from .check import Check
from .covariates import Covariates
from .objective import DriftObjective

VARIANCE_POINTS = 2**20
"""The predicted variance image is smooth, so in a larger image it is worked out at this many points at most."""


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    """Noise fields fitted to a cohort. With intervals, everything is per unit of time."""

    noise: Noise
    """The given layout or the learned fields, with their amplitudes, in units. Unconstrained amplitudes are 0."""
    standard_errors: Array
    """Of the amplitudes; infinite for unconstrained ones."""
    amplitude_intervals: Array
    """95% limits `[..., 2]`; 0 to infinity for unconstrained amplitudes."""
    constrained: Array
    """Whether the images say anything useful about each amplitude."""
    displacement_covariance: Array
    """Of the map, `[*grid, d, d]`, in physical units."""
    displacement_sd: Array
    """The rms displacement along an axis, `[*grid]`, in physical units."""
    displacement_sd_interval: Array
    """95% limits `[*grid, 2]`. The upper is infinite where the displacement is not measured."""
    subject_counts: Array
    """The number of subjects who have data at each voxel, `[*grid]`; 0 outside the mask."""
    momentum: Array
    """The drift as given or as estimated, `[d, *grid]`; zero if the template was estimated too."""
    template: Array
    """As given or as estimated; with intervals, the mean baseline."""
    grid: Grid
    kernel: Kernel
    count: int
    """The number of subjects who count."""
    mode_shares: Array
    """The share of the variance in each of `modes`, `[k]`, falling."""
    mode_weights: Array = field(repr=False)
    """`[k, w]`: each mode as a sum of the noise's fields."""
    loadings: Array | None = None
    """How far each subject lies along each mode, in standard deviations, `[n, k]`; 0 for a stray."""
    rank: int | None = None
    """For learned noise, the number of the cohort's own components beside the smooth remainder."""
    left_out: Mapping[int, str] = field(default_factory=dict)
    """The index of each image that does not count, and why."""
    pose_sd: tuple[float, float] = (0.0, 0.0)
    """Of the position in the scanner that was kept out: along an axis in physical units, and about one in degrees."""
    corrections: Mapping[str, float] = field(default_factory=dict)
    """Those that acted: "calibration" or "bootstrap" with the rms factor of the amplitudes, and "hidden_drift"."""
    observed_variance: Array | None = None
    """The cohort's variance image, each subject brought to the template's intensity scale; None with intervals."""
    explained_variance: float | None = None
    """The share of held-out subjects' difference from their reference that the noise fields remove."""
    atypicality: Array | None = None
    """For each image, its squared deformation over what the model expects: near 1 if typical, infinite for a stray."""
    history: tuple[float, ...] = ()
    """The residual variance, as a share of the images', after each round of registration from coarse to fine."""
    negative_log_likelihood: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    """Of amplitudes shaped like the fit's, less its least value. It is differentiable, and is not saved."""
    drift_objective: DriftObjective | None = field(default=None, repr=False)
    """What `momentum` minimises, if it was fitted to the images. It is not saved."""
    mean_displacement: Tensor | None = field(default=None, repr=False)
    """Of the map, in units, on cells that tile the image; None stands for zero."""
    atlas: Atlas | None = field(default=None, repr=False)
    registered: Registered | None = field(default=None, repr=False)
    """Of all images. A stray has the identity."""
    present: Tensor | None = field(default=None, repr=False)
    """`[count, *knots]`: whether each subject who counts has data there. None stands for everywhere."""
    appearance: Appearance | None = field(default=None, repr=False)
    covariates: Covariates | None = field(default=None, repr=False)
    change: Change | None = field(default=None, repr=False)
    """For visits with learned noise: people's own rates, their Brownian noise and the error of a visit."""
    check: Check | None = field(default=None, repr=False)

    @property
    def measured(self) -> Array:
        """Where the displacement is measured, `[*grid]`. Elsewhere `displacement_sd` is only the model's guess."""
        return self.displacement_sd_interval[..., 1] < float("inf")

    @cached_property
    def modes(self) -> Array:
        """The leading principal components of the noise, `[k, d, *grid]` in units, at one standard deviation."""
        return same_kind(self.mode_fields(len(self.mode_shares)), self.template)

    def mode_fields(self, count: int) -> Tensor:
        """The first `count` of `modes`."""
        weights = torch.as_tensor(self.mode_weights)
        return self.noise.synthesis(self.grid, self.grid.axes, weights)(weights[:count])

    def variance_images(self) -> tuple[Array, Array] | None:
        """The observed variance image, and the one that the fitted noise predicts by deformation alone."""
        if self.observed_variance is None:
            return None
        grid, template, moved = self.grid, torch.as_tensor(self.template), self.mean_displacement
        mean_map = grid.identity(template)
        if moved is not None:
            mean_map += Band(grid, moved.shape[1:], self.kernel, moved).interpolate(moved)
        covariance = torch.as_tensor(self.displacement_covariance).movedim((-2, -1), (0, 1)) / grid.scale**2
        stride = math.ceil((template.numel() / VARIANCE_POINTS) ** (1 / grid.dim))
        level = Level.strided(grid, [(0, n - 1) for n in grid.shape], [stride] * grid.dim, [0.0] * grid.dim)
        some: Any = (..., *[slice((n - 1) % stride // 2, None, stride) for n in grid.shape])
        predicted = image_moments(Spline(template), grid, mean_map[some], covariance[some])[1]
        predicted = predicted if stride == 1 else level.at_voxels(predicted).clamp_min_(0)
        return self.observed_variance, same_kind(predicted, self.template)
