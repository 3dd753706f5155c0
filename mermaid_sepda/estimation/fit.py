"""The result of `estimate`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..dynamics.moments import MapLaw, image_moments
from ..geometry.arrays import Array, same_kind
from ..geometry.grid import Grid
from ..geometry.spline import Spline
from ..noise.families import Noise
from .likelihood import Likelihood


@dataclass(frozen=True)
class Objective:
    """The negative log likelihood of the amplitudes, less its least value, for other optimisers to minimise."""

    likelihood: Likelihood
    best: Tensor
    factors: Tensor | float = 1.0
    """What the most likely variances were multiplied by, to calibrate them or to correct their bias."""

    def __call__(self, amplitudes: Tensor) -> Tensor:
        """Differentiable in `amplitudes`, which are shaped like the fit's. The nuisance terms stay as fitted."""
        variances = amplitudes.to(self.best).flatten().square() / self.factors
        return (self.likelihood(torch.cat([variances, self.best[-2:]])) - self.likelihood(self.best)).to(amplitudes)


@dataclass(frozen=True)
class Fit:
    """Noise fields fitted to a cohort. With intervals, everything is per unit of time."""

    noise: Noise
    """The layout with its fitted amplitudes, in units. Unconstrained amplitudes are 0."""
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
    """95% limits `[*grid, 2]`; the upper is infinite under unconstrained profiles."""
    momentum: Array
    """The drift as given or as estimated, `[d, *grid]`; zero if the template was estimated too."""
    template: Array
    """As given or as estimated; with intervals, the mean baseline."""
    grid: Grid
    count: int
    """The number of subjects."""
    observed_variance: Array | None = None
    """The cohort's variance image, each subject brought to the template's intensity scale; None with intervals."""
    explained_variance: float | None = None
    """The share of held-out subjects' difference from their reference that the noise fields account for."""
    atypicality: Array | None = None
    """For each subject, its squared deformation over what the model expects: near 1 if typical."""
    history: tuple[float, ...] = ()
    """The residual variance, as a share of the images', after each round of registration from coarse to fine."""
    negative_log_likelihood: Objective | None = field(default=None, repr=False)
    law: MapLaw | None = field(default=None, repr=False)
    """The map's mean and covariance as functions of the squared amplitudes."""

    def variance_images(self) -> tuple[Array, Array] | None:
        """The observed variance image, and the one that the fitted noise predicts by deformation alone."""
        if self.observed_variance is None or self.law is None:
            return None
        template = torch.as_tensor(self.template)
        variances = self.noise.table(template, self.grid.dim).square()
        law = self.law.mean_map(variances), self.law.covariance(variances)
        return self.observed_variance, same_kind(image_moments(Spline(template), self.grid, *law)[1], self.template)
