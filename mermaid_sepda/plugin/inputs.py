"""The images of one registration as a whole, however mermaid hands them out in scales or batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.arrays import as_image, as_tensor
from ..geometry.grid import Grid

if TYPE_CHECKING:
    from .start import Start


@dataclass
class ImageFiles:
    """The files of batch mode, read one at a time as mermaid's data loader reads them."""

    names: Sequence[str]
    options: dict[str, bool]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Tensor:
        from mermaid.data_wrapper import AdaptVal
        from mermaid.fileio import ImageIO

        name = self.names[index]
        array = ImageIO().read_batch_to_nc_format([name], silent_mode=True, **self.options)[0]
        return as_image(AdaptVal(torch.from_numpy(array[0, 0])), name)


class Inputs:
    """The `sources` and `targets` at full resolution, as tensors `[n, 1, *grid]` or as lists of file names."""

    def __init__(self, sources: Any, targets: Any, spacing: Any, params: Any = None) -> None:
        self.given = sources, targets
        self.sources, self.targets = _images(sources, "source", params), _images(targets, "target", params)
        self.source = as_image(self.sources[0], "The source image").float()
        self.grid = Grid(self.source.shape, spacing)
        if (shape := tuple(self.targets[0].shape)) != self.grid.shape:
            raise InputError(f"The source image has shape {self.grid.shape}, but the target has shape {shape}.")
        if len(self.sources) not in (1, len(self.targets)):
            raise InputError(f"{len(self.sources)} sources for {len(self.targets)} targets: give one, or one for each.")
        self.start: Start | None = None

    @cached_property
    def paired(self) -> bool:
        """Whether the targets have sources of their own."""
        if isinstance(self.sources, ImageFiles):
            return len(set(self.sources.names)) > 1
        return not all(torch.equal(image, self.sources[0]) for image in self.sources)

    @cached_property
    def mean(self) -> Float[Tensor, "*grid"]:
        total = torch.zeros_like(self.source, dtype=torch.float64)
        batches = self.targets.split(16) if isinstance(self.targets, Tensor) else (x[None] for x in self.targets)
        for batch in batches:
            total += as_tensor(batch, "A target image", self.source, (len(batch), *self.grid.shape)).sum(0)
        return as_image((total / len(self.targets)).float(), "The target image")


def _images(given: Any, role: str, params: Any) -> Tensor | ImageFiles:
    if isinstance(given, list | tuple):
        loader = params.ext.get("data_loader", {})
        defaults = {"intensity_normalize": True, "squeeze_image": False, "normalize_spacing": True}
        return ImageFiles(given, {key: loader.get(key, default) for key, default in defaults.items()})
    if given.dim() not in (4, 5) or given.shape[1] != 1 or not len(given):
        raise InputError(f"The {role} must be [n, 1, X, Y] or [n, 1, X, Y, Z], not of shape {tuple(given.shape)}.")
    images: Tensor = given.detach()[:, 0]
    return images


def read_array(path: str, key: str, where: str) -> Any:
    """A `.npy` file, or the entry `key` of a `.npz` file; `where` is the setting that names it."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else loaded[key]
    except (OSError, ValueError, EOFError, KeyError) as error:
        raise InputError(f'Setting {where}: {path} must be a .npy file, or .npz with "{key}": {error}') from error


def rescaled(field: Tensor, shape: Sequence[int]) -> Tensor:
    """A field on another of mermaid's scales, all of which share their corner voxels."""
    sizes = field.shape[-len(shape) :]
    if sizes == tuple(shape):
        return field
    matrices = [
        separable.gaussian_blur(old, np.linspace(0, old - 1, new), 0.4 * old / new)
        if new < old
        else separable.natural_spline(old, np.linspace(0, old - 1, new))
        for new, old in zip(shape, sizes, strict=True)
    ]
    return separable.apply(separable.tensors(matrices, field), field)
