"""Families of noise fields. Each scalar profile gives d fields, one along each axis, with independent Wiener paths."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..geometry.grid import Axes, Grid

MAX_PROFILES = 2048
_DOUBLE = torch.empty(0, dtype=torch.float64)


def _checked(value: Any, name: str) -> Any:
    """Tensors stay as they are, so that gradients reach them; the rest becomes a float64 array of our own."""
    tensor = as_tensor(value, name, None if isinstance(value, Tensor) else _DOUBLE)
    return tensor if isinstance(value, Tensor) else tensor.numpy()


class Noise(ABC):
    """What the families share.

    `amplitudes` is `[profiles]`, or `[profiles, d]` to differ by axis, or `[phases, profiles, 1 or d]` to differ in
    time. The phases divide the time from 0 to `duration` evenly, and the last one goes on after it. A single number
    serves all profiles.
    """

    amplitudes: Any
    duration: float

    @abstractmethod
    def count(self, dim: int) -> int:
        """The number of profiles."""

    @abstractmethod
    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        """For each profile, the width of a Gaussian that varies as quickly."""

    @abstractmethod
    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Float[Tensor, "p *nodes"]:
        """The unit-amplitude profiles on the tensor product of `axes`."""

    def with_amplitudes(self, amplitudes: Any) -> Self:
        return replace(self, amplitudes=amplitudes)  # type: ignore[type-var]

    def table(self, like: Tensor, dim: int) -> Float[Tensor, "phases p d"]:
        """The amplitude of every field in every phase."""
        if self.amplitudes is None:
            raise InputError("The noise has no amplitudes: give them, or fit them with estimate().")
        count, table = self.count(dim), torch.as_tensor(self.amplitudes).to(like)
        table = table.expand(count) if table.dim() == 0 else table
        table = table[:, None] if table.dim() == 1 else table
        if table.dim() > 3 or not table.numel() or table.shape[-2] != count or table.shape[-1] not in (1, dim):
            raise InputError(
                f"amplitudes has shape {tuple(self.amplitudes.shape)}, but this noise has {count} profiles: "
                f"give [{count}], [{count}, {dim}] or [phases, {count}, 1 or {dim}]."
            )
        return table.reshape(-1, *table.shape[-2:]).expand(-1, -1, dim)

    def _check_amplitudes(self) -> None:
        if self.amplitudes is not None:
            object.__setattr__(self, "amplitudes", _checked(self.amplitudes, "amplitudes"))
        if not 0 < self.duration < math.inf:
            raise InputError(f"duration must be positive, not {self.duration}.")


@dataclass(frozen=True, eq=False)
class RadialNoise(Noise):
    """Bumps at `centres` `[profiles, d]`, with one `width` or one for each."""

    centres: Any
    width: Any
    amplitudes: Any = None
    duration: float = 1.0

    GAUSSIAN_WIDTH: ClassVar[float]

    def __post_init__(self) -> None:
        centres, width = _checked(self.centres, "centres"), _checked(self.width, "width")
        if centres.ndim != 2 or centres.shape[1] not in (2, 3) or not 0 < len(centres) <= MAX_PROFILES:
            raise InputError(f"centres must be [1 to {MAX_PROFILES} profiles, 2 or 3], not {tuple(centres.shape)}.")
        if width.shape not in ((), (len(centres),)) or (width <= 0).any():
            raise InputError(f"width must be one positive number, or one for each centre, not {self.width}.")
        object.__setattr__(self, "centres", centres)
        object.__setattr__(self, "width", float(width) if isinstance(width, np.ndarray) and not width.ndim else width)
        self._check_amplitudes()
        if self.amplitudes is not None:
            self.table(_DOUBLE, centres.shape[1])

    @staticmethod
    @abstractmethod
    def bump(squared: Tensor) -> Tensor:
        """The profile as a function of (r / width)^2."""

    def count(self, dim: int) -> int:
        if self.centres.shape[1] != dim:
            raise InputError(f"The noise's centres are {self.centres.shape[1]}D, but the image is {dim}D.")
        return len(self.centres)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        width = as_tensor(self.width, "width", _DOUBLE).detach().expand(self.count(grid.dim)).numpy()
        centres = as_tensor(self.centres, "centres", _DOUBLE).detach().numpy()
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

    GAUSSIAN_WIDTH = 1.0

    @staticmethod
    def bump(squared: Tensor) -> Tensor:
        # Far tails are cut to zero before a product of three becomes denormal.
        return torch.exp(squared.clamp_max(40) / -2) * (squared < 40)

    def _bumps(self, squares: Sequence[Tensor]) -> Tensor:
        return reduce(torch.mul, map(self.bump, squares))


class BSplineNoise(RadialNoise):
    """amplitude * beta3(r / width): the cubic B-spline, with peak 2/3, that ends at r = 2 width."""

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

    def __post_init__(self) -> None:
        if not isinstance(self.order, Integral) or self.order < 1:
            raise InputError(f"order must be a positive whole number, not {self.order!r}.")
        self._check_amplitudes()

    def count(self, dim: int) -> int:
        if self.order**dim > MAX_PROFILES:
            raise InputError(f"order {self.order} gives {self.order**dim} profiles, past the limit of {MAX_PROFILES}.")
        return int(self.order**dim)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        waves = np.indices([self.order] * grid.dim).reshape(grid.dim, self.count(grid.dim)).T + 1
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


def as_noise(noise: object) -> Noise:
    if not isinstance(noise, Noise):
        raise InputError(f"noise must be a GaussianNoise, BSplineNoise or SinusoidalNoise, not {type(noise).__name__}.")
    return noise


def phase_shares(phases: int, duration: float, times: NDArray[np.float64]) -> NDArray[np.float64]:
    """The share `[steps, phases]` of each interval between `times` that falls in each phase."""
    edges = np.append(np.arange(phases) * duration / phases, np.inf)
    overlap = np.minimum(times[1:, None], edges[1:]) - np.maximum(times[:-1, None], edges[:-1])
    return np.asarray(overlap.clip(0) / np.diff(times)[:, None])
