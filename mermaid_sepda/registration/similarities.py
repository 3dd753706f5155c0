"""The likelihoods by name, and the choice between them from the images."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..errors import InputError
from .likelihood import Comparison, Likelihood, Misfit
from .local_correlation import LocalCorrelation
from .moments import QUIETEST, Moments
from .mutual_information import MutualInformation
from .robust import Robust, straight_line
from .squared_differences import SquaredDifferences
from .windows import weighted_quantile

MIXED_SIGNS = 0.6
"""A mean sign of the local gains below this, with a fifth of the shared edges reversed, shows another contrast."""
REACH = 1.5
"""In points along each axis: the most over which residuals across contrasts count as correlated. Longer correlation
is a tissue that the model misdescribes all along its edge, whose two sides pull opposite ways."""
OF_LEFT, OF_EXPLAINED = 0.5, 0.2
"""One line for the whole image is used if, on most shared edges, it adds less to the residual than these shares of
what the window's own line leaves and explains. Shading and other stains go past them."""


@dataclass(frozen=True, eq=False)
class Multimodal(Likelihood):
    """The mean of two losses that err in different places. A window's line fails where three tissues meet, and the
    joint histogram where the partial volumes of several pairs of tissues overlap."""

    local: LocalCorrelation = field(default_factory=LocalCorrelation)
    mutual: MutualInformation = field(default_factory=MutualInformation)

    across_contrasts = True

    def __call__(self, at: Comparison) -> Misfit:
        a, b = self.local(at), self.mutual(at)
        return Misfit((a.loss + b.loss) / 2, a.gradient.lerp_(b.gradient, 0.5), a.weights.lerp_(b.weights, 0.5))

    def fitted(self, at: Comparison, degrees: float, moments: Moments | None = None) -> Self:
        local, mutual = self.local.fitted(at, degrees, moments), self.mutual.fitted(at, degrees)
        most = REACH**at.level.grid.dim
        return type(self)(replace(local, area=min(local.area, most)), replace(mutual, area=min(mutual.area, most)))

    def unmatched(self, at: Comparison) -> Tensor:
        return self.local.unmatched(at)

    @property
    def noise(self) -> tuple[float, float]:
        return self.local.noise


@dataclass(frozen=True, eq=False)
class Automatic(Likelihood):
    """`chosen` anew at each refit. Blurred images are compared locally: there, unmatched tissue looks like
    misalignment, and one line for the whole image would deform its surroundings to hide it."""

    chosen: Likelihood = field(default_factory=LocalCorrelation)

    def __call__(self, at: Comparison) -> Misfit:
        return self.chosen(at)

    def fitted(self, at: Comparison, degrees: float) -> Self:
        moments = Moments(at)
        if abs(moments.polarity) < MIXED_SIGNS:
            return type(self)(Multimodal().fitted(at, degrees, moments))
        if not any(at.level.widths):
            line, own = straight_line(moments), moments.line(QUIETEST)[1]
            allowed = torch.minimum(OF_LEFT * own, OF_EXPLAINED * (moments.tt - own)) + QUIETEST
            if weighted_quantile((line[2] - own) / allowed, moments.shared, 0.5).max() < 1:
                return type(self)(Robust().fitted(at, degrees, moments, line))
        return type(self)(LocalCorrelation().fitted(at, degrees, moments))

    def unmatched(self, at: Comparison) -> Tensor:
        return self.chosen.unmatched(at)

    @property
    def across_contrasts(self) -> bool:  # type: ignore[override]
        return self.chosen.across_contrasts

    @property
    def noise(self) -> tuple[float, float]:
        return self.chosen.noise


SIMILARITIES: dict[str, type[Likelihood]] = {
    "auto": Automatic,
    "ssd": SquaredDifferences,
    "robust": Robust,
    "lncc": LocalCorrelation,
    "mi": MutualInformation,
    "multimodal": Multimodal,
}


def likelihood_of(similarity: str | Likelihood, noise_sd: float | None) -> Likelihood:
    """From the arguments of `register`, with `noise_sd` as a share of the target's standard deviation."""
    if not isinstance(similarity, Likelihood) and similarity not in tuple(SIMILARITIES):
        raise InputError(f"similarity must be one of {', '.join(SIMILARITIES)} or a Likelihood, not {similarity!r}.")
    if noise_sd is None:
        return similarity if isinstance(similarity, Likelihood) else SIMILARITIES[similarity]()
    if similarity not in ("auto", "ssd"):
        raise InputError('noise_sd declares white noise in one contrast, so it goes only with similarity="ssd".')
    return SquaredDifferences(noise_sd)


def name_of(likelihood: Likelihood) -> str:
    """Of the one in use."""
    kind = type(likelihood.chosen if isinstance(likelihood, Automatic) else likelihood)
    return next((name for name, known in SIMILARITIES.items() if known is kind), kind.__name__)
