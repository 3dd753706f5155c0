"""A registration of a noise model as a whole, however many scales or batches mermaid divides it into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from .cohort_likelihood import CohortLikelihood
from .descent import Descent
from .inputs import Inputs, rescaled
from .mean_mismatch import MeanMismatch
from .noise_net import NoiseNet
from .objectives import Objective, Point
from .start import Problem, Start

REVIVED = 1 / 3
"""The least share of its start with which an amplitude enters a finer scale. At zero it would have no gradient."""


@dataclass
class Run:
    """It belongs to the `outer` optimizer, which holds all images. The `inner` is single-scale, and may be the same."""

    start: Start
    descent: Descent | None = None
    left: tuple[Point, object] | None = None
    """The model's parameters and `_choices` after the last inner run."""

    @classmethod
    def begin(cls, inner: Any, outer: Any) -> Self:
        """Solves for the start, and puts the inner model there."""
        inputs, net = Inputs.of(outer.ISource, outer.ITarget, outer.spacing, outer.params), inner.model
        grid, source = inputs.grid, rescaled(inputs.source.nan_to_num(0.0), net.grid.shape)
        inner.criterion.similarity(source, source)  # a wrong measure fails before the long solve
        full = (
            net if net.grid.shape == grid.shape else type(net)(np.array([1, 1, *grid.shape]), outer.spacing, net.params)
        )
        full.set_registration_parameters(getattr(outer, "sepda_parameters", {}), full.sz, full.spacing)
        settings, (amplitudes, momentum) = full.settings, full.point
        mean = (
            full.solver
            if full.MEAN is full.FORWARD
            else full.MEAN(grid.shape, grid.spacing, full.params, settings.sampling)
        )
        problem = Problem(
            settings,
            inputs,
            full.METHODS,
            mean,
            full.layout,
            amplitudes.abs().double().cpu().numpy(),
            momentum.to(source),
            frozen=not net.m.requires_grad,
            correlate="ncc" in net.params.ext.get("similarity_measure", {}).get("type", "ssd"),
        )
        run = cls(problem.solve())
        run.place(net)
        return run

    def place(self, net: NoiseNet) -> None:
        net.place(self.start.noise, self.start.momentum)

    def is_current(self, optimizer: Any) -> bool:
        """Whether a single-scale optimizer has the images and the parameters with which this left it."""
        sources, targets = self.start.inputs.given
        if self.left is None or sources is not optimizer.ISource or targets is not optimizer.ITarget:
            return False
        return self.left[1] == _choices(optimizer.model) and all(map(torch.equal, self.left[0], optimizer.model.point))

    def optimize(self, inner: Any, loop: Callable[[], object]) -> None:
        """Calls mermaid's `loop` for one scale or batch."""
        net, warm = inner.model, inner.model.settings.estimation.warm_start
        is_new = self.left is None or self.left[0].momentum.shape != net.momentum.shape
        if is_new and warm:
            self.place(net)
        elif is_new and self.left is not None:
            self._hand_on(net)
        if not (warm or inner.nrOfIterations or self.start.method == "likelihood"):
            loop()
            inner._closure()  # nothing is fitted, so only the images are needed
        else:
            if is_new or self.descent is None:
                self.descent = Descent(inner, self._objective(inner), eager=warm)
            self.descent.run(inner, loop)
        self.left = net.point, _choices(net)

    def _hand_on(self, net: NoiseNet) -> None:
        """From a coarser scale, which has blurred a frozen momentum, and may have been blind to some of the noise."""
        amplitudes = np.maximum(net.current_noise().amplitudes, REVIVED * abs(self.start.noise.amplitudes))
        momentum = net.point.momentum if net.m.requires_grad else self.start.momentum
        net.place(self.start.noise.with_amplitudes(amplitudes), momentum)

    def _objective(self, inner: Any) -> Objective:
        net, start, frozen = inner.model, self.start, not inner.model.m.requires_grad
        if start.method == "likelihood":
            return CohortLikelihood(start, net.point, frozen)
        control = -net.sampling_error(rescaled(start.template, net.grid.shape))
        return MeanMismatch(start, net.solver, inner.criterion.similarity, net.point, frozen, control)


def _choices(net: NoiseNet) -> object:
    return net.m.requires_grad, net.noise.requires_grad, net.solver.sampling
