"""A cohort's images, checked once and then read in batches as often as needed. NaN stands for no data."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_mask, as_tensor
from ..geometry.gaps import without_padding

SPOOL_BYTES = 2**26
BATCH_VOXELS, BATCH_VOXELS_ACCELERATOR = 2**19, 2**25
"""What a processor's cache holds, and what keeps a GPU busy."""


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def __del__(self) -> None:
        self.close()


class ImageStack:
    """Images of one shape. An array is read in place; any other iterable is read once, into a temporary file.

    A sequence that has a method `with_gaps(index)`, as files on one grid do, is read through that.

    `like` sets the shape, dtype and device, or else the first image does. `levels` `[n, 2]` are the mean and standard
    deviation of each image within the `mask`, and `partial` says which images lack data anywhere.
    """

    def __init__(self, images: Any, name: str, like: Tensor | None = None, mask: Any = None) -> None:
        if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
            raise InputError(f"{name} must be an array [n, ...] or an iterable of images, not {type(images).__name__}.")
        self._array = images if isinstance(images, np.ndarray | Tensor) else None
        if self._array is not None and (self._array.ndim < 3 or (like is not None and images.shape[1:] != like.shape)):  # type: ignore[attr-defined]
            needed = "[n, X, Y] or [n, X, Y, Z]" if like is None else f"[n, {', '.join(map(str, like.shape))}]"
            raise InputError(f"{name} has shape {tuple(self._array.shape)}, but {needed} is needed.")
        self._spool, self._places = _Spool(SPOOL_BYTES), list[int]()
        source: Any = images
        stream = map(source.with_gaps, range(len(source))) if hasattr(source, "with_gaps") else iter(images)
        if (first := next(stream, None)) is None:
            raise InputError(f"{name} holds no images.")
        self.name, self.gives_tensors = name, isinstance(first, Tensor)
        self.like = as_tensor(first, f"{name}[0]", like, None if like is None else like.shape, gaps=True).detach()
        if self.like.dim() not in (2, 3) or not self.like.numel():
            raise InputError(f"{name}[0] must be [X, Y] or [X, Y, Z], not of shape {tuple(self.like.shape)}.")
        self.mask = None if mask is None else as_mask(mask, self.like, self.like.shape)
        checks = []
        for batch in self.batches(range(len(self._array))) if self._array is not None else ():
            checks.append(self._check(self._stored(batch), batch[0]))
        for i, given in enumerate(chain([first], stream) if self._array is None else ()):
            image = as_tensor(given, f"{name}[{i}]", self.like, self.like.shape, gaps=True).detach()
            checks.append(self._check(image[None], i))
            self._spool.write(image.cpu().contiguous().numpy().data)
        self.levels, self.partial = torch.cat([x for x, _ in checks]), [x for _, flags in checks for x in flags]

    @classmethod
    def joined(cls, first: Self, second: Self) -> Self:
        images = (image for stack in (first, second) for batch in stack.batches() for image in stack.raw(batch))
        both = cls(images, second.name, second.like, second.mask)
        both.gives_tensors = first.gives_tensors
        return both

    def __len__(self) -> int:
        return len(self.levels)

    def picked(self, indices: Sequence[int]) -> Self:
        """Some of the images, in any order, with no copy made."""
        view = copy(self)
        vars(view).pop("counts", None)
        view._places = [self._places[i] for i in indices] if self._places else list(indices)
        view.levels, view.partial = self.levels[list(indices)], [self.partial[i] for i in indices]
        return view

    def raw(self, indices: Sequence[int]) -> Float[Tensor, "n *grid"]:
        """Some images, with NaN for no data. They may be the user's own memory, so they are only to be read."""
        images = self._stored(indices)
        return without_padding(images) if any(self.partial[i] for i in indices) else images

    def read(self, indices: Sequence[int]) -> tuple[Float[Tensor, "n *grid"], Float[Tensor, "#n *grid"] | None]:
        """The images with 0 for no data, and 1 where they have data within the mask; None if that is everywhere."""
        images, known = self.raw(indices), None if self.mask is None else self.mask[None]
        if not any(self.partial[i] for i in indices):
            return images, known
        present = (~images.isnan()).to(images)
        return images.nan_to_num(0.0), present if known is None else present.mul_(known)

    def standardise(self, images: Tensor, indices: Sequence[int]) -> Tensor:
        """Brings these images, or local means of them, to mean 0 and standard deviation 1."""
        mean, deviation = self.levels[list(indices)].T.reshape(2, -1, *[1] * self.like.dim())
        return (images - mean).mul_(1 / deviation)

    def batches(self, indices: Sequence[int] | None = None, most: int = 4096) -> list[list[int]]:
        """`indices`, or all of them, in groups of a few megabytes."""
        chosen = list(range(len(self)) if indices is None else indices)
        room = BATCH_VOXELS if self.like.is_cpu else BATCH_VOXELS_ACCELERATOR
        size = max(1, min(most, room // self.like.numel()))
        return [chosen[i : i + size] for i in range(0, len(chosen), size)]

    @cached_property
    def counts(self) -> Float[Tensor, "*grid"]:
        """The number of images that have data at each voxel."""
        counts = torch.full_like(self.like, self.partial.count(False))
        for batch in self.batches([i for i, partial in enumerate(self.partial) if partial]):
            counts += (~self.raw(batch).isnan()).sum(0)
        return counts if self.mask is None else counts * self.mask

    def moments(self, indices: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """The mean and variance image of the standardised images. The mean is NaN where none has data."""
        sums = torch.zeros(3, *self.like.shape, dtype=torch.float64, device=self.like.device)
        for batch in self.batches(indices):
            images = self.standardise(self.raw(batch), batch)
            partial = any(self.partial[i] for i in batch)
            sums[0] += (~images.isnan()).sum(0) if partial else len(batch)
            images = images.nan_to_num_(0.0) if partial else images
            sums[1:] += torch.stack([images.sum(0), images.square_().sum(0)])
        mean = sums[1] / sums[0]
        variance = ((sums[2] - sums[1] * mean) / (sums[0] - 1).clamp_min(1)).nan_to_num(0.0).clamp_min(0)
        return mean.to(self.like), variance.to(self.like)

    def _stored(self, indices: Sequence[int]) -> Tensor:
        indices = [self._places[i] for i in indices] if self._places else indices
        run = list(indices) == list(range(indices[0], indices[0] + len(indices)))
        chosen = slice(indices[0], indices[-1] + 1) if run else list(indices)
        if isinstance(self._array, Tensor):
            return self._array.detach()[chosen].to(self.like)
        dtype = np.float64 if self.like.dtype == torch.float64 else np.float32
        if self._array is not None:
            return torch.from_numpy(np.require(self._array[chosen], dtype, ["C", "W", "E"])).to(self.like)
        images = np.empty((len(indices), *self.like.shape), dtype)
        for i, image in zip(indices, images, strict=True):
            self._spool.seek(i * image.nbytes)
            self._spool.readinto(image.data)
        return torch.from_numpy(images).to(self.like)

    def _check(self, images: Tensor, first: int) -> tuple[Float[Tensor, "n 2"], list[bool]]:
        """Checks a batch at once, and looks at single images only if it has gaps or a fault."""
        images, inside = without_padding(images), None if self.mask is None else self.mask > 0
        levels, partial = intensity_levels(images, inside), (~images.flatten(1).sum(1).isfinite()).tolist()
        for i in np.flatnonzero(partial).tolist():
            present = ~as_tensor(images[i], f"{self.name}[{first + i}]", gaps=True).isnan()
            if not (counted := present if inside is None else present & inside).any():
                raise InputError(f"{self.name}[{first + i}] has no data where it counts: it is all NaN there.")
            levels[i] = intensity_levels(images[i : i + 1], counted)[0]
        for i in (~(levels[:, 1] > 1e-6 * levels[:, 0].abs())).nonzero()[:1, 0].tolist():
            raise InputError(f"{self.name}[{first + i}] is constant where it counts, so it shows no deformation.")
        return levels, partial


def intensity_levels(images: Float[Tensor, "n *grid"], inside: Tensor | None) -> Float[Tensor, "n 2"]:
    """The mean and standard deviation of each image where `inside` holds."""
    values = images.flatten(1) if inside is None else images[:, inside]
    mean = values.mean(1, keepdim=True)
    centred = values - mean
    peak = centred.abs_().amax(1, keepdim=True)
    return torch.cat([mean, centred.mul_(1 / peak).square_().mean(1, keepdim=True).sqrt() * peak], 1)
