"""The mean image that `sepda_moment` shows under the likelihood, in which that image has no part."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import drift_of
from ..dynamics.moments import image_moments, map_moments
from ..geometry.gaps import filled
from ..geometry.spline import Spline
from ..noise.base import Noise
from ..noise.families import SinusoidalNoise
from .inputs import with_gaps
from .objectives import Point
from .start import Start

NEGLIGIBLE_CHANGE = 5e-3
"""By this share the parameters may differ from those of the image. Its blur then errs by 1%, as its quadrature does."""
MOST_SOLVED = 32
"""Vector fields whose responses are solved for: about as many Wiener processes as the paper's layouts have."""


@dataclass(frozen=True)
class MeanImage:
    """At one `point`. Unless `exact`, and for learned or many fields, the fit's covariance is scaled to that point."""

    start: Start
    point: Point
    exact: bool = True
    _kept: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def __call__(self, sources: Tensor) -> Tensor:
        """Of one image, or of each of `[n, 1, *grid]`. The last result is kept."""
        if not self._kept or self._kept[0] is not sources:
            grid = self.start.inputs.grid
            splines = (Spline(filled(with_gaps(x, "A source image"))) for x in sources.reshape(-1, *grid.shape))
            means = [image_moments(spline, grid, *self._law, varied=False)[0] for spline in splines]
            self._kept[:] = sources, torch.stack(means).view(sources.shape)
        return self._kept[1]

    def is_stale(self, point: Point, final: bool) -> bool:
        moved = any((a - b).norm() > NEGLIGIBLE_CHANGE * a.norm() for a, b in zip(point, self.point, strict=True))
        return moved or (final and not self.exact)

    @cached_property
    def _law(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the map."""
        fit, grid, (amplitudes, momentum) = self.start.fit, self.start.inputs.grid, self.point
        assert fit is not None

        def moments_of(noise: Noise) -> tuple[Tensor, Tensor]:
            model = Model(grid, fit.kernel, noise, drift_of(momentum), momentum)
            return map_moments(model, noise.weights(momentum, grid.dim).square())

        fields = sum(term.count(grid.dim) for term in fit.noise.terms if term.vectors)
        if self.exact and fit.rank is None and fields <= MOST_SOLVED:
            return moments_of(fit.noise.with_amplitudes(amplitudes))
        fitted, covariance = (
            torch.as_tensor(x).to(momentum) for x in (fit.noise.amplitudes, fit.displacement_covariance)
        )
        size = amplitudes.square().sum() / fitted.square().sum().clamp_min(1e-30) / grid.scale**2
        return moments_of(SinusoidalNoise(1, 0.0))[0], covariance.movedim((-2, -1), (0, 1)) * size
