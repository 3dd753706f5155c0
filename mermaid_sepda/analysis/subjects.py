"""Registered subjects, as maps."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..estimation.atlas import Atlas, Registered
from ..estimation.fit import FittedModel
from ..geometry.arrays import Array, same_kind
from ..geometry.jacobian import jacobian_determinant

VOXELS_AT_ONCE = 2**20


def atlas_of(fit: FittedModel) -> Atlas:
    if fit.atlas is None:
        raise InputError(
            "This fit holds no registrations: it matched moments, has a given layout with intervals, or was saved in "
            "format 1. Fit the cohort again with the default method."
        )
    return fit.atlas


@dataclass(frozen=True)
class Subjects:
    """Images registered to a fit's template. Arrays are made when first read; `subjects[i:j]` is a part of them."""

    fit: FittedModel
    registered: Registered

    def __len__(self) -> int:
        return len(self.registered)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, registered=self.registered[[rows] if isinstance(rows, int) else rows])

    @cached_property
    def maps(self) -> Array:
        """`[n, d, *grid]` in units, from each subject's positions to the template's: subject = template(map)."""
        return same_kind(self._maps(False), self.fit.template)

    @cached_property
    def inverse_maps(self) -> Array:
        """`[n, d, *grid]` in units, from the template's positions to each subject's."""
        return same_kind(self._maps(True), self.fit.template)

    @cached_property
    def log_jacobians(self) -> Array:
        """`[n, *grid]` on the template's grid: the logarithm of each subject's volume over the template's."""
        return same_kind(
            jacobian_determinant(torch.as_tensor(self.inverse_maps), self.fit.grid).log_(), self.fit.template
        )

    def _maps(self, inverse: bool) -> Tensor:
        atlas = atlas_of(self.fit)
        size = max(1, VOXELS_AT_ONCE // atlas.reference.numel())
        return torch.cat([atlas.maps(self.registered[i : i + size], inverse) for i in range(0, len(self), size)])
