"""Geodesic shooting: the EPDiff equation without noise, and the map that it carries, on a periodic band.

With v = K m, the momentum and the displacement u = map - identity obey

    dm/dt = -ad*_v m,    du/dt = -v - (Du) v.

`Shooting` solves both with spectral derivatives and classical Runge-Kutta steps, which is cheap to differentiate.
`Characteristics` transports the map semi-Lagrangianly instead, which stays accurate under strong compression and
also gives the inverse.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.band import Band
from ..geometry.grid import mesh, per_axis
from ..geometry.spline_periodic import PeriodicSpline
from .transport import advection, coadjoint

State: TypeAlias = list[Tensor]

STABLE_PHASE = 2.6  # Classical Runge-Kutta is stable while no wave turns by more than 2.83 radians in a step.


def runge_kutta(decay: Callable[[State], State], state: State, dt: float) -> State:
    """One fourth-order step of d(state)/dt = -decay(state)."""

    def moved(start: State, rates: State, time: float) -> State:
        return [torch.add(x, rate, alpha=-time) for x, rate in zip(start, rates, strict=True)]

    rates = decay(state)
    end = moved(state, rates, dt / 6)
    for reach, weight in ((1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)):
        rates = decay(moved(state, rates, reach * dt))
        end = moved(end, rates, weight * dt)
    return end


def stable_steps(band: Band, momentum: Float[Tensor, "d *nodes"]) -> int:
    """How many steps the finest wave of the band needs at the initial velocity."""
    cells = (band.smooth(momentum.detach()) / per_axis(band.step, momentum)).abs().sum(0).max()
    return max(1, math.ceil(math.pi * float(cells) / STABLE_PHASE))


@dataclass(frozen=True)
class Shooting:
    """From initial momenta `[..., d, *nodes]` to final displacements, in `steps` steps."""

    band: Band
    steps: int

    def __call__(self, momentum: Tensor) -> Tensor:
        return self._integrate(self._decay, momentum)

    def tangent(self, momentum: Float[Tensor, "d *nodes"]) -> Callable[[Tensor], Tensor]:
        """The exact derivative of the discrete shooting at `momentum`, as a linear map of batches."""
        band, stages = self.band, []

        def recording(state: State) -> State:
            stages.append((*state, band.smooth(state[0])))
            return self._decay(state)

        def apply(change: Tensor) -> Tensor:
            replay = iter(stages)

            def decay(state: State) -> State:
                (dm, du), (m, u, v) = state, next(replay)
                dv = band.smooth(dm)
                carried = advection(dv, u, band.spectral, plus=advection(v, du, band.spectral, plus=dv))
                return [coadjoint(v, dm, band.spectral) + coadjoint(dv, m, band.spectral), carried]

            return self._integrate(decay, change)

        self._integrate(recording, momentum)
        return apply

    def _decay(self, state: State) -> State:
        m, u = state
        v = self.band.smooth(m)
        return [coadjoint(v, m, self.band.spectral), advection(v, u, self.band.spectral, plus=v)]

    def _integrate(self, decay: Callable[[State], State], momentum: Tensor) -> Tensor:
        state = [momentum, torch.zeros_like(momentum)]
        for _ in range(self.steps):
            state = runge_kutta(decay, state, 1 / self.steps)
        return state[1]


class Characteristics:
    """The velocity along the geodesic from `momentum`, and the paths that points take through it."""

    def __init__(self, band: Band, momentum: Float[Tensor, "d *nodes"], steps: int | None = None) -> None:
        self.band = band
        self.steps = steps or max(2, math.ceil(0.6 * stable_steps(band, momentum)))
        momenta = [momentum]
        for _ in range(2 * self.steps):  # Each step along a path also reads the velocity halfway.
            momenta += runge_kutta(self._decay, momenta[-1:], 0.5 / self.steps)
        self.velocities = [PeriodicSpline(band.smooth(m), band.grid) for m in momenta]

    def displacement(self, cells: Sequence[int], inverse: bool = False) -> Float[Tensor, "d *cells"]:
        """Of the map, traced from time 1 back to 0, or of its inverse, traced forwards."""
        start = mesh(self.band.grid.cells(cells), self.band.like)
        velocities = self.velocities if inverse else self.velocities[::-1]
        stages = (velocities[2 * step + half] for step in range(self.steps) for half in (0, 1, 1, 2))
        state = [torch.zeros_like(start)]
        for _ in range(self.steps):
            state = runge_kutta(lambda s: [next(stages)(start + s[0])], state, (-1 if inverse else 1) / self.steps)
        return state[0]

    def _decay(self, state: State) -> State:
        return [coadjoint(self.band.smooth(state[0]), state[0], self.band.spectral)]
