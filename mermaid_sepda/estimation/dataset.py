"""The checked inputs of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import as_momentum, drift_of
from ..errors import InputError
from ..geometry.arrays import Array, as_image, as_mask, as_tensor, same_kind
from ..geometry.gaps import filled, without_padding
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..noise.base import Noise
from ..noise.families import SinusoidalNoise
from ..parallel import Client
from ..registration.affine import Motion
from ..registration.cauchy import Cauchy
from ..registration.likelihood import Likelihood
from .covariates import Covariates
from .stack import ImageStack
from .visits import Visits

LEAST_IMAGES = 3
"""A variance about an unknown mean needs two, and one more is held out."""


@dataclass(frozen=True)
class Dataset:
    """`images` came from one `template`, or from their own `baselines`, after `times`. None stands for unknown."""

    grid: Grid
    kernel: Kernel
    images: ImageStack
    times: Tensor
    template: Tensor | None
    baselines: ImageStack | None
    momentum: Tensor | None
    tensors: bool
    progress: Callable[[float], object] = lambda done: None
    client: Client | None = None
    likelihood: Likelihood = field(default_factory=Cauchy)
    motion: Motion = "rigid"
    """What counts as pose."""
    names: Sequence[str] = ()
    covariates: Covariates | None = None
    visits: Visits | None = None
    """Whose each image is, and when it was taken, if that was given in place of baselines."""

    @property
    def time(self) -> float:
        """The mean interval."""
        return float(self.times.mean())

    def out(self, result: Tensor) -> Array:
        """A result in the images' precision, as a tensor if the template, or else the images, came as tensors."""
        result = result.to(self.images.like) if result.is_floating_point() else result
        return same_kind(result, result if self.tensors else None)

    def model(self, noise: Noise, momentum: Tensor | None) -> Model:
        return Model(self.grid, self.kernel, noise, drift_of(momentum), self.images.like, self.time)

    def drift_model(self, momentum: Tensor | None) -> Model:
        """The system with a single, widest profile in place of the noise, to resolve the drift alone."""
        return self.model(SinusoidalNoise(1), momentum)


def read_dataset(
    template: Any,
    images: Any,
    momentum: Any,
    spacing: Any,
    mask: Any,
    intervals: Any,
    kernel: Kernel,
    pose: Motion = "rigid",
    names: Sequence[str] | None = None,
) -> Dataset:
    if pose not in get_args(Motion):
        raise InputError(f"pose cannot be {pose!r}: choose from {', '.join(get_args(Motion))}.")
    baselines, like, tensors = None, None, isinstance(template, Tensor)
    if intervals is not None:
        if template is None:
            raise InputError("With intervals, template must hold the subjects' baselines, one for each image.")
        baselines = ImageStack(template, "template", mask=mask)
        like, template = baselines.like, None
    elif template is not None:
        given = as_tensor(template, "template", gaps=True).detach()
        given = without_padding(given[None])[0] if given.dim() else given
        like = template = as_image(given if given.isnan().all() else filled(given), "template")
        mask = (
            mask
            if not given.isnan().any()
            else ~given.isnan() * (1 if mask is None else as_mask(mask, like, like.shape))
        )
    cohort = ImageStack(images, "images", like, mask)
    if len(cohort) < LEAST_IMAGES:
        raise InputError(f"Too few images: a variance needs at least {LEAST_IMAGES}, and images holds {len(cohort)}.")
    if names is not None and len(names) != len(cohort):
        raise InputError(f"names holds {len(names)} names for {len(cohort)} images.")
    like = cohort.like
    grid, times = Grid(like.shape, spacing), like.new_ones(len(cohort), dtype=torch.float64)
    if baselines is not None:
        if len(baselines) != len(cohort):
            raise InputError(f"template holds {len(baselines)} baselines, but images holds {len(cohort)} follow-ups.")
        times = as_tensor(intervals, "intervals", times, times.shape).detach()
        if not (times > 0).all():
            raise InputError(
                f"intervals must be positive, but intervals[{int(times.argmin())}] is {float(times.min())}."
            )
    tensors = tensors if template is not None else (baselines or cohort).gives_tensors
    momentum = as_momentum(momentum, grid, like)
    return Dataset(
        grid,
        kernel,
        cohort,
        times,
        template,
        baselines,
        None if momentum is None else momentum.detach(),
        tensors,
        motion=pose,
        names=names or [f"images[{i}]" for i in range(len(cohort))],
    )
