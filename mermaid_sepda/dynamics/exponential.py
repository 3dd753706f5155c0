"""The flow of a stationary velocity v over unit time, by scaling and squaring (Arsigny et al., 2006):

    u = v / 2^s, and then s times u <- u + u(id + u).

u is read linearly, and is constant beyond the outer nodes. The tangent and the adjoint are those of this scheme.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.grid import per_axis
from ..geometry.reading import read_linearly
from . import squaring_loop

SQUARINGS = 4
"""The first step cannot fold while the velocity's slopes are below 2^4, far past any that the barrier allows.
A threefold change of length starts from steps of 7%, and is followed to 4%."""


class Exponential(ABC):
    """`end` is the displacement. A single velocity takes any number of rows in `tangent` and `adjoint`."""

    end: Float[Tensor, "n d *nodes"]

    @abstractmethod
    def tangent(self, changes: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """From changes of the velocity to those of `end`."""

    @abstractmethod
    def adjoint(self, forces: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """Of `tangent`."""


def exponential(velocity: Float[Tensor, "n d *nodes"], gaps: Sequence[float]) -> Exponential:
    """Fields are in units, on nodes that lie `gaps` apart along each axis."""
    return (Compiled if velocity.is_cpu else Portable)(velocity, gaps)


class Portable(Exponential):
    def __init__(self, velocity: Tensor, gaps: Sequence[float]) -> None:
        self._gaps = per_axis(gaps, velocity)
        self._stages = [velocity / (self._gaps * 2**SQUARINGS)]
        for _ in range(SQUARINGS):
            self._stages.append(read_linearly(moves := self._stages[-1], moves).add_(moves))
        self.end = self._stages.pop().mul_(self._gaps)

    def tangent(self, changes: Tensor) -> Tensor:
        changes = changes / (self._gaps * 2**SQUARINGS)
        for moves, stretch in zip(self._stages, self._stretches, strict=True):
            changes = read_linearly(changes, moves.expand_as(changes)).add_((stretch * changes[:, None]).sum(2))
        return changes.mul_(self._gaps)

    @torch.enable_grad()
    def adjoint(self, forces: Tensor) -> Tensor:
        forces = forces * self._gaps
        for moves in reversed(self._stages):
            at = moves.expand_as(forces).detach().requires_grad_()
            forces = torch.autograd.grad(read_linearly(at, at), at, forces)[0].add_(forces)
        return forces.div_(self._gaps * 2**SQUARINGS)

    @cached_property
    @torch.enable_grad()
    def _stretches(self) -> list[Float[Tensor, "n d d *nodes"]]:
        """I + Du at id + u, for each squaring."""
        stretches = []
        for moves in self._stages:
            at = moves.detach().requires_grad_()
            rows = [torch.autograd.grad(read_linearly(part, at).sum(), at)[0] for part in moves.split(1, 1)]
            stretches.append(torch.stack(rows, 1))
            stretches[-1].diagonal(0, 1, 2).add_(1)
        return stretches


class Compiled(Exponential):
    def __init__(self, velocity: Tensor, gaps: Sequence[float]) -> None:
        count, dim, *nodes = velocity.shape
        self._stages = velocity.new_empty(count, SQUARINGS, dim, math.prod(nodes)).numpy()
        self._scales = np.array([[1 / (gap * 2**SQUARINGS) for gap in gaps], gaps], self._stages.dtype)
        self.end = self._through(squaring_loop.flow, velocity)

    def tangent(self, changes: Tensor) -> Tensor:
        return self._through(squaring_loop.tangent, changes)

    def adjoint(self, forces: Tensor) -> Tensor:
        return self._through(squaring_loop.adjoint, forces)

    def _through(self, loop: Any, fields: Tensor) -> Tensor:
        given = np.ascontiguousarray(fields.numpy(force=True))
        out, flat, nodes = np.empty_like(given), (*given.shape[:2], -1), given.shape[2:]
        work = squaring_loop.workspace(nodes, given.dtype)
        loop(given.reshape(flat), out.reshape(flat), self._scales, self._stages, nodes, work)
        return torch.from_numpy(out)
