"""The classical fourth-order Runge-Kutta step, on a state that is a list of fields.

Its tableau reads the same backwards, so the adjoint of a step is a step of the adjoint equation through the same stages
in reverse order.
"""

from collections.abc import Callable
from typing import TypeAlias

from ..geometry.fields import Field

State: TypeAlias = list[Field]


def runge_kutta(decay: Callable[[State], State], state: State, dt: float) -> State:
    """One fourth-order step of d(state)/dt = -decay(state)."""

    def moved(start: State, rates: State, time: float) -> State:
        return [x - time * rate for x, rate in zip(start, rates, strict=True)]

    rates = decay(state)
    end = moved(state, rates, dt / 6)
    for reach, weight in ((1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)):
        rates = decay(moved(state, rates, reach * dt))
        end = moved(end, rates, weight * dt)
    return end
