"""Standard errors and intervals, for the amplitudes and for the map of displacement standard deviation."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..dynamics.moments import MapLaw
from .distributions import LEVEL, variance_factors

ONE_SD = 0.6827
"""The probability within one standard deviation of a Gaussian."""
HIDDEN_SHARE = 0.1
"""Where unconstrained profiles reach this share of their squared peak, the displacement has no upper limit."""


@dataclass(frozen=True)
class Variances:
    """Fitted squared amplitudes with their sampling covariance. Those not `constrained` are zero in both.

    `draws` is the number of independent Wiener endpoints behind each.
    """

    values: Float[Tensor, " q"]
    covariance: Float[Tensor, "q q"]
    constrained: Bool[Tensor, " q"]
    draws: int

    def scaled(self, factors: Tensor) -> "Variances":
        return replace(self, values=self.values * factors, covariance=self.covariance * factors * factors[:, None])

    def amplitude_errors(self) -> tuple[Float[Tensor, " q"], Float[Tensor, "q 2"]]:
        """Standard errors, as half the width of the 68% interval so that they stay finite at zero, and intervals."""
        error = self.covariance.diagonal().sqrt()
        narrow, wide = (root_interval(self.values, error, self.draws, level) for level in (ONE_SD, LEVEL))
        wide[~self.constrained, 1] = torch.inf
        return torch.where(self.constrained, narrow.diff()[:, 0] / 2, torch.inf), wide


def root_interval(variance: Tensor, error: Tensor, draws: int, level: float = LEVEL) -> Tensor:
    """Limits `[..., 2]` for the root of a variance that, with what obscures it, is chi-squared on `draws` degrees."""
    factors = variance.new_tensor(variance_factors(draws, level) - 1)
    return (variance[..., None] + (error * (draws / 2) ** 0.5)[..., None] * factors).clamp_min(0).sqrt()


def inverse(information: Tensor, free: Tensor) -> Tensor:
    """The inverse of the `free` rows and columns, with zeros for the rest. Alike rows give large entries, not NaN."""
    scale = free / information.diagonal().clamp_min(1e-100).sqrt()
    eye = torch.eye(len(scale), dtype=scale.dtype, device=scale.device)
    covariance: Tensor = torch.linalg.inv(information * scale * scale[:, None] + 1e-9 * eye) * scale * scale[:, None]
    return covariance


def displacement_maps(law: MapLaw, fitted: Variances, loading: Tensor, time: float) -> tuple[Tensor, Tensor]:
    """The covariance `[*grid, d, d]`, and the limits `[*grid, 2]` of the rms per axis: physical, per unit time.

    `loading` takes the fitted variances to those of the Wiener processes' effects at `time`.
    """
    grid, response, like = law.grid, law.response, law.response.drift
    physical = grid.scale**2 / time
    covariance = law.covariance((loading @ fitted.values / time).to(like)[None]).movedim((0, 1), (-2, -1)) * physical
    variance = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)

    each = loading.T @ response.sensitivity[0].square().sum((1, 2)).flatten(1).double() / (grid.dim * time)
    error = ((fitted.covariance @ each) * each).sum(0).clamp_min(0).sqrt()
    hidden = (each / each.amax(1, keepdim=True).clamp_min(1e-100))[~fitted.constrained].sum(0)
    error, hidden = response.band.interpolate(
        torch.stack([error.sqrt(), hidden]).view(2, *response.band.nodes).to(like)
    )
    limits = root_interval(variance, error.square() * physical, fitted.draws)
    limits[..., 1][hidden > HIDDEN_SHARE] = torch.inf
    return covariance, limits
