"""The Wiener paths that drive the sampler, in batches."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from .flow import Model

PROBE_SEED = 2**64
"""Of the fixed paths by which a resolution is checked."""


class SeededPaths:
    """Wiener paths from a counter-based generator, in which path i has its own stretch of the stream."""

    def __init__(self, model: Model, seed: int, steps: int, indices: range) -> None:
        self.model, self.seed, self.steps, self.indices = model, seed, steps, indices

    def __len__(self) -> int:
        return len(self.indices)

    def draw(self, seed: int, indices: range) -> Float[Tensor, "n steps w"]:
        shape = self.steps, self.model.processes
        words = 4 * math.ceil(math.prod(shape) / 4)
        stream = np.random.Philox(seed).advance(indices.start * words // 4)
        bits = (stream.random_raw((len(indices), words))[:, : math.prod(shape)] >> np.uint64(12)).view(np.int64)
        normals = torch.special.ndtri((torch.from_numpy(bits).to(self.model.like.device).double() + 0.5) / 2**52)
        return (normals * math.sqrt(self.model.time / self.steps)).to(self.model.like).view(-1, *shape)

    def probes(self, count: int) -> Tensor:
        return self.draw(PROBE_SEED, range(count))

    def batches(self, size: int) -> Iterator[tuple[Tensor, slice]]:
        """Whole, aligned batches and the part of each that is wanted, so that rounding too depends on i alone."""
        low, high = self.indices.start, self.indices.stop
        for start in range(low - low % size, high, size):
            yield self.draw(self.seed, range(start, start + size)), slice(max(low - start, 0), high - start)


class GivenPaths:
    """The user's own Wiener increments."""

    def __init__(self, model: Model, increments: Tensor, count: int) -> None:
        width = model.processes
        if increments.dim() != 3 or increments.shape[2] != width or not increments.numel():
            raise InputError(f"increments must be [count, steps, {width}], not {tuple(increments.shape)}.")
        if count not in (1, len(increments)):
            raise InputError(f"count is {count}, but increments holds {len(increments)} paths.")
        self.increments = increments

    def __len__(self) -> int:
        return len(self.increments)

    def probes(self, count: int) -> Tensor:
        """Paths spread over the range of sizes, from the largest down."""
        order = self.increments.cumsum(1).square().sum((1, 2)).argsort(descending=True)
        return self.increments[order[:: math.ceil(len(order) / count)]]

    def batches(self, size: int) -> Iterator[tuple[Tensor, slice]]:
        return ((batch, slice(None)) for batch in self.increments.split(size))
