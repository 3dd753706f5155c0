"""A cohort's images, checked once and then read in batches as often as needed."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_image, as_mask, as_tensor

SPOOL_BYTES = 2**26


class Cohort:
    """Images of one shape. An array is read in place; any other iterable is read once, into a temporary file.

    `like` sets the shape, dtype and device, or else the first image does.
    """

    def __init__(self, images: Any, name: str, like: Tensor | None = None, mask: Any = None) -> None:
        if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
            raise InputError(f"{name} must be an array [n, ...] or an iterable of images, not {type(images).__name__}.")
        self.array = images if isinstance(images, np.ndarray | Tensor) else None
        if self.array is not None and (
            self.array.ndim < 3 or (like is not None and self.array.shape[1:] != like.shape)
        ):
            needed = "[n, X, Y] or [n, X, Y, Z]" if like is None else f"[n, {', '.join(map(str, like.shape))}]"
            raise InputError(f"{name} has shape {tuple(self.array.shape)}, but {needed} is needed.")
        self.spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.spool.close)
        stream = iter(images)
        first = next(stream, None)
        if first is None:
            raise InputError(f"{name} holds no images.")
        self.gives_tensors = isinstance(first, Tensor)
        self.like = as_image(first, f"{name}[0]", like, None if like is None else like.shape).detach()
        self.inside = None if mask is None else as_mask(mask, self.like, self.like.shape) > 0
        levels = []
        if self.array is not None:
            levels = [self._levels(self.raw(batch), batch[0], name) for batch in self.batches(range(len(self.array)))]
        for i, given in enumerate(chain([first], stream) if self.array is None else ()):
            image = as_tensor(given, f"{name}[{i}]", self.like, self.like.shape).detach()
            levels.append(self._levels(image[None], i, name))
            self.spool.write(image.cpu().contiguous().numpy().data)
        self.levels = torch.cat(levels)

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def variance(self) -> Tensor:
        """The variance image of the standardised images."""
        sums = torch.zeros(2, *self.like.shape, dtype=torch.float64, device=self.like.device)
        for batch in self.batches():
            images = self.standardised(batch)
            sums += torch.stack([images.sum(0), images.square_().sum(0)])
        return ((sums[1] - sums[0] ** 2 / len(self)).clamp_min(0) / (len(self) - 1)).to(self.like)

    def raw(self, indices: Sequence[int]) -> Float[Tensor, "n *grid"]:
        """Some images. They may be the user's own memory, so they are only to be read."""
        run = list(indices) == list(range(indices[0], indices[0] + len(indices)))
        chosen = slice(indices[0], indices[-1] + 1) if run else list(indices)
        if isinstance(self.array, Tensor):
            return self.array.detach()[chosen].to(self.like)
        dtype = np.float64 if self.like.dtype == torch.float64 else np.float32
        if self.array is not None:
            return torch.from_numpy(np.require(self.array[chosen], dtype, ["C", "W", "E"])).to(self.like)
        images = np.empty((len(indices), *self.like.shape), dtype)
        for i, image in zip(indices, images, strict=True):
            self.spool.seek(i * image.nbytes)
            self.spool.readinto(image.data)
        return torch.from_numpy(images).to(self.like)

    def standardised(self, indices: Sequence[int]) -> Float[Tensor, "n *grid"]:
        """The images with mean 0 and standard deviation 1 inside the mask."""
        return self.standardise(self.raw(indices), indices)

    def standardise(self, images: Tensor, indices: Sequence[int]) -> Tensor:
        """Does that to these images, or to local means of them."""
        mean, deviation = self.levels[list(indices)].T.reshape(2, -1, *[1] * self.like.dim())
        return (images - mean).mul_(1 / deviation)

    def batches(self, indices: Sequence[int] | None = None, most: int = 4096) -> list[list[int]]:
        """`indices`, or all of them, in groups of a few megabytes."""
        chosen = list(range(len(self)) if indices is None else indices)
        size = max(1, min(most, (2**19 if self.like.is_cpu else 2**25) // self.like.numel()))
        return [chosen[i : i + size] for i in range(0, len(chosen), size)]

    def _levels(self, images: Tensor, first: int, name: str) -> Float[Tensor, "n 2"]:
        """Checks a batch at once, and looks at single images only to name a fault."""
        levels = intensity_levels(images, self.inside)
        for i in (
            (~(levels[:, 1] > 1e-6 * levels[:, 0].abs()) | ~images.flatten(1).sum(1).isfinite())
            .nonzero()[:1, 0]
            .tolist()
        ):
            as_image(images[i], f"{name}[{first + i}]")
            raise InputError(f"{name}[{first + i}] is all but constant where it counts, so it shows no deformation.")
        return levels


def intensity_levels(images: Float[Tensor, "n *grid"], inside: Tensor | None) -> Float[Tensor, "n 2"]:
    """The mean and standard deviation of each image where `inside` holds."""
    values = images.flatten(1) if inside is None else images[:, inside]
    mean = values.mean(1, keepdim=True)
    centred = values - mean
    peak = centred.abs_().amax(1, keepdim=True)
    return torch.cat([mean, centred.mul_(1 / peak).square_().mean(1, keepdim=True).sqrt() * peak], 1)
