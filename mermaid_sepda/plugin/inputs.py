"""The images of one registration as a whole, however mermaid hands them out in scales or batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..estimation.stack import ImageStack
from ..geometry import separable
from ..geometry.arrays import as_image, as_tensor
from ..geometry.gaps import filled, without_padding
from ..geometry.grid import Grid

SCALE_BLUR = 0.4
"""In voxels of the coarser scale. With the 0.29 of a voxel's own width, that is the half step of our pyramid."""


@dataclass(frozen=True)
class ImageFiles:
    """The files of batch mode, read one at a time, and normalised if the settings of mermaid's data `loader` say so."""

    names: Sequence[str]
    loader: dict[str, Any]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Tensor:
        """With NaN for no data. mermaid's reader would turn that into 0, and its normalisation would hide padding."""
        from mermaid.data_wrapper import AdaptVal
        from mermaid.image_manipulations import IntensityNormalizeImage

        from .image_io.gaps import read_with_gaps, with_nan

        first, *others = read_with_gaps(Path(name := self.names[index]))
        if others:
            raise InputError(f"{name} holds several images, where one is needed.")
        image = with_gaps(with_nan(first), str(name))
        if self.loader.get("intensity_normalize", True):
            known = ~image.isnan()
            image[known] = torch.from_numpy(
                IntensityNormalizeImage().default_intensity_normalization(image[known].numpy())
            )
        placed: Tensor = AdaptVal(image)
        return placed


@dataclass(frozen=True, eq=False)
class Inputs:
    """The `sources` and `targets` at full resolution. `given` is both as mermaid holds them."""

    sources: Float[Tensor, "n *grid"] | ImageFiles
    targets: Float[Tensor, "n *grid"] | ImageFiles
    source: Float[Tensor, "*grid"]
    """The first, with NaN for no data."""
    grid: Grid
    given: tuple[Any, Any]

    @classmethod
    def of(cls, sources: Any, targets: Any, spacing: Any, params: Any = None) -> Self:
        """From tensors `[n, 1, *grid]` or lists of file names."""
        first, second = _images(sources, "source", params), _images(targets, "target", params)
        source = with_gaps(first[0], "The source image")
        if (shape := tuple(second[0].shape)) != source.shape:
            raise InputError(f"The source image has shape {tuple(source.shape)}, but the target has shape {shape}.")
        if len(first) not in (1, len(second)):
            raise InputError(f"{len(first)} sources for {len(second)} targets: give one, or one for each.")
        return cls(first, second, source, Grid(shape, spacing), (sources, targets))

    @cached_property
    def paired(self) -> bool:
        """Whether the targets have sources of their own."""
        return len(set(self.sources.names)) > 1 if isinstance(self.sources, ImageFiles) else not alike(self.sources)

    @property
    def names(self) -> list[str]:
        """Of the targets, for messages."""
        if isinstance(self.targets, ImageFiles):
            return [str(name) for name in self.targets.names]
        return [f"targets[{i}]" for i in range(len(self.targets))]


def _images(given: Any, role: str, params: Any) -> Tensor | ImageFiles:
    if isinstance(given, list | tuple):
        return ImageFiles(given, params.ext.get("data_loader", {}))
    if given.dim() not in (4, 5) or given.shape[1] != 1 or not len(given):
        raise InputError(f"The {role} must be [n, 1, X, Y] or [n, 1, X, Y, Z], not of shape {tuple(given.shape)}.")
    images: Tensor = given.detach()[:, 0]
    return images


def with_gaps(values: Any, name: str) -> Float[Tensor, "*grid"]:
    """A checked image in float32, with NaN where it has no data."""
    image = without_padding(as_tensor(values, name, gaps=True).float()[None])[0]
    as_image(image if image.isnan().all() else filled(image), name)
    return image


def alike(images: Tensor) -> bool:
    """Whether all are the same image."""
    return all(torch.equal(image.nan_to_num(), images[0].nan_to_num()) for image in images[1:])


def mean_of(stack: ImageStack, subjects: Sequence[int] | None = None) -> Float[Tensor, "*grid"]:
    """Of the subjects who have data at each voxel; NaN where none has."""
    total, counts = torch.zeros(2, *stack.like.shape, dtype=torch.float64, device=stack.like.device)
    for batch in stack.batches(subjects):
        images, known = stack.read(batch)
        total += (images if known is None else images * known).sum(0)
        counts += len(batch) if known is None else known.expand_as(images).sum(0)
    return (total / counts).float()


def rescaled(field: Tensor, shape: Sequence[int]) -> Tensor:
    """A field on another of mermaid's scales, all of which share their corner voxels."""
    sizes = field.shape[-len(shape) :]
    if sizes == tuple(shape):
        return field
    matrices = [
        separable.gaussian_blur(old, np.linspace(0, old - 1, new), SCALE_BLUR * old / new)
        if new < old
        else separable.natural_spline(old, np.linspace(0, old - 1, new))
        for new, old in zip(shape, sizes, strict=True)
    ]
    return separable.apply(separable.tensors(matrices, field), field)
