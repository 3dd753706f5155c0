"""What every family of noise fields shares, and the registry of families."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..geometry.grid import DOUBLE, Axes, Grid

MAX_PROFILES = 2048
"""The fit of the amplitudes solves dense systems of this size, which take about a second each."""

FAMILIES: dict[str, type["Noise"]] = {}
"""By `name`. A subclass of `Noise` enters when it is defined."""

Synthesis = Callable[[Tensor], Tensor]
"""From a weight for each Wiener process `[..., w]` to the weighted sum of their fields `[..., d, *nodes]`."""


def checked(value: Any, name: str) -> Any:
    """Tensors stay as they are, so that gradients reach them; the rest becomes a float64 array of our own."""
    tensor = as_tensor(value, name, None if isinstance(value, Tensor) else DOUBLE)
    return tensor if isinstance(value, Tensor) else tensor.numpy()


class Noise(ABC):
    """Vector fields sigma_k, each driven by its own Wiener process. `a + b` has the fields of both.

    A family is a frozen dataclass with the fields `amplitudes` and `duration`, and the three abstract methods. Its
    other fields are numbers, texts or arrays; they are its keys in the settings and in a saved fit. Each scalar
    profile, with a peak of about 1, gives d fields, one along each axis. If the profiles are `vectors`, each gives one.

    `amplitudes` is `[profiles]`, or `[profiles, d]` to differ by axis, or `[phases, profiles, 1 or d]` to differ in
    time, in units. The phases divide the time from 0 to `duration` evenly, and the last one goes on after it. A single
    number serves all profiles.
    """

    name: ClassVar[str]
    """In settings and saved fits. It is that of the class, unless the class sets it."""
    vectors: ClassVar[bool] = False
    amplitudes: Any
    duration: float

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        FAMILIES[cls.name] = cls

    def __post_init__(self) -> None:
        if self.amplitudes is not None:
            object.__setattr__(self, "amplitudes", checked(self.amplitudes, "amplitudes"))
        if not 0 < self.duration < math.inf:
            raise InputError(f"duration must be positive, not {self.duration}.")

    @abstractmethod
    def count(self, dim: int) -> int:
        """The number of profiles."""

    @abstractmethod
    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        """For each profile, the width in units of a Gaussian that varies as quickly."""

    @abstractmethod
    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Tensor:
        """At unit amplitude on the tensor product of `axes`: `[p, *nodes]`, or `[p, d, *nodes]` for `vectors`."""

    def __add__(self, other: object) -> "NoiseSum":
        return NoiseSum((*self.terms, *other.terms)) if isinstance(other, Noise) else NotImplemented

    @property
    def terms(self) -> tuple["Noise", ...]:
        """The families that this noise is the sum of."""
        return (self,)

    def with_amplitudes(self, amplitudes: Any, duration: float | None = None) -> Self:
        return replace(self, amplitudes=amplitudes, duration=duration or self.duration)  # type: ignore[type-var]

    def arguments(self) -> dict[str, Any]:
        """The keywords with which its class makes this noise again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def layout(self) -> "Noise":
        """Without amplitudes, and cut off from any autograd graph."""
        kept = {key: x.detach() if isinstance(x, Tensor) else x for key, x in self.arguments().items()}
        return type(self)(**kept | {"amplitudes": None})

    def owners(self, dim: int) -> NDArray[np.int64]:
        """The profile of each Wiener process. Those of one profile follow one another, axis by axis."""
        return np.arange(self.count(dim)).repeat(1 if self.vectors else dim)

    def table(self, like: Tensor, dim: int) -> Float[Tensor, "phases p axes"]:
        """The amplitude of every field in every phase: d for each profile, or one for `vectors`."""
        if self.amplitudes is None:
            raise InputError("The noise has no amplitudes: give them, or fit them with estimate().")
        count, table, axes = self.count(dim), torch.as_tensor(self.amplitudes).to(like), 1 if self.vectors else dim
        table = table.expand(count) if table.dim() == 0 else table
        table = table[:, None] if table.dim() == 1 else table
        if table.dim() > 3 or not table.numel() or table.shape[-2] != count or table.shape[-1] not in (1, axes):
            raise InputError(
                f"amplitudes has shape {tuple(self.amplitudes.shape)}, but this noise has {count} profiles: "
                f"give [{count}], [{count}, {axes}] or [phases, {count}, 1 or {axes}]."
            )
        return table.reshape(-1, *table.shape[-2:]).expand(-1, -1, axes)

    def weights(self, like: Tensor, dim: int) -> Float[Tensor, "phases w"]:
        """The amplitude of each Wiener process in each phase."""
        return self.table(like, dim).flatten(1)

    def amplitude_index(self, dim: int) -> NDArray[np.int64]:
        """`[phases, w]`: where each Wiener process finds its amplitude among the flattened `amplitudes`."""
        shape = tuple(self.amplitudes.shape)
        return self.with_amplitudes(np.arange(math.prod(shape)).reshape(shape)).weights(DOUBLE, dim).long().numpy()

    def vector_fields(self, grid: Grid, axes: Axes, like: Tensor) -> Float[Tensor, "w d *nodes"]:
        """Of each Wiener process, at unit amplitude."""
        profiles = self.profiles(grid, axes, like)
        if self.vectors:
            return profiles
        eye = torch.eye(grid.dim, dtype=like.dtype, device=like.device).view(grid.dim, grid.dim, *[1] * grid.dim)
        return (eye * profiles[:, None, None]).flatten(0, 1)

    def synthesis(self, grid: Grid, axes: Axes, like: Tensor) -> Synthesis:
        profiles, nodes = self.profiles(grid, axes, like).flatten(1), (grid.dim, *map(len, axes))

        def synthesise(weights: Tensor) -> Tensor:
            rows = weights if self.vectors else weights.unflatten(-1, (-1, grid.dim)).mT.contiguous()
            return (rows @ profiles).view(*weights.shape[:-1], *nodes)

        return synthesise


@dataclass(frozen=True, eq=False)
class NoiseSum(Noise):
    """The profiles, amplitudes and Wiener processes of its `parts`, one part after another."""

    parts: tuple[Noise, ...]

    name = "sum"

    def __post_init__(self) -> None:
        phased = {(len(x.amplitudes), x.duration) for x in self.parts if getattr(x.amplitudes, "ndim", 0) == 3}
        if len({(phases, duration) for phases, duration in phased if phases > 1}) > 1:
            raise InputError("Noises whose amplitudes change in time can be added only if their phases are the same.")

    @property
    def terms(self) -> tuple[Noise, ...]:
        return self.parts

    @property
    def duration(self) -> float:  # type: ignore[override]
        return max(self.parts, key=lambda part: np.ndim(part.amplitudes) == 3).duration

    @property
    def amplitudes(self) -> Any:
        """`[profiles]` if those of all parts are, and else `[phases, profiles, 1 or d]`. None if a part has none."""
        given = [part.amplitudes for part in self.parts]
        if any(x is None for x in given):
            return None
        like = next((x for x in given if isinstance(x, Tensor)), DOUBLE)
        tables = [torch.as_tensor(x).to(like) for x in given]
        if any(not x.dim() for x in tables):
            dim = self._dims[0]
            tables = [x if x.dim() else x.expand(p.count(dim)) for x, p in zip(tables, self.parts, strict=True)]
        if all(x.dim() == 1 for x in tables):
            joined = torch.cat(tables)
        else:
            tables = [x[None, :, None] if x.dim() == 1 else x.reshape(-1, *x.shape[-2:]) for x in tables]
            phases, axes = (max(x.shape[i] for x in tables) for i in (0, 2))
            joined = torch.cat([x.expand(phases, -1, axes) for x in tables], 1)
            joined = joined if any(np.ndim(x) == 3 for x in given) else joined[0]
        return joined.numpy() if like is DOUBLE else joined

    @amplitudes.setter
    def amplitudes(self, _: Any) -> None:
        raise AttributeError("Noise does not change: use with_amplitudes.")

    def with_amplitudes(self, amplitudes: Any, duration: float | None = None) -> Self:
        table = None if amplitudes is None else checked(amplitudes, "amplitudes")
        if table is None or not table.ndim:
            return replace(self, parts=tuple(part.with_amplitudes(table, duration) for part in self.parts))
        choices = [np.cumsum([0, *[part.count(dim) for part in self.parts]]) for dim in self._dims]
        edges = min(choices, key=lambda x: x[-1] != table.shape[max(0, table.ndim - 2)])
        if table.shape[max(0, table.ndim - 2)] != edges[-1]:
            raise InputError(f"amplitudes has shape {tuple(table.shape)}, but this noise has {edges[-1]} profiles.")
        own = [
            table[a:b] if table.ndim == 1 else table[..., a:b, : 1 if part.vectors else None]
            for part, a, b in zip(self.parts, edges, edges[1:], strict=False)
        ]
        return replace(self, parts=tuple(p.with_amplitudes(x, duration) for p, x in zip(self.parts, own, strict=True)))

    def layout(self) -> "NoiseSum":
        return NoiseSum(tuple(part.layout() for part in self.parts))

    def count(self, dim: int) -> int:
        return sum(part.count(dim) for part in self.parts)

    def lengths(self, grid: Grid) -> NDArray[np.float64]:
        return np.concatenate([part.lengths(grid) for part in self.parts])

    def profiles(self, grid: Grid, axes: Axes, like: Tensor) -> Tensor:
        if any(part.vectors for part in self.parts):
            raise InputError("This needs scalar profiles, but the noise has vector fields.")
        return torch.cat([part.profiles(grid, axes, like) for part in self.parts])

    def owners(self, dim: int) -> NDArray[np.int64]:
        firsts = np.cumsum([0, *[part.count(dim) for part in self.parts]])
        return np.concatenate([first + part.owners(dim) for first, part in zip(firsts, self.parts, strict=False)])

    def weights(self, like: Tensor, dim: int) -> Tensor:
        tables = [part.weights(like, dim) for part in self.parts]
        return torch.cat([table.expand(max(map(len, tables)), -1) for table in tables], 1)

    def vector_fields(self, grid: Grid, axes: Axes, like: Tensor) -> Tensor:
        return torch.cat([part.vector_fields(grid, axes, like) for part in self.parts])

    def synthesis(self, grid: Grid, axes: Axes, like: Tensor) -> Synthesis:
        each, sizes = [p.synthesis(grid, axes, like) for p in self.parts], [len(p.owners(grid.dim)) for p in self.parts]
        return lambda weights: torch.stack([f(x) for f, x in zip(each, weights.split(sizes, -1), strict=True)]).sum(0)

    @property
    def _dims(self) -> list[int]:
        """The dimensions that suit all parts. Families that suit both leave it to their amplitudes."""
        suited = []
        for dim in (2, 3):
            try:
                for part in self.parts:
                    part.count(dim) if part.amplitudes is None else part.table(DOUBLE, dim)
            except InputError:
                continue
            suited.append(dim)
        if not suited:
            raise InputError("The parts of this noise are not of one dimension.")
        return suited


def as_noise(noise: object) -> Noise:
    if not isinstance(noise, Noise):
        raise InputError(f"noise must be a Noise, such as GaussianNoise or FieldNoise, not {type(noise).__name__}.")
    return noise


def unit_fields(synthesise: Synthesis, processes: int, batch: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The fields `[batch, d, *nodes]` of a few Wiener processes at a time, and their place among all."""
    eye = torch.diag(like.new_ones(processes))
    for first in range(0, processes, batch):
        yield (some := slice(first, first + batch)), synthesise(eye[some])


def phase_shares(phases: int, duration: float, times: NDArray[np.float64]) -> NDArray[np.float64]:
    """The share `[steps, phases]` of each interval between `times` that falls in each phase."""
    edges = np.append(np.arange(phases) * duration / phases, np.inf)
    overlap = np.minimum(times[1:, None], edges[1:]) - np.maximum(times[:-1, None], edges[:-1])
    return np.asarray(overlap.clip(0) / np.diff(times)[:, None])
