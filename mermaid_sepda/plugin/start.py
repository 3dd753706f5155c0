"""Solves a cohort with the core's own methods, once, to give mermaid's optimizer its starting point."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..estimation.dataset import LEAST_IMAGES, read_dataset
from ..estimation.estimate import Options, fit_cohort
from ..estimation.fit import FittedModel
from ..geometry.arrays import as_mask, as_tensor
from ..geometry.grid import Grid
from ..noise.base import Noise
from ..registration.register import register
from .blur import ceiling_of, match_blur
from .forward import Forward
from .inputs import Inputs, read_array
from .sections import ROOT
from .settings import Settings

FIRST_AMPLITUDE = 0.1
"""Unless amplitudes are given, the noise starts by moving points this share of the narrowest profile's width."""
ROUNDS = 3


@dataclass(frozen=True)
class Start:
    """Fields are at full resolution, and the momentum is in the core's units."""

    method: str
    noise: Noise
    momentum: Tensor
    template: Tensor
    ceiling: Tensor | None
    """The largest amplitudes that a match of the mean may reach."""
    mask: Tensor | None
    fit: FittedModel | None
    """What `estimate` found, if it was called."""
    forward: Forward
    """Gives the mean image at full resolution."""


def with_first_amplitudes(noise: Noise, grid: Grid) -> Noise:
    """`noise` with an amplitude for every profile."""
    like = torch.empty(0)
    if noise.amplitudes is None:
        peak = noise.profiles(grid, grid.cells([16] * grid.dim), like).square().sum(0).max().sqrt().clamp_min(0.5)
        noise = noise.with_amplitudes(FIRST_AMPLITUDE * noise.lengths(grid).min() / peak.item())
    return noise if noise.amplitudes.ndim else noise.with_amplitudes(noise.table(like, grid.dim)[0, :, 0].numpy())


def as_drift(momentum: Any, name: str, grid: Grid, like: Tensor) -> Tensor:
    """A momentum `[d, *grid]` or `[1, d, *grid]` in the units of mermaid's spacing, as the core takes it."""
    given = as_tensor(momentum, name, like).detach()
    single = given[0] if given.dim() == grid.dim + 2 and len(given) == 1 else given
    return as_tensor(single, name, like, (grid.dim, *grid.shape)) / grid.scale


def read_mask(settings: Settings, cohort: Inputs) -> Tensor | None:
    if (path := settings.estimation.mask) is None:
        return None
    from .image_io import read_image

    is_array = path.lower().endswith((".npy", ".npz"))
    values = read_array(path, "mask", f"{ROOT}.estimation.mask") if is_array else read_image(path).data
    return as_mask(values, cohort.source, cohort.grid.shape)


def choose_method(settings: Settings, cohort: Inputs, methods: tuple[str, ...]) -> str:
    """The estimator, out of the model's `methods`, that the settings name or the cohort calls for."""
    options, where = settings.estimation, f"Setting {ROOT}.estimation"
    method = options.method or ("mean" if len(cohort.targets) == 1 else methods[0])
    if method not in methods:
        raise InputError(f'{where}.method: the valid choices for this model are {", ".join(methods)}, not "{method}".')
    if method == "likelihood":
        if options.template == "estimate" and (options.intervals or cohort.paired):
            raise InputError(f'{where}.template: "estimate" does not go with a source for each target.')
        return method
    advice = 'that needs sepda_moment with several targets and method "likelihood".'
    if cohort.paired:
        raise InputError(f"The sources differ from each other: {advice}")
    for key, default in (("intervals", None), ("template", "source"), ("phases", 1), ("learn", [])):
        if getattr(options, key) != default:
            raise InputError(f"{where}.{key}: {advice}")
    return method


@dataclass(frozen=True)
class Problem:
    """What a start is found for. `forward` gives the mean image at full resolution; `momentum` is None if not given."""

    settings: Settings
    cohort: Inputs
    methods: tuple[str, ...]
    forward: Forward
    noise: Noise
    momentum: Tensor | None
    frozen: bool
    correlate: bool
    """Whether the similarity measure is blind to gain and offset."""

    def solve(self) -> Start:
        settings, cohort, options = self.settings, self.cohort, self.settings.estimation
        method, mask = choose_method(settings, cohort, self.methods), read_mask(settings, cohort)
        still = cohort.source.new_zeros(cohort.grid.dim, *cohort.grid.shape)
        noise, momentum = self.noise, still if self.momentum is None else self.momentum
        if options.anisotropic:
            noise = noise.with_amplitudes(noise.table(still, cohort.grid.dim)[0])
        known = self.frozen or (method == "mean" and self.momentum is not None)
        several = "likelihood" in self.methods and len(cohort.targets) >= LEAST_IMAGES
        if method == "likelihood" or (several and options.warm_start):
            fit = self._estimate(method, momentum if known else None, mask)
            momentum, template = (torch.as_tensor(x).to(still) for x in (fit.momentum, fit.template))
            ceiling = ceiling_of(fit.noise, cohort.grid, still) if method == "mean" else None
            return Start(method, self._start_from(fit), momentum, template, ceiling, mask, fit, self.forward)
        ceiling = ceiling_of(noise, cohort.grid, still)
        if options.warm_start:
            noise, momentum = self._match_mean(noise, ceiling, momentum if known else None, mask)
        return Start(method, noise, momentum, cohort.source, ceiling, mask, None, self.forward)

    def _match_mean(
        self, noise: Noise, ceiling: Tensor, known: Tensor | None, mask: Tensor | None
    ) -> tuple[Noise, Tensor]:
        """Fits the amplitudes; with no `known` momentum, in turn with registering to the target less their blur."""
        source, target, grid, forward = self.cohort.source, self.cohort.mean, self.cohort.grid, self.forward

        def blurred(momentum: Tensor) -> tuple[Noise, Tensor]:
            return match_blur(
                lambda x: forward(source[None], momentum, x)[0], noise, ceiling, target, grid, mask, self.correlate
            )

        if known is not None:
            return blurred(known)[0], known
        sharp, momentum = target, None
        for _ in range(ROUNDS):
            match = register(source, sharp, grid.spacing, mask, kernel=forward.kernel, affine=False, momentum=momentum)
            momentum = torch.as_tensor(match.momentum)
            noise, mean = blurred(momentum)
            sharp = target - (mean - torch.as_tensor(match.warped)) * (target.std() / mean.std())
        assert momentum is not None
        return noise, momentum

    def _start_from(self, fit: FittedModel) -> Noise:
        if self.settings.estimation.warm_start:
            return fit.noise
        grid, shape = self.cohort.grid, fit.noise.amplitudes.shape
        given = None if self.settings.noise.automatic else self.noise.amplitudes
        table = with_first_amplitudes(fit.noise.with_amplitudes(given), grid).table(torch.empty(0), grid.dim)
        table = table if self.settings.estimation.anisotropic else table[..., :1]
        return fit.noise.with_amplitudes(table[:1].expand(self.settings.estimation.phases, -1, -1).reshape(shape))

    def _estimate(self, method: str, momentum: Tensor | None, mask: Tensor | None) -> FittedModel:
        """`estimate` as the settings describe it. On the CPU the result holds NumPy arrays."""
        cohort, options, count = self.cohort, self.settings.estimation, len(self.cohort.targets)

        def plain(images: Any) -> Any:
            if not cohort.source.is_cpu:
                return images
            return images.float().numpy() if isinstance(images, Tensor) else (image.numpy() for image in images)

        intervals = options.intervals or ([1.0] * count if cohort.paired else None)
        if intervals is None:
            template = None if options.template == "estimate" else plain(cohort.source)
        elif len(intervals) != count:
            raise InputError(f"Setting {ROOT}.estimation.intervals: there are {len(intervals)} for {count} targets.")
        else:
            template = plain(cohort.sources if cohort.paired else cohort.source.expand(count, *cohort.grid.shape))
        noise = None if self.settings.noise.automatic else self.noise
        loss, learn = "ncc" if self.correlate else "ssd", frozenset(options.learn)
        targets, kernel = plain(cohort.targets), self.forward.kernel
        dataset = read_dataset(template, targets, momentum, cohort.grid.spacing, mask, intervals, kernel)
        return fit_cohort(dataset, Options(noise, method, loss, learn, options.anisotropic, options.phases))
