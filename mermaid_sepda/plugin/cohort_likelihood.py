"""The energy of the method "likelihood": the two objectives that `estimate` minimises, each less its value at the fit.

    E(a, m) = 2 / n * (negative log likelihood of the n subjects' deformations, given amplitudes a) + drift objective(m)

The drift carries the noise fields, so the first term is linearised anew at the momentum from which each round starts.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..estimation.objective import DriftObjective, LayoutObjective
from .mean_image import MeanImage
from .objectives import Coordinates, Draw, Objective, Point, Round
from .start import Start

CONVERGED = 0.2**2
"""Of the energy that sampling error accounts for. A fifth of a standard error is left, which adds 2% to it."""
LINEAR_BELOW = 0.01
"""Of its own start. Above that an amplitude moves by its logarithm, in which the likelihood of a variance is convex."""


class CohortLikelihood(Objective):
    """It is evaluated at full resolution. A momentum that is not the fit's goes down the drift objective's pyramid."""

    def __init__(self, start: Start, point: Point, frozen: bool) -> None:
        super().__init__(start, start.inputs.grid.shape)
        assert start.fit is not None
        self.fit, self.mean_image = start.fit, MeanImage(start, point)
        self.drift = None if frozen else self.fit.drift_objective
        self.fitted_momentum = torch.as_tensor(self.fit.momentum).to(point.momentum)

    def first_round(self, point: Point) -> Round:
        return self._round(point, None)

    def _round(self, point: Point, earlier: DriftObjective | None) -> Round:
        is_far = self.drift is not None and not self._is_fitted(point.momentum)
        easier = self.drift.approach(point.momentum, earlier) if self.drift and is_far else None
        likelihood, drift, count = self._likelihood(point.momentum), easier or self.drift, self.fit.count

        def energy(at: Point, similarity: Tensor, regularity: Tensor) -> Tensor:
            return 2 * likelihood(at.amplitudes) / count + (0 if drift is None else drift(at.momentum))

        momentum = None if drift is None else _of_momentum(drift, point.momentum)
        following = None if easier is None else partial(self._round, earlier=easier)
        return Round(self, energy, self._of_amplitudes(point.amplitudes), momentum, following)

    def images(self, draw: Draw, sources: Tensor) -> Tensor:
        return self.mean_image(sources if self.template is None else self.template).expand_as(sources)

    def arrive(self, point: Point, final: bool) -> bool:
        if stale := self.mean_image.is_stale(point, final):
            self.mean_image = MeanImage(self.start, point, exact=final)
        return stale

    def _is_fitted(self, momentum: Tensor) -> bool:
        """Up to the rounding of mermaid's units."""
        return torch.allclose(momentum, self.fitted_momentum, rtol=1e-5, atol=0)

    def _likelihood(self, momentum: Tensor) -> Callable[[Tensor], Tensor]:
        """Learned fields are seen where the drift has left them, so theirs does not depend on it."""
        likelihood = self.fit.negative_log_likelihood
        assert likelihood is not None
        moved = isinstance(likelihood, LayoutObjective) and not self._is_fitted(momentum)
        return likelihood.under(momentum) if moved else likelihood  # type: ignore[attr-defined]

    def _of_amplitudes(self, amplitudes: Tensor) -> Coordinates:
        """The logarithm of an amplitude that drives k well-observed Wiener processes has a curvature of 4 k."""
        index = self.fit.noise.amplitude_index(self.fit.grid.dim)
        processes = amplitudes.new_tensor(np.bincount(index.ravel(), minlength=amplitudes.numel())).view_as(amplitudes)
        unit, floor = (4 * processes.clamp_min(1)).rsqrt(), LINEAR_BELOW * amplitudes.abs()
        start = torch.asinh(amplitudes.sign() / LINEAR_BELOW)
        tolerance = CONVERGED * amplitudes.numel() / self.fit.count
        return Coordinates(tuple(amplitudes.shape), lambda z: floor * torch.sinh(start + unit * z), tolerance)


def _of_momentum(drift: DriftObjective, momentum: Tensor) -> Coordinates:
    shape, change = drift.root(momentum)
    return Coordinates(shape, lambda z: momentum + change(z), CONVERGED * drift.chance)
