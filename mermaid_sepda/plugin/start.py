"""Reads the whole cohort once, at full resolution, and finds where mermaid's optimizer starts."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..estimation.dataset import LEAST_IMAGES, Dataset, read_dataset
from ..estimation.design import VarianceStructure
from ..estimation.estimate import Options, fit_cohort
from ..estimation.fit import FittedModel
from ..estimation.origin import register_drift
from ..estimation.preparation import prepare
from ..estimation.stack import ImageStack
from ..geometry.arrays import as_mask
from ..geometry.gaps import filled
from ..geometry.grid import DOUBLE
from ..noise.base import Noise
from .arrays import read_array
from .blur import match_blur, upper_bounds
from .forward import Forward
from .inputs import Inputs, mean_of
from .sections import ROOT
from .settings import Settings

ALTERNATIONS = 3
"""Between the drift and the amplitudes of one mean image. mermaid's optimizer goes on from there, on both at once."""


@dataclass(frozen=True)
class Start:
    """Images and fields are at full resolution, and the momentum is in the core's units."""

    inputs: Inputs
    method: str
    noise: Noise
    momentum: Tensor
    template: Tensor
    target: Tensor
    """The mean of the targets that count. It is filled in where the `mask` is 0."""
    mask: Tensor | None
    forward: Forward
    """Gives the mean image."""
    bounded_by: Noise
    fit: FittedModel | None = None
    """What `estimate` found, in NumPy arrays, if it was called."""

    @cached_property
    def bounds(self) -> Tensor:
        """The largest amplitudes that a match of the mean may reach."""
        return upper_bounds(self.bounded_by, self.inputs.grid, self.template)


def default_method(settings: Settings, targets: int, methods: tuple[str, ...]) -> str:
    """The estimator that the settings name, or else the one of the model's `methods` that suits so many targets."""
    return settings.estimation.method or ("mean" if targets == 1 else methods[0])


@dataclass(frozen=True)
class Problem:
    """What a start is found for. `forward` gives the mean image, and `amplitudes` and `momentum` are the model's."""

    settings: Settings
    inputs: Inputs
    methods: tuple[str, ...]
    forward: Forward
    layout: Noise
    amplitudes: Any
    momentum: Tensor
    frozen: bool
    correlate: bool
    """Whether the similarity measure is blind to gain and offset."""

    def solve(self) -> Start:
        inputs, options, method = self.inputs, self.settings.estimation, self._method()
        known, mask = self.frozen or (method == "mean" and bool(self.momentum.any())), self._mask()
        if method == "likelihood":
            fit = self._estimate(dataset := self._dataset(known, mask), method)
            _warn_of(fit.left_out, inputs)
            target = mean_of(dataset.images, [i for i in range(len(inputs.targets)) if i not in fit.left_out])
            return self._from_fit(self._start(method, fit.noise, target), fit)
        if len(inputs.targets) < LEAST_IMAGES:
            present = ~inputs.source.isnan() * (1 if mask is None else mask)
            target = mean_of(ImageStack(inputs.targets, "targets", filled(inputs.source), present))
        else:
            screened, found = prepare(dataset := self._dataset(known, mask))
            _warn_of({i: f"it is a copy of {inputs.names[j]}" for i, j in found.copies.items()} | found.strays, inputs)
            target = mean_of(screened.images).masked_fill(screened.images.counts < LEAST_IMAGES, torch.nan)
            if options.warm_start and "likelihood" in self.methods:
                fit = self._estimate(dataset, method)
                return self._from_fit(self._start(method, fit.noise, target), fit)
        start = self._start(method, self._noise(), target)
        return self._match_mean(start, known) if options.warm_start else start

    def _method(self) -> str:
        """Refuses the settings that the method would pass over."""
        inputs, options, where = self.inputs, self.settings.estimation, f"Setting {ROOT}.estimation"
        if (method := default_method(self.settings, len(inputs.targets), self.methods)) not in self.methods:
            choices = ", ".join(self.methods)
            raise InputError(f'{where}.method: the valid choices for this model are {choices}, not "{method}".')
        if method == "likelihood":
            if options.template == "estimate" and (options.intervals or inputs.paired):
                raise InputError(f'{where}.template: "estimate" does not go with a source for each target.')
            return method
        advice = 'that needs sepda_moment with several targets and method "likelihood".'
        if inputs.paired:
            raise InputError(f"The sources differ from each other: {advice}")
        for key, default in (("intervals", None), ("template", "source"), ("phases", 1), ("learn", [])):
            if getattr(options, key) != default:
                raise InputError(f"{where}.{key}: {advice}")
        if options.pose == "affine" and len(inputs.targets) < LEAST_IMAGES:
            raise InputError(f"{where}.pose: that needs {LEAST_IMAGES} targets or more.")
        return method

    def _mask(self) -> Tensor | None:
        if (path := self.settings.estimation.mask) is None:
            return None
        from .image_io import read_mask

        is_array = path.lower().endswith((".npy", ".npz"))
        values = read_array(path, "mask", f"{ROOT}.estimation.mask") if is_array else read_mask(path).data
        return as_mask(values, self.inputs.source, self.inputs.grid.shape)

    def _noise(self) -> Noise:
        noise, dim = self.layout.with_amplitudes(self.amplitudes), self.inputs.grid.dim
        if not self.settings.estimation.anisotropic:
            return noise
        VarianceStructure(dim, anisotropic=True).check(noise)
        return noise.with_amplitudes(noise.table(DOUBLE, dim)[0].numpy())

    def _start(self, method: str, noise: Noise, target: Tensor) -> Start:
        mask, template = (~target.isnan()).to(target) if target.isnan().any() else None, filled(self.inputs.source)
        return Start(self.inputs, method, noise, self.momentum, template, filled(target), mask, self.forward, noise)

    def _dataset(self, known: bool, mask: Tensor | None) -> Dataset:
        inputs, options, count = self.inputs, self.settings.estimation, len(self.inputs.targets)
        intervals = options.intervals or ([1.0] * count if inputs.paired else None)
        template: Any = None if options.template == "estimate" else inputs.source
        if intervals is not None:
            if len(intervals) != count:
                raise InputError(
                    f"Setting {ROOT}.estimation.intervals: there are {len(intervals)} for {count} targets."
                )
            template = inputs.sources if inputs.paired else inputs.source.expand(count, *inputs.grid.shape)
        template, targets = (x.float() if isinstance(x, Tensor) else x for x in (template, inputs.targets))
        momentum, spacing, kernel = self.momentum if known else None, inputs.grid.spacing, self.forward.kernel
        dataset = read_dataset(
            template, targets, momentum, spacing, mask, intervals, kernel, options.pose, inputs.names
        )
        return replace(dataset, tensors=False)

    def _learns_layout(self, method: str) -> bool:
        """Whether the cohort is to give the layout too."""
        return self.settings.noise.automatic or (self.settings.noise.learned and method == "likelihood")

    def _estimate(self, dataset: Dataset, method: str) -> FittedModel:
        options, noise = self.settings.estimation, None if self._learns_layout(method) else self._noise()
        loss, learn = "ncc" if self.correlate else "ssd", frozenset(options.learn)
        return fit_cohort(dataset, Options(noise, method, loss, learn, options.anisotropic, options.phases))

    def _from_fit(self, start: Start, fit: FittedModel) -> Start:
        """A cold start keeps the model's own amplitudes, and its momentum if the images can tell that."""
        momentum, template = (torch.as_tensor(x).to(self.momentum) for x in (fit.momentum, fit.template))
        start = replace(start, template=template, fit=fit)
        if self.settings.estimation.warm_start:
            return replace(start, momentum=momentum)
        momentum = momentum if fit.drift_objective is None else self.momentum
        return replace(start, momentum=momentum, noise=fit.noise.with_amplitudes(self._cold(fit) * fit.constrained))

    def _cold(self, fit: FittedModel) -> Any:
        """Amplitudes shaped like the fit's. Fields that were not known beforehand start equal, and none at zero."""
        noise, dim, given, learned = fit.noise, fit.grid.dim, self.amplitudes, self._learns_layout("likelihood")
        equal = np.full(noise.amplitudes.shape, np.sqrt(np.square(noise.amplitudes).mean()))
        if given.shape != equal.shape:
            if learned and given.shape != self.layout.amplitudes.shape:
                raise InputError(f'The parameter "noise" has shape {given.shape}, but the fit needs {equal.shape}.')
            if learned or noise.count(dim) != self.layout.count(dim):
                return equal
            given = np.zeros_like(equal)
            given.flat[noise.amplitude_index(dim)] = (
                self._noise().weights(DOUBLE, dim)[:1].expand(len(noise.weights(DOUBLE, dim)), -1)
            )
        return np.where(given > 0, given, equal)

    def _match_mean(self, start: Start, known: bool) -> Start:
        """Fits the amplitudes; unless the drift is `known`, in turn with registering to the target less their blur."""
        source, target, mask, grid, forward = start.template, start.target, start.mask, self.inputs.grid, self.forward

        def blurred(noise: Noise, momentum: Tensor) -> tuple[Noise, Tensor]:
            return match_blur(
                lambda x: forward(source[None], momentum, x)[0],
                noise,
                start.bounds,
                target,
                grid,
                mask,
                self.correlate,
            )

        if known:
            return replace(start, noise=blurred(start.noise, start.momentum)[0])
        noise, sharp, found = start.noise, target, None
        for _ in range(ALTERNATIONS):
            match = register_drift(source, sharp, grid, mask, forward.kernel, found)
            noise, mean = blurred(noise, found := torch.as_tensor(match.momentum))
            sharp = target - (mean - torch.as_tensor(match.warped)) * (target.std() / mean.std())
        assert found is not None
        return replace(start, noise=noise, momentum=found)


def _warn_of(left_out: Mapping[int, str], inputs: Inputs) -> None:
    if left_out:
        names = inputs.names
        reasons = "".join(f" {names[i]}: {reason}." for i, reason in sorted(left_out.items()))
        warnings.warn(f"{len(left_out)} of {len(names)} targets were left out.{reasons}", stacklevel=2)
