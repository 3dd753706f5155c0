"""The networks of `sepda_moment`, `sepda_moment_image` and `sepda_stochastic`."""

import torch
from torch import Tensor

from ..errors import InputError
from .forward import MapMoments, Paths, PublishedMoments
from .noise_loss import NoiseLoss as NoiseLoss
from .noise_net import NoiseNet


class MomentNet(NoiseNet):
    """Gives the mean image. With several targets it minimises their likelihood, in which that image has no part."""

    FORWARD = MEAN = MapMoments
    METHODS = ("likelihood", "mean")


class MomentImageNet(NoiseNet):
    """Gives the mean image of the published equations."""

    FORWARD = MEAN = PublishedMoments


class StochasticNet(NoiseNet):
    """Gives `sampling.count` random images `[count, channels, *grid]`: the same paths until it is reseeded."""

    FORWARD, MEAN = Paths, MapMoments

    def reseed(self, seed: int) -> None:
        sampling = self.solver.sampling
        self.solver.sampling = sampling.parse(sampling.model_dump() | {"seed": seed}, "sampling")

    def _arranged(self, images: Tensor, sources: Tensor) -> Tensor:
        if sources.shape[1] != 1:
            raise InputError(f"sepda_stochastic takes images of one channel, not {sources.shape[1]}.")
        return images.repeat(-(-len(sources) // len(images)), *[1] * self.grid.dim)[:, None]

    @torch.no_grad()
    def sampling_error(self, source: Tensor) -> Tensor:
        """A run takes it out, as it is at the start. Left in, it would count as mismatch and favour weak noise."""
        exact = self.MEAN(self.grid.shape, self.spacing, self.params, self.settings.sampling)
        arguments = source[None], self.momentum, self.current_noise()
        return self.solver(*arguments).mean(0) - exact(*arguments)[0]
