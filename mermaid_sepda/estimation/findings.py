"""What an estimator hands back, before it becomes a `Fit`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from ..noise.base import Noise
from .groupwise import Groupwise
from .objective import DriftObjective


@dataclass(frozen=True)
class Findings:
    """Tensors for the subjects that were kept. Most are as in `Fit`."""

    noise: Noise
    standard_errors: Tensor
    amplitude_intervals: Tensor
    constrained: Tensor
    covariance: Float[Tensor, "*grid d d"]
    limits: Float[Tensor, "*grid 2"]
    template: Tensor
    momentum: Tensor | None
    mean_displacement: Float[Tensor, "d *cells"] | None
    state: Groupwise | None = None
    predictions: Float[Tensor, "n w"] | None = None
    """Each subject's amplitude times Wiener endpoint, for each field."""
    explained_variance: float | None = None
    atypicality: Tensor | None = None
    objective: Callable[[Tensor], Tensor] | None = None
    drift_objective: DriftObjective | None = None
    corrections: dict[str, float] = field(default_factory=dict)
    pose_sd: Float[Tensor, " 2"] | None = None
    rank: int | None = None
    excess: Tensor = field(default_factory=Tensor)
    """Each subject's squared residual over the usual."""
