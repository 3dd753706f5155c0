"""The result of `register`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..geometry.arrays import Array, as_tensor, same_kind
from ..geometry.grid import Grid
from ..geometry.inversion import preimages
from ..geometry.kernel import GaussianKernel
from ..geometry.overlap import label_overlap
from ..geometry.reading import as_labels, as_points, read_at, resampled, voted
from ..parallel import torch_has_the_cores
from .affine import moved
from .pair import Pair
from .projection import nearest_momentum
from .shooting import Shooting
from .stage import Stage


@dataclass(frozen=True, repr=False)
class Registration:
    """A map `[d, *grid]` from target positions to source positions, in units: `map = affine o deformation`."""

    warped: Array  # source(map) in the source's intensities, and 0 outside the source
    map: Array
    affine: Array  # [d + 1, d + 1], acting on (position, 1)
    jacobian: Array  # the determinant of `map`
    converged: bool  # whether the solver finished and the checks passed
    message: str
    history: list[float]  # the share of the target's variance left unexplained after each iteration
    kind: str  # of transform: "rigid", "affine", "stationary" or "geodesic"
    similarity: str  # the likelihood of the finest level
    likeness: float  # from 0 to 1: the share of the images' local structure that a coarse fit accounts for
    round_trip: float  # the median gap to a coarse backward registration, in physical units
    alpha: float
    exponent: float  # of the prior's spectrum
    length: float | None  # of a stationary flow's prior, in units
    noise_sd: float  # in the target's intensities
    correlation_area: float  # voxels
    gain: float  # target = gain * warped + offset + noise
    offset: float
    grid: Grid
    source: Array
    target: Array
    stage: Stage = field(compare=False)  # the problem at its minimum, from which a posterior is made
    pair: Pair = field(compare=False)
    given: frozenset[str] = frozenset()  # which of the prior and the noise were given, not estimated

    def __repr__(self) -> str:
        return f"Registration(shape={self.grid.shape}, kind={self.kind!r}, message={self.message!r})"

    @cached_property
    def inverse_map(self) -> Array:
        """`[d, *grid]` in units, from source positions to target positions."""
        return same_kind(self._preimages(self.grid.identity(torch.as_tensor(self.map))), self.map)

    @cached_property
    @torch_has_the_cores()
    def momentum(self) -> Array:
        """`[d, *grid]` in units: that of the geodesic, or else of the nearest one under mermaid's default smoother."""
        deformation, unknowns = self.stage.deformation, self.stage.unknowns
        if isinstance(deformation, Shooting):
            return same_kind(deformation.momentum(unknowns, self.grid.shape), self.map)
        if not deformation.count:
            return same_kind(torch.zeros_like(torch.as_tensor(self.map)), self.map)
        return same_kind(nearest_momentum(self.stage, GaussianKernel()), self.map)

    @cached_property
    def unmatched(self) -> Array:
        """`[*grid]` from 0 to 1: how surely each target voxel has no counterpart, as beyond the source's data."""
        view, points = self.pair.view(), torch.as_tensor(self.map)[None]
        judged = self.stage.likelihood.unmatched(view.overlap(points).compare(points)) * view.images.weight
        return same_kind(torch.maximum(judged, 1 - view.covered(points))[0].clamp_(0, 1), self.map)

    def warp(self, image: Array, labels: bool = False, fill: float = 0.0) -> Array:
        """Another image on the source's grid, read through the map.

        Args:
            image: `[*grid]`.
            labels: Whether it holds labels, which are voted on and are 0 outside the source.
            fill: The intensity outside the source.

        Returns:
            `[*grid]` on the target's grid, of the same kind as `image`.
        """
        points = self.grid.to_index(torch.as_tensor(self.map))
        if labels:
            return same_kind(voted(as_labels(image, self.grid.shape, points.device), points), image)
        return same_kind(resampled(as_tensor(image, "image", points, self.grid.shape), points, fill), image)

    def overlap(self, labels: Array, target_labels: Array) -> dict[str, NDArray[Any]]:
        """How well the source's `labels` `[*grid]`, once warped, agree with the target's. 0 is the background.

        Returns:
            Columns `[k]` for `pandas.DataFrame`: "label", "dice", and between the surfaces in physical units
            "mean_distance" and "hausdorff_95". The distances are NaN for a label that one image lacks.
        """
        warped = torch.as_tensor(self.warp(as_labels(labels, self.grid.shape, torch.device("cpu")), labels=True))
        true = as_labels(target_labels, self.grid.shape, torch.device("cpu"))
        return label_overlap(warped.cpu().numpy(), true.numpy(), self.grid.spacing)

    def transform(self, points: ArrayLike | Tensor) -> Array:
        """Where target points `[n, d]` lie in the source, both in voxel indices."""
        index = self.grid.to_index(torch.as_tensor(self.map))
        return same_kind(read_at(index, as_points(points, self.grid, index)), points)

    def inverse_transform(self, points: ArrayLike | Tensor) -> Array:
        """Where source points `[n, d]` lie in the target, both in voxel indices. They may lie outside either image."""
        index = as_points(points, self.grid, torch.as_tensor(self.map), anywhere=True)
        field = self.grid.from_index(index.mT.reshape(self.grid.dim, -1, *[1] * (self.grid.dim - 1)))
        return same_kind(self.grid.to_index(self._preimages(field)).flatten(1).mT, points)

    def _preimages(self, positions: Tensor) -> Tensor:
        grid, undo = self.grid, torch.linalg.inv(torch.as_tensor(self.affine))
        displacement = grid.to_index(moved(undo, torch.as_tensor(self.map), grid.dim) - grid.identity(undo))
        return grid.from_index(preimages(displacement, grid.to_index(moved(undo, positions, grid.dim))))
