"""The energy of the method "mean": mermaid's similarity of the mean images, plus its norm of a free momentum."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..dynamics.pixel_moments import pixel_derivatives
from ..geometry.separable import partials
from .blur import blur_jacobian, peaks_of
from .forward import Forward
from .objectives import Coordinates, Draw, Objective, Point, Round
from .sections import ROOT
from .start import Start

Similarity = Callable[[Tensor, Tensor], Tensor]

ENERGY_SCALE = 10.0
"""The curvature for a change of an amplitude by its own size. mermaid's default tolerance is then 0.5% of that."""
TOLERANCE = 1e-4
"""mermaid's default for the gain of one iteration, and ours for each amplitude and for the momentum."""
LEAST_TYPICAL = 0.3
"""In voxels. The size of noise that starts at nothing is taken as this, which blurs about as much as a voxel does."""
LEAST_CURVATURE = 0.1
"""Of the mean one. A profile that the image hardly shows takes steps no more than three times the usual."""
PROBE = 0.1
"""Of the target's standard deviation: a change that is above rounding, and over which any measure is near quadratic."""
LONGEST_STEP, LARGEST_GROWTH = 0.1, 3.0
"""Of the velocity in units, and of the noise, in one trial of a line search. Solving for more takes many time steps."""


class MeanMismatch(Objective):
    """It is scaled by a constant, which is found at `point`. `control` is added to the model's mean image."""

    def __init__(
        self,
        start: Start,
        forward: Forward,
        similarity: Similarity,
        point: Point,
        frozen: bool,
        control: Tensor | float,
    ) -> None:
        super().__init__(start, forward.grid.shape)
        grid, target, noise = forward.grid, self.target, start.noise.with_amplitudes(point.amplitudes)
        self.forward, self.frozen, self.control, self.peaks = forward, frozen, control, peaks_of(noise, grid, target)
        typical = (point.amplitudes * self.peaks).square().mean().sqrt().clamp_min(LEAST_TYPICAL * min(grid.step))
        rows = blur_jacobian(target, noise, grid) * (typical / self.peaks).reshape(-1, 1) ** 2
        # The measure's curvature for a unit change of the image, found along the direction that matters.
        blur = rows.sum(0).view_as(target)
        probe = blur * (PROBE * (target - target.mean()).norm() / blur.norm())
        rise = similarity(target + probe, target) + similarity(target - probe, target) - 2 * similarity(target, target)
        stiffness = (rise.abs() / probe.square().sum()).to(target)
        curvatures = 4 * stiffness * rows.square().sum(1)
        # The stiffest change of momentum is a uniform one, which shifts the image.
        shift = max(slope.square().mean().item() for slope in partials(pixel_derivatives(grid, target), target))
        self.gain = ENERGY_SCALE / (curvatures.mean() if frozen else stiffness * shift / 2)
        floored = curvatures.clamp_min(LEAST_CURVATURE * curvatures.mean()).view_as(point.amplitudes)
        self.unit = typical / self.peaks * (self.gain * floored).rsqrt()

    def first_round(self, point: Point) -> Round:
        (amplitudes, momentum), bounds = point, self.start.bounds
        return Round(
            self,
            lambda _, similarity, regularity: self.gain * (similarity if self.frozen else similarity + regularity),
            Coordinates(
                tuple(amplitudes.shape),
                lambda z: torch.addcmul(amplitudes, self.unit, z).clamp(-bounds, bounds),
                TOLERANCE * amplitudes.numel(),
            ),
            None
            if self.frozen
            else Coordinates(tuple(momentum.shape), lambda z: momentum + z / ENERGY_SCALE**0.5, TOLERANCE),
        )

    def images(self, draw: Draw, sources: Tensor) -> Tensor:
        assert self.template is not None
        return draw(self.template.expand_as(sources))

    def compared(self, mean: Tensor) -> Tensor:
        return super().compared(mean + self.control)

    def too_far(self, point: Point, known: Point) -> bool:
        now, before = ((x.amplitudes * self.peaks).abs().max() for x in (point, known))
        step = (point.momentum - known.momentum)[None]
        moved = self.forward.smoother.apply_smooth(step).abs().max() if step.any() else 0
        return bool(now > LARGEST_GROWTH * before + min(self.forward.grid.step) or moved > LONGEST_STEP)

    def arrive(self, point: Point, final: bool) -> bool:
        if final and (count := int((point.amplitudes.abs() > 0.99 * self.start.bounds).sum())):
            warnings.warn(
                f"{count} amplitudes stopped at their upper bound: the target differs from the source by more than "
                f"drift and noise explain. If the noise is this strong, start it higher in {ROOT}.noise.amplitudes.",
                stacklevel=2,
            )
        return False
