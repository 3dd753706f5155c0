"""The error of a map as a Gaussian field: J (I + H)^-1/2 white noise, plus smooth fields scaled voxel by voxel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid
from ..parallel import in_order
from .smooth_noise import SmoothNoise
from .unfolding import Unfolding
from .woodbury import Woodbury

DRAWN_VOXELS = 2**20
"""At a time, which keeps a batch within a few tens of megabytes."""


@dataclass(frozen=True)
class MapError:
    """Around the map `centre`, in units. Each of `fields` has its standard deviation. `offset` is drawn as a whole."""

    grid: Grid
    centre: Float[Tensor, "d *grid"]
    woodbury: Woodbury
    fields: list[tuple[SmoothNoise, Float[Tensor, "*grid"]]]
    offset: Float[Tensor, "d *grid"] | None

    def draws(self, count: int, generator: torch.Generator, unfolded: bool = True) -> Iterator[Tensor]:
        """Maps `[d, *grid]`, mended where they would fold if they are to be `unfolded`."""
        hessian, like, dim = self.woodbury.hessian, self.centre, self.grid.dim
        sizes = [hessian.size, 1, *[dim * math.prod(noise.nodes) for noise, _ in self.fields]]
        finish = Unfolding(like, self.grid) if unfolded else like.add

        def draw(normals: Tensor) -> Tensor:
            white, share, *others = normals.to(like).split(sizes, 1)
            changes = hessian.band.interpolate(torch.cat(list(hessian.fields(self.woodbury.root(white)))))
            for (noise, sd), part in zip(self.fields, others, strict=True):
                changes.addcmul_(noise(part.reshape(-1, dim, *noise.nodes)), sd)
            if self.offset is not None:
                changes.addcmul_(share.view(-1, *[1] * like.dim()), self.offset)
            return finish(changes)

        batches = torch.arange(count).split(max(1, DRAWN_VOXELS // like[0].numel()))
        tasks = ((torch.stack([torch.randn(sum(sizes), generator=generator) for _ in batch]),) for batch in batches)
        return chain.from_iterable(in_order(draw, tasks, len(batches), like))

    def variance_of(self, forces: Float[Tensor, "d *box"], box: tuple[slice, ...]) -> float:
        """Of the sum of `forces` times the error, over a `box` of voxels."""

        def gathered(matrices: list[Tensor], field: Tensor) -> Tensor:
            return separable.apply([matrix[part].mT for matrix, part in zip(matrices, box, strict=True)], field)

        hessian = self.woodbury.hessian
        parts = [self.woodbury.root(hessian.pulled(gathered(hessian.band.to_voxels, forces)[None]))]
        parts += [gathered(noise.matrices, forces * sd[box]) for noise, sd in self.fields]
        if self.offset is not None:
            parts.append((forces * self.offset[slice(None), *box]).sum())
        return sum(float(part.square().sum()) for part in parts)
