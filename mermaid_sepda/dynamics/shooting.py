"""Geodesic shooting: the EPDiff equation without noise, and the map that it carries, on a periodic band.

With v = K m, the momentum and the displacement u = map - identity obey

    dm/dt = -ad*_v m,    du/dt = -v - (Du) v.

Derivatives are spectral, and so skew-symmetric. The tangent and the adjoint are those of the discrete scheme, written
out: on grids this small, autograd's bookkeeping would cost as much as the arithmetic.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..geometry.band import Band
from ..geometry.fields import Field, add_product, is_small, quietly, same_as, tensor
from ..geometry.grid import per_axis
from ..geometry.separable import partials
from .runge_kutta import State, runge_kutta
from .transport import add_vjp, coadjoint, components, divergence, jvp

STABLE_PHASE = 2.6  # Classical Runge-Kutta is stable while no wave turns by more than 2.83 radians in a step.


def stable_steps(band: Band, momentum: Float[Tensor, "d *nodes"]) -> int:
    """How many steps the finest wave of the band needs at the initial velocity."""
    cells = (band.smooth(momentum.detach()) / per_axis(band.step, momentum)).abs().sum(0).max()
    return max(1, math.ceil(math.pi * float(cells) / STABLE_PHASE))


class _Stage(NamedTuple):
    """What one evaluation of the equations found: the momentum, the velocity's components, Dv and Du."""

    m: Field
    v: list[Field]
    of_v: list[Field]
    of_u: list[Field]


class Geodesic:
    """From `momentum` over unit time in `steps` steps. `end` is the last displacement, or unless `mapped` momentum."""

    def __init__(self, band: Band, steps: int, momentum: Float[Tensor, "d *nodes"], mapped: bool = True) -> None:
        self.band, self.steps, self.dim, self.mapped = band, steps, len(band.nodes), mapped
        self._stages: list[_Stage] = []
        self._small = is_small(momentum)
        start = [momentum, torch.zeros_like(momentum)] if mapped else [momentum]
        self.end = self._integrate(self._decay, start)[-1]

    @property
    def halfway(self) -> Tensor:
        """The momentum, roughly, at half time."""
        return tensor(self._stages[len(self._stages) // 2].m)

    @property
    def momenta(self) -> list[Tensor]:
        """Unless `mapped`: at the start and after each step."""
        return [*[tensor(at.m) for at in self._stages[::4]], self.end]

    def tangent(self, changes: Float[Tensor, "*n d nodes"]) -> Tensor:
        """From changes of the initial momentum to those of `end`."""
        start = [changes, torch.zeros_like(changes)] if self.mapped else [changes]
        return self._replay(self._tangent_decay, self._stages, start)[-1]

    def adjoint(self, forces: Float[Tensor, "*n d nodes"]) -> Tensor:
        """From gradients in `end` to those in the initial momentum."""
        last = [torch.zeros_like(forces), forces] if self.mapped else [forces]
        return self._replay(self._adjoint_decay, reversed(self._stages), last)[0]

    def _decay(self, band: Band, m: Field, u: Field = None) -> State:
        velocity, derivatives = band.smooth(m), band.spectral
        at = _Stage(m, components(velocity, self.dim), partials(derivatives, velocity), [])
        self._stages.append(at)
        of_m = coadjoint(velocity, m, derivatives, at.of_v)
        if u is None:
            return [of_m]
        at.of_u.extend(partials(derivatives, u))
        return [of_m, jvp(at.of_u, at.v, velocity)]

    def _tangent_decay(self, band: Band, at: _Stage, dm: Field, du: Field = None) -> State:
        velocity, derivatives = band.smooth(dm), band.spectral
        dv = components(velocity, self.dim)
        of_m = divergence([add_product(dm * v, at.m, change) for v, change in zip(at.v, dv, strict=True)], derivatives)
        add_vjp(add_vjp(of_m, at.of_v, dm), partials(derivatives, velocity), at.m)
        return [of_m] if du is None else [of_m, jvp(at.of_u + partials(derivatives, du), dv + at.v, velocity)]

    def _adjoint_decay(self, band: Band, at: _Stage, a: Field, b: Field = None) -> State:
        """With `a` and `b` dual to m and u: ad_v a + K (b + (Du)^T b - ad*_a m), and -div(b v^T)."""
        derivatives = band.spectral
        of_a = partials(derivatives, a)
        turned = coadjoint(a, at.m, derivatives, of_a)
        to_v = -turned if b is None else add_vjp(b - turned, at.of_u, b)
        to_m = jvp(at.of_v, components(a, self.dim), band.smooth(to_v))
        to_m -= jvp(of_a, at.v)
        return [to_m] if b is None else [to_m, -divergence([b * v for v in at.v], derivatives)]

    def _replay(self, decay: Callable[..., State], stages: Iterable[_Stage], state: list[Tensor]) -> list[Tensor]:
        left = iter(stages if self._in_numpy(state[0]) else map(_as_tensors, stages))
        return self._integrate(lambda band, *now: decay(band, next(left), *now), state)

    def _in_numpy(self, field: Tensor) -> bool:
        return self._small and is_small(field)

    @quietly
    def _integrate(self, decay: Callable[..., State], start: list[Tensor]) -> list[Tensor]:
        band = self.band.in_numpy if self._in_numpy(start[0]) else self.band
        state = [same_as(x, band.symbol) for x in start]
        for _ in range(self.steps):
            state = runge_kutta(lambda now: decay(band, *now), state, 1 / self.steps)
        return [tensor(x) for x in state]


def _as_tensors(at: _Stage) -> _Stage:
    return _Stage(tensor(at.m), *[[tensor(x) for x in fields] for fields in at[1:]])


def shoot(band: Band, steps: int, momentum: Tensor) -> Tensor:
    """The displacement of a `Geodesic`, for autograd."""
    displacement: Tensor = _Shoot.apply(momentum, band, steps)
    return displacement


class _Shoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, momentum: Tensor, band: Band, steps: int) -> Tensor:
        ctx.geodesic = Geodesic(band, steps, momentum.detach())
        return ctx.geodesic.end.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, forces: Tensor) -> tuple[Tensor, None, None]:
        return ctx.geodesic.adjoint(forces.detach()), None, None
