"""The flow of a stationary velocity v over unit time, by scaling and squaring (Arsigny et al., 2006):

    u = v / 2^s, and then s times u <- u + u(id + u).

The tangent and the adjoint are those of this scheme.
"""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.squaring import read_linearly, squared, squared_adjoint

SQUARINGS = 4
"""The first step cannot fold while the velocity's slopes are below 2^4, far past any that the barrier allows.
A threefold change of length starts from steps of 7%, and is followed to 4%."""


class Exponential:
    """`end` is the displacement. Fields are in units, on nodes that lie `gaps` apart along each axis.

    A batch of velocities has one row of forces each in `adjoint`, and no `tangent`.
    """

    def __init__(self, velocity: Float[Tensor, "... nodes"], gaps: Tensor) -> None:
        batch = velocity.reshape(-1, *velocity.shape[-1 - len(gaps) :])
        self._gaps, self._stages = gaps, [batch / (gaps * 2**SQUARINGS)]
        for _ in range(SQUARINGS):
            self._stages.append(squared(self._stages[-1]))
        self.end = self._stages.pop().mul_(gaps).view(velocity.shape)

    def tangent(self, changes: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """From changes of the velocity to those of `end`."""
        changes = changes / (self._gaps * 2**SQUARINGS)
        for moves, stretch in zip(self._stages, self._stretches, strict=True):
            before, changes = changes, read_linearly(changes.flatten(0, 1)[None], moves).view(changes.shape)
            for axis in range(len(stretch)):
                changes.addcmul_(stretch[:, axis], before[:, axis, None])
        return changes.mul_(self._gaps)

    def adjoint(self, forces: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """Of `tangent`."""
        forces = forces * self._gaps
        for moves in reversed(self._stages):
            forces = squared_adjoint(moves.expand_as(forces), forces)
        return forces.div_(self._gaps * 2**SQUARINGS)

    @cached_property
    @torch.enable_grad()
    def _stretches(self) -> list[Float[Tensor, "d d *nodes"]]:
        """I + Du at id + u, for each squaring."""
        stretches = []
        for moves in self._stages:
            at = moves.expand(moves.shape[1], *moves.shape[1:]).clone().requires_grad_()
            stretches.append(torch.autograd.grad(read_linearly(moves.transpose(0, 1), at).sum(), at)[0])
            stretches[-1].diagonal().add_(1)
        return stretches
