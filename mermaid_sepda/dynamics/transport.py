"""How a vector field w moves momenta and images. Both actions are linear in w, which may be `u dt + sigma dW`.

Fields are `[..., channels, *grid]` and broadcast. `derivatives` holds one derivative matrix for each axis.
"""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from ..geometry.fields import Field, add_product
from ..geometry.separable import along, partials


def coadjoint(w: Field, m: Field, derivatives: Sequence[Field], slopes: Sequence[Field] | None = None) -> Field:
    """ad*_w m = div(m w^T) + (Dw)^T m, in conservative form. `slopes` are those of w, if they are at hand."""
    flux = divergence([m * speed for speed in components(w, len(derivatives))], derivatives)
    return add_vjp(flux, slopes or partials(derivatives, w), m)


def advection(w: Field, field: Field, derivatives: Sequence[Field], plus: Field | None = None) -> Field:
    """(D field) w for each channel of `field`, added to `plus` if given."""
    return jvp(partials(derivatives, field), components(w, len(derivatives)), plus)


def components(w: Field, dim: int) -> list[Field]:
    """Views of the channels of w, each shaped to broadcast over channels."""
    return list(w.chunk(dim, -dim - 1)) if isinstance(w, Tensor) else [w[channel] for channel in _channels(dim)]


def jvp(slopes: Sequence[Field], speeds: Sequence[Field], plus: Field | None = None) -> Field:
    """(Df) w, from the slopes of f and the components of w, added to `plus` if given."""
    total = slopes[0] * speeds[0]
    for axis in range(1, len(slopes)):
        add_product(total, slopes[axis], speeds[axis])
    if plus is not None:
        total += plus
    return total


def add_vjp(total: Field, slopes: Sequence[Field], covector: Field) -> Field:
    """Adds (Df)^T covector to `total` in place, from the slopes of f."""
    dim = len(slopes)
    weights = components(covector, dim)
    for channel, slope in zip(_channels(dim), slopes, strict=True):
        part = total[channel]
        for entry, weight in zip(components(slope, dim), weights, strict=True):
            add_product(part, entry, weight)
    return total


def divergence(fluxes: Sequence[Field], derivatives: Sequence[Field]) -> Field:
    """The sum over the axes of each one's derivative of its own flux."""
    total = along(derivatives[-1], fluxes[-1], -1)
    for axis in range(-len(derivatives), -1):
        total += along(derivatives[axis], fluxes[axis], axis)
    return total


@cache
def _channels(dim: int) -> list[tuple[object, ...]]:
    return [(..., slice(i, i + 1), *[slice(None)] * dim) for i in range(dim)]
