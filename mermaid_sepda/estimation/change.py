"""What a longitudinal fit keeps of how people change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from ..geometry.arrays import Array
from .batch import Sweep
from .covariates import Covariates
from .regression import Regression


@dataclass(frozen=True, eq=False)
class Change:
    """The random part of people's change. The drift that they share is the fit's effect "time"."""

    people: Sequence[str]
    """The names of those who count. `Fit.subjects`, `volumes` and the covariates have a row for each."""
    sd: Mapping[str, Array]
    """Maps `[*grid]` along an axis in physical units. "rate" is of a person's own speed, for each unit of time;
    "brownian" grows with the root of the time; "visit" is the error of one scan, which does not last."""
    sd_intervals: Mapping[str, Array]
    """Their 95% limits `[*grid, 2]`. The upper is infinite where nothing is measured."""
    slopes: Float[Tensor, "p size"] = field(repr=False)
    """Each person's velocity for a unit of time, with its `precisions`."""
    precisions: Float[Tensor, " p"] = field(repr=False)
    modes: Float[Tensor, "k size"] = field(repr=False)
    variances: Float[Tensor, "k 3"] = field(repr=False)
    """Of the scores on each of `modes`, for the three parts."""
    sweeps: tuple[Sweep, ...] = field(repr=False)
    """How the steps between visits were registered."""

    def regression(self, covariates: Covariates | None) -> Regression:
        return Regression.of(covariates, self.slopes, self.precisions)
