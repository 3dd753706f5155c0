"""Noise that is any set of vector fields."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.arrays import as_tensor
from ..geometry.grid import DOUBLE, Axes, Grid
from .base import MAX_PROFILES, Noise, Synthesis, checked


@dataclass(frozen=True, eq=False)
class FieldNoise(Noise):
    """`fields` `[k, d, *grid]` in units, each with one Wiener process. Without `amplitudes` they act as they are.

    With a `box` `[d, 2]`, of first and last positions in units, the fields may stand on any lattice that spans it.
    They are read by cubic spline, and go on at their border values.
    """

    fields: Any
    amplitudes: Any = None
    duration: float = 1.0
    box: Any = None

    name = "fields"
    vectors = True

    def __post_init__(self) -> None:
        fields = as_tensor(self.fields, "fields")
        shape = tuple(fields.shape)
        if len(shape) not in (4, 5) or shape[1] != len(shape) - 2 or min(shape[2:]) < 3:
            raise InputError(f"fields must be [k, 2, X, Y] or [k, 3, X, Y, Z], not of shape {shape}.")
        if not 0 < len(fields) <= MAX_PROFILES:
            raise InputError(f"fields holds {len(fields)} fields, where 1 to {MAX_PROFILES} are needed.")
        object.__setattr__(self, "fields", fields if isinstance(self.fields, Tensor) else fields.numpy())
        if self.box is not None:
            box = np.asarray(checked(self.box, "box"))
            if box.shape != (shape[1], 2) or (np.diff(box) <= 0).any():
                raise InputError(f"box must be a first and a last position along each of {shape[1]} axes.")
            object.__setattr__(self, "box", box)
        self._check_amplitudes()

    def _check_amplitudes(self) -> None:
        if self.amplitudes is None:
            object.__setattr__(self, "amplitudes", np.ones(len(self.fields)))
        super().__post_init__()
        self.table(DOUBLE, self.fields.shape[1])

    def with_amplitudes(self, amplitudes: Any, duration: float | None = None) -> Self:
        """It shares the fields, which can be large and have been checked."""
        noise = copy(self)
        vars(noise).update(amplitudes=amplitudes, duration=duration or self.duration)
        noise._check_amplitudes()
        return noise

    def count(self, dim: int) -> int:
        if self.fields.shape[1] != dim:
            raise InputError(f"The noise's fields are {self.fields.shape[1]}D, but the image is {dim}D.")
        return len(self.fields)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        """A Gaussian of width w has a mean squared slope of 1 / (2 w^2) times its mean square."""
        fields, box = torch.as_tensor(self.fields).detach(), self._box(grid)
        gaps = np.diff(box)[:, 0] / (np.array(fields.shape[2:]) - 1)
        slopes = [fields.diff(dim=2 + axis).flatten(1).norm(dim=1) / gap for axis, gap in enumerate(gaps.tolist())]
        widths = fields.flatten(1).norm(dim=1) / (2**0.5 * torch.stack(slopes).amax(0))
        return np.asarray(widths.nan_to_num(1.0).clamp_max(1.0).double().cpu().numpy())

    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Float[Tensor, "k d *nodes"]:
        return separable.apply(self._readers(grid, axes, like), torch.as_tensor(self.fields).to(like))

    def synthesis(self, grid: Grid, axes: Axes, like: Tensor) -> Synthesis:
        """The fields are summed on their own lattice if that is the coarser one."""
        if np.prod(self.fields.shape[2:]) >= np.prod([len(x) for x in axes]):
            return super().synthesis(grid, axes, like)
        readers, fields = self._readers(grid, axes, like), torch.as_tensor(self.fields).to(like)
        return lambda weights: separable.apply(readers, torch.tensordot(weights, fields, 1))

    def _readers(self, grid: Grid, axes: Axes, like: Tensor) -> list[Tensor]:
        parts = zip(self.fields.shape[2:], axes, self._box(grid), strict=True)
        return separable.tensors([separable.spline_within(m, x, ends) for m, x, ends in parts], like)

    def _box(self, grid: Grid) -> NDArray[np.float64]:
        self.count(grid.dim)
        if self.box is None and tuple(self.fields.shape[2:]) != grid.shape:
            raise InputError(f"The noise's fields are of shape {tuple(self.fields.shape[2:])}, not {grid.shape}.")
        return np.outer(grid.extent, [0.0, 1.0]) if self.box is None else np.asarray(self.box)
