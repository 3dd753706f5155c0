"""The three forward models on one of mermaid's scales, with the smoother and time steps that the settings name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import drift_of, whole
from ..dynamics.moments import MapLaw, image_moments, quadrature_order
from ..dynamics.pixel_moments import MAX_STEPS, pixel_moments
from ..dynamics.response import respond
from ..dynamics.sampler import simulate
from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..geometry.spline import Spline
from ..noise.base import Noise
from .sections import ROOT
from .settings import SamplingSettings
from .smoothers import create_smoother, kernel_of


class Forward(ABC):
    """Takes source images, a momentum in the core's units and the noise to the model's images."""

    def __init__(self, shape: Sequence[int], spacing: Any, params: Any, sampling: SamplingSettings) -> None:
        self.grid, self.sampling = Grid(shape, spacing), sampling
        self.smoother = create_smoother(shape, spacing, params)
        self.settings = params["forward_model"]
        for key, fixed in (("tFrom", 0), ("tTo", 1)):
            if self.settings.ext.get(key, fixed) != fixed:
                raise InputError(f"Setting {ROOT}.forward_model.{key}: must be {fixed} for this model.")

    @cached_property
    def kernel(self) -> Kernel:
        return kernel_of(self.smoother)

    @abstractmethod
    def __call__(self, sources: Float[Tensor, "n *grid"], momentum: Tensor, noise: Noise) -> Tensor:
        """Images `[n, *grid]`, or `[n * draws, *grid]`."""


class MapMoments(Forward):
    """The mean image from the law of the map. While the momentum stands still, that law is solved for only once."""

    solved: tuple[Tensor, Any, MapLaw] | None = None

    def __call__(self, sources: Tensor, momentum: Tensor, noise: Noise) -> Tensor:
        variances = noise.weights(sources, self.grid.dim).square()
        law = self._law(momentum, noise, len(variances))
        mean_map, covariance = law.mean_map(variances), law.covariance(variances)
        order = quadrature_order(self.grid, covariance)
        means = [image_moments(Spline(x), self.grid, mean_map, covariance, order, varied=False)[0] for x in sources]
        return torch.stack(means)

    def _law(self, momentum: Tensor, noise: Noise, phases: int) -> MapLaw:
        layout = [phases, *(x for term in noise.terms for key, x in term.arguments().items() if key != "amplitudes")]
        moving = momentum.requires_grad and torch.is_grad_enabled()
        if not moving and self.solved and _same(self.solved[1], layout) and torch.equal(self.solved[0], momentum):
            return self.solved[2]
        law = MapLaw(respond(Model(self.grid, self.kernel, noise, drift_of(momentum), momentum), phases))
        self.solved = None if moving else (momentum.detach().clone(), layout, law)
        return law


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(a is b or np.array_equal(a, b) for a, b in zip(first, second, strict=True))


class PublishedMoments(Forward):
    """The mean image from the published equations on the pixel grid."""

    def __call__(self, sources: Tensor, momentum: Tensor, noise: Noise) -> Tensor:
        steps = self.settings["number_of_time_steps", 20, "Runge-Kutta steps; more are taken if stability needs them"]
        steps = whole(steps, f"Setting {ROOT}.forward_model.number_of_time_steps", 1, MAX_STEPS)
        smooth = self.smoother.apply_smooth
        return pixel_moments(sources[:, None], momentum[None], noise, self.grid, smooth, steps)[1][:, 0]


class Paths(Forward):
    """The images that `simulate` draws from each source in turn."""

    def __call__(self, sources: Tensor, momentum: Tensor, noise: Noise) -> Tensor:
        count, seed, steps = self.sampling.count, self.sampling.seed, self.sampling.steps
        draws = [
            simulate(image, noise, momentum, self.grid.spacing, count, seed, kernel=self.kernel, steps=steps, first=i)
            for image, i in zip(sources, range(0, count * len(sources), count), strict=True)
        ]
        return torch.cat([torch.as_tensor(drawn.images) for drawn in draws])
