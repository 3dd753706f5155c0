"""The flow of a stationary velocity v over unit time, by scaling and squaring (Arsigny et al., 2006):

    u = v / 2^s, and then s times u <- u + u(id + u).

Fields lie on nodes that span the image, and are read between them linearly. Beyond the outer nodes they are constant.
The tangent and the adjoint are those of this scheme.
"""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import grid_sample

SQUARINGS = 4
"""The first step cannot fold while the velocity's slopes are below 2^4, far past any that the barrier allows."""
LINEAR, BORDER = 0, 1
"""torch's codes for the modes of `grid_sample`."""


class Exponential:
    """`end` is the displacement. The nodes lie at `lattice` in [-1, 1], which has `scale` to a unit along each axis."""

    def __init__(self, velocity: Float[Tensor, "d *nodes"], lattice: Tensor, scale: Tensor) -> None:
        self.dim, self._scale, self._steps = len(velocity), scale, []
        moved = velocity / 2**SQUARINGS
        for _ in range(SQUARINGS):
            where = torch.addcmul(lattice, moved, scale).flip(0).movedim(0, -1)[None]
            self._steps.append((moved, where))
            moved = _read(moved, where).add_(moved)
        self.end = moved

    def tangent(self, changes: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """From changes of the velocity to those of `end`."""
        changes = changes / 2 ** len(self._steps)
        for (_, where), stretch in zip(self._steps, self._stretches, strict=True):
            before, changes = changes, _read(changes, where)
            for axis in range(self.dim):
                changes.addcmul_(stretch[:, axis], before[:, axis, None])
        return changes

    def adjoint(self, forces: Float[Tensor, "n d *nodes"]) -> Float[Tensor, "n d *nodes"]:
        """Of `tangent`. One row is quicker without the matrices that many share."""
        for step, (moved, where) in reversed(list(enumerate(self._steps))):
            if len(forces) == 1:
                spread, pulled = self._backward(forces, moved, where, True)
                forces = spread.add_(forces).addcmul_(pulled, self._scale)
            else:
                before, forces = forces, self._backward(forces, forces, where, False)[0]
                for axis in range(self.dim):
                    forces.addcmul_(self._stretches[step][axis], before[:, axis, None])
        return forces / 2 ** len(self._steps)

    @cached_property
    def _stretches(self) -> list[Float[Tensor, "d d *nodes"]]:
        """I + Du at id + u, for each squaring."""
        eye = torch.eye(self.dim).to(self.end).view(self.dim, self.dim, *[1] * self.dim)
        rows = eye.expand(-1, *self.end.shape)[:, None]
        return [
            torch.stack([self._backward(row, moved, where, True)[1] for row in rows]) * self._scale + eye
            for moved, where in self._steps
        ]

    def _backward(self, forces: Tensor, field: Tensor, where: Tensor, both: bool) -> tuple[Tensor, Tensor]:
        """The gradients of `_read` in the field and, if `both`, in the lattice's coordinates."""
        backward = getattr(torch.ops.aten, f"grid_sampler_{self.dim}d_backward")
        channels = (x.reshape(1, -1, *self.end.shape[1:]) for x in (forces, field))
        spread, pulled = backward(*channels, where, LINEAR, BORDER, True, [True, True])
        return spread.view(forces.shape), pulled[0].movedim(-1, 0).flip(0) if both else pulled


def _read(fields: Tensor, where: Tensor) -> Tensor:
    channels = fields.reshape(1, -1, *where.shape[1:-1])
    return grid_sample(channels, where, padding_mode="border", align_corners=True).view(fields.shape)
