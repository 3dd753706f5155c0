"""How a vector field w moves momenta and images. Both actions are linear in w, which may be `u dt + sigma dW`.

Fields are `[..., channels, *grid]` and broadcast. `derivatives` holds one derivative matrix for each axis.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..geometry.separable import along, partials


def coadjoint(w: Tensor, m: Tensor, derivatives: Sequence[Tensor], of_field: Sequence[Tensor] | None = None) -> Tensor:
    """ad*_w m = div(m w^T) + (Dw)^T m, in conservative form. `of_field` differentiates w, if it is given."""
    dim = len(derivatives)
    channel = -dim - 1
    total = torch.stack([(slope * m).sum(channel) for slope in partials(of_field or derivatives, w)], channel)
    for axis, speed in enumerate(w.split(1, channel), -dim):
        total = total + along(derivatives[axis], m * speed, axis)
    return total


def advection(w: Tensor, field: Tensor, derivatives: Sequence[Tensor], plus: Tensor | None = None) -> Tensor:
    """(D field) w for each channel of `field`, added to `plus` if given."""
    for slope, speed in zip(partials(derivatives, field), w.split(1, -len(derivatives) - 1), strict=True):
        plus = slope * speed if plus is None else torch.addcmul(plus, slope, speed)
    assert plus is not None
    return plus
