"""The paper's families of scalar profiles. Lengths are in units, where the image's longest side is 1."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..geometry.grid import DOUBLE, Axes, Grid
from .base import MAX_PROFILES, Noise, checked


@dataclass(frozen=True, eq=False)
class RadialNoise(Noise):
    """Bumps at `centres` `[profiles, d]`, with one `width` or one for each."""

    centres: Any
    width: Any
    amplitudes: Any = None
    duration: float = 1.0

    GAUSSIAN_WIDTH: ClassVar[float]

    def __post_init__(self) -> None:
        centres, width = checked(self.centres, "centres"), checked(self.width, "width")
        if centres.ndim != 2 or centres.shape[1] not in (2, 3) or not 0 < len(centres) <= MAX_PROFILES:
            raise InputError(f"centres must be [1 to {MAX_PROFILES} profiles, 2 or 3], not {tuple(centres.shape)}.")
        if width.shape not in ((), (len(centres),)) or (width <= 0).any():
            raise InputError(f"width must be one positive number, or one for each centre, not {self.width}.")
        object.__setattr__(self, "centres", centres)
        object.__setattr__(self, "width", float(width) if isinstance(width, np.ndarray) and not width.ndim else width)
        super().__post_init__()
        if self.amplitudes is not None:
            self.table(DOUBLE, centres.shape[1])

    @staticmethod
    @abstractmethod
    def bump(squared: Tensor) -> Tensor:
        """The profile as a function of (r / width)^2."""

    def count(self, dim: int) -> int:
        if self.centres.shape[1] != dim:
            raise InputError(f"The noise's centres are {self.centres.shape[1]}D, but the image is {dim}D.")
        return len(self.centres)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        width = as_tensor(self.width, "width", DOUBLE).detach().expand(self.count(grid.dim)).numpy()
        centres = as_tensor(self.centres, "centres", DOUBLE).detach().numpy()
        outside = np.linalg.norm(centres - centres.clip(0, grid.extent), axis=1)
        if (outside > 4 * width).all() or (outside > 2).all():
            raise InputError("The noise's centres and width must be in units where the image's longest side is 1.")
        return np.asarray(width * self.GAUSSIAN_WIDTH)

    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Float[Tensor, "p *nodes"]:
        count = self.count(grid.dim)
        centres = torch.as_tensor(self.centres).to(like)
        width = torch.as_tensor(self.width, dtype=like.dtype, device=like.device).reshape(-1, 1)
        offsets = [(torch.from_numpy(x).to(like) - centres[:, i, None]) / width for i, x in enumerate(axes)]
        return self._bumps(_crossed([x.square() for x in offsets], count))

    def _bumps(self, squares: Sequence[Tensor]) -> Tensor:
        """From the part of (r / width)^2 along each axis."""
        return self.bump(reduce(torch.add, squares))


class GaussianNoise(RadialNoise):
    """amplitude * exp(-r^2 / (2 width^2))."""

    name = "gaussian"
    GAUSSIAN_WIDTH = 1.0

    @staticmethod
    def bump(squared: Tensor) -> Tensor:
        # Far tails are cut to zero before a product of three becomes denormal.
        return torch.exp(squared.clamp_max(40) / -2) * (squared < 40)

    def _bumps(self, squares: Sequence[Tensor]) -> Tensor:
        return reduce(torch.mul, map(self.bump, squares))


class BSplineNoise(RadialNoise):
    """amplitude * beta3(r / width): the cubic B-spline, with peak 2/3, that ends at r = 2 width."""

    name = "bspline"
    GAUSSIAN_WIDTH = 3**-0.5

    @staticmethod
    def bump(squared: Tensor) -> Tensor:
        r = squared.clamp_min(1e-20).sqrt()
        return ((2 - r).clamp_min(0) ** 3 - 4 * (1 - r).clamp_min(0) ** 3) / 6


@dataclass(frozen=True, eq=False)
class SinusoidalNoise(Noise):
    """Products of sin(k pi x / side), k = 1 to `order`: order^d profiles, zero on the border, first axis slowest."""

    order: int
    amplitudes: Any = None
    duration: float = 1.0

    name = "sinusoidal"

    def __post_init__(self) -> None:
        if not isinstance(self.order, Integral) or self.order < 1:
            raise InputError(f"order must be a positive whole number, not {self.order!r}.")
        super().__post_init__()

    def count(self, dim: int) -> int:
        if self.order**dim > MAX_PROFILES:
            raise InputError(f"order {self.order} gives {self.order**dim} profiles, past the limit of {MAX_PROFILES}.")
        return int(self.order**dim)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        waves = np.indices([self.order] * grid.dim).reshape(grid.dim, self.count(grid.dim)).T + 1
        # A Gaussian of width w rises by 1 at a slope of up to 0.6 / w, and a sine by 2 at one of up to pi k / side.
        return np.asarray(1.2 / np.pi * (np.array(grid.extent) / waves).min(1))

    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Float[Tensor, "p *nodes"]:
        count = self.count(grid.dim)
        waves = np.indices([self.order] * grid.dim).reshape(grid.dim, count, 1) + 1
        sines = [np.sin(k * np.pi * x / side) for k, x, side in zip(waves, axes, grid.extent, strict=True)]
        return reduce(torch.mul, _crossed([torch.from_numpy(s).to(like) for s in sines], count))


def _crossed(factors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Shapes one `[count, nodes]` factor for each axis so that they broadcast to `[count, *nodes]`."""
    dim = len(factors)
    return [f.view(count, *[-1 if j == i else 1 for j in range(dim)]) for i, f in enumerate(factors)]
