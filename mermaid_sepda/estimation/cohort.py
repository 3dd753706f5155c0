"""A cohort's images, checked once and then read in batches as often as needed."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_image, as_tensor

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
        self.gives_tensors = False
        levels, inside = [], None
        for i, given in enumerate(images):
            image = as_image(given, f"{name}[{i}]", like, None if like is None else like.shape).detach()
            if not i:
                like, self.gives_tensors = image, isinstance(given, Tensor)
                inside = None if mask is None else as_tensor(mask, "mask", image, image.shape) != 0
            levels.append(intensity_level(image, inside, f"{name}[{i}]"))
            if self.array is None:
                self.spool.write(image.cpu().contiguous().numpy().data)
        if like is None or not levels:
            raise InputError(f"{name} holds no images.")
        self.like, self.levels = like, torch.stack(levels)

    def __len__(self) -> int:
        return len(self.levels)

    def raw(self, indices: Sequence[int]) -> Float[Tensor, "n *grid"]:
        return torch.stack([self._read(i) for i in indices])

    def standardised(self, indices: Sequence[int]) -> Float[Tensor, "n *grid"]:
        """The images with mean 0 and standard deviation 1 inside the mask."""
        mean, deviation = self.levels[list(indices)].T.reshape(2, -1, *[1] * self.like.dim())
        return self.raw(indices).sub_(mean).div_(deviation)

    def batches(self, indices: Sequence[int] | None = None, most: int = 256) -> list[list[int]]:
        """`indices`, or all of them, in groups of a few megabytes."""
        chosen = list(range(len(self)) if indices is None else indices)
        size = max(1, min(most, (2**20 if self.like.is_cpu else 2**25) // self.like.numel()))
        return [chosen[i : i + size] for i in range(0, len(chosen), size)]

    def _read(self, i: int) -> Tensor:
        if isinstance(self.array, Tensor):
            return self.array[i].detach().to(self.like)
        dtype = np.float64 if self.like.dtype == torch.float64 else np.float32
        if self.array is not None:
            return torch.from_numpy(np.array(self.array[i], dtype, order="C")).to(self.like)
        image = np.empty(self.like.shape, dtype)
        self.spool.seek(i * image.nbytes)
        self.spool.readinto(image.data)
        return torch.from_numpy(image).to(self.like)


def intensity_level(image: Tensor, inside: Tensor | None, name: str) -> Float[Tensor, "2"]:
    """The mean and standard deviation of `image` where `inside` holds."""
    values = (image if inside is None else image[inside]).double()
    if not values.numel():
        raise InputError("mask is empty.")
    mean = values.mean()
    deviation = (values - mean).square().mean().sqrt()
    if not deviation > 1e-12 * mean.abs():
        raise InputError(f"{name} is constant inside the mask, so it shows no deformation.")
    return torch.stack([mean, deviation]).to(image)
