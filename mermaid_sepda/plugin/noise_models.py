"""The networks of `sepda_moment`, `sepda_moment_image` and `sepda_stochastic`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .forward import MapMoments, Paths, PublishedMoments
from .inputs import Inputs, rescaled
from .noise_loss import NoiseLoss as NoiseLoss
from .noise_net import NoiseNet
from .objectives import CohortLikelihood, Similarity

VISIBLE_CHANGE, NEGLIGIBLE_CHANGE = 0.1, 5e-3
"""By these shares the amplitudes may differ from those of the image shown: during a run, and at its end."""


class MomentNet(NoiseNet):
    """Gives the mean image. With several targets it minimises their likelihood, in which that image has no part."""

    FORWARD = MEAN = MapMoments
    METHODS = ("likelihood", "mean")

    drawn: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, I: Tensor, variables_from_optimizer: Any = None) -> Tensor:  # noqa: E741
        if variables_from_optimizer is None or not isinstance(self.objective, CohortLikelihood):
            return super().forward(I, variables_from_optimizer)
        # The image is only for show here, so it is drawn again only when the amplitudes have changed visibly.
        source = I if self.template is None else self.template
        if self.drawn is None or self.drawn[0] is not source or self._has_moved(VISIBLE_CHANGE):
            self.drawn = source, self.amplitudes.detach(), self._picture(I)
        return self.drawn[2].expand_as(I)

    def drop_stale_image(self) -> bool:
        if stale := self._has_moved(NEGLIGIBLE_CHANGE):
            self.drawn = None
        return stale

    def _has_moved(self, share: float) -> bool:
        amplitudes = self.amplitudes.detach()
        return self.drawn is not None and bool((self.drawn[1] - amplitudes).norm() > share * amplitudes.norm())

    @torch.no_grad()
    def _picture(self, sources: Tensor) -> Tensor:
        """Coarse scales show the mean at full resolution, so that the law of the map is solved for only once."""
        if self.template is None:
            return self.draw(sources, shown=True)
        start = self.start
        assert isinstance(start.forward, MapMoments)
        image = start.forward(start.template[None], start.momentum, self.current_noise(), shown=True)
        return rescaled(image, self.grid.shape)


class MomentImageNet(NoiseNet):
    """Gives the mean image of the published equations."""

    FORWARD = MEAN = PublishedMoments


class StochasticNet(NoiseNet):
    """Gives `sampling.count` random images `[count, channels, *grid]`: the same paths until it is reseeded."""

    FORWARD, MEAN = Paths, MapMoments

    control: Tensor | float = 0.0

    def reseed(self, seed: int) -> None:
        sampling = self.solver.sampling
        self.solver.sampling = sampling.parse(sampling.model_dump() | {"seed": seed}, "sampling")
        self.cohort, self.objective, self.control = None, None, 0.0

    def _arranged(self, images: Tensor, sources: Tensor) -> Tensor:
        if sources.shape[1] != 1:
            raise InputError(f"sepda_stochastic takes images of one channel, not {sources.shape[1]}.")
        return images.repeat(-(-len(sources) // len(images)), *[1] * self.grid.dim)[:, None]

    def mean_image(self, images: Tensor) -> Tensor:
        return images.mean(0, keepdim=True) + self.control

    def prepare(self, cohort: Inputs, similarity: Similarity, given: Mapping[str, Any] | None = None) -> None:
        """The sampling error of the paths' mean is measured at the start, and taken out from then on.

        Left in, it would count as mismatch and favour weak noise.
        """
        if cohort is self.cohort:
            return
        super().prepare(cohort, similarity, given)
        exact = self.MEAN(self.grid.shape, self.spacing, self.params, self.settings.sampling)
        with torch.no_grad():
            arguments = rescaled(cohort.source, self.grid.shape)[None].to(self.m), self.momentum, self.current_noise()
            self.control = exact(*arguments) - self.solver(*arguments).mean(0)
