"""Many image files as one lazily read sequence on one grid and one intensity scale."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...geometry.grid import MIN_SIDE
from .finding import find_images
from .reading import read_images
from .scan import Alignment, Geometry, Placement, Scan

Align: TypeAlias = Literal["auto", "world", "centre", "rigid", "affine"]

KEPT_BYTES = 2**29  # files up to this much in all are read only once
SAME_CONTRAST = 1.5  # within this factor, differences in gain are left to the estimators, which model them


@dataclass(frozen=True)
class Levels:
    """An image's dark level, and how far its bright part stands above it. Neither depends much on its shape."""

    floor: float
    contrast: float

    @classmethod
    def of(cls, scan: Scan) -> "Levels":
        if min(scan.data.shape) < MIN_SIDE:
            raise InputError(f"{scan.name} has fewer than {MIN_SIDE} voxels along one axis, too few to deform.")
        bright = scan.data > scan.data.mean(dtype=np.float64)
        if bright.all() or not bright.any():
            raise InputError(f"{scan.name} is constant, so it shows no deformation.")
        floor = float(np.quantile(scan.data[~bright], 0.01))
        heights = scan.data[scan.data > floor] - floor
        contrast = heights.mean(dtype=np.float64)
        for _ in range(6):  # towards the mean of what exceeds half that mean, which no amount of background changes
            heights = heights[heights > np.float32(contrast / 2)]
            contrast = heights.mean(dtype=np.float64)
        return cls(floor, float(contrast))

    def near(self, other: "Levels") -> bool:
        ratio, shift = self.contrast / other.contrast, abs(self.floor - other.floor) / other.contrast
        return 1 / SAME_CONTRAST < ratio < SAME_CONTRAST and shift < SAME_CONTRAST - 1


@dataclass(frozen=True)
class _Member:
    path: Path
    frame: int
    name: str
    geometry: Geometry
    levels: Levels
    checksum: int


class Cohort:
    """The images in `paths` (files, folders, 4D files), as arrays on the grid of `reference` or of a typical member.

    Every file is checked at once, so a bad one is found before any work starts, and read again when it is needed.
    Images are placed by their headers' world coordinates, or by their centres. Crops of different sizes often all claim
    the same origin; "auto" then takes whichever of the two makes them agree better. "rigid" and "affine" go on
    from the centres to fit such a motion to the reference.
    """

    def __init__(
        self,
        paths: Iterable[str | PathLike[str]],
        reference: Scan | None = None,
        align: Align = "auto",
        progress: Callable[[Sequence[Any], str], Iterable[Any]] = lambda items, _: items,
    ) -> None:
        self._members: list[_Member] = []
        self._kept: dict[Path, list[Scan]] = {}
        self._read_again = lru_cache(1)(read_images)  # the frames of a 4D file follow one another
        room = KEPT_BYTES
        for path in progress(find_images(paths), "Reading"):
            scans = read_images(path)
            for i, scan in enumerate(scans):
                checksum = zlib.crc32(np.ascontiguousarray(scan.data).data)
                self._members.append(_Member(path, i, scan.name, scan.geometry, Levels.of(scan), checksum))
            room -= len(scans) * scans[0].data.nbytes
            if room > 0:
                self._kept[path] = scans
        if not self._members:
            raise InputError("No images were given.")
        self.reference = reference or self.scan(self._typical())
        self.geometry = self.reference.geometry
        self._levels = Levels.of(self.reference)
        self.align = self._better_alignment() if align == "auto" else align
        start: Alignment = "world" if self.align == "world" else "centre"
        placed: dict[Geometry, Placement] = {}
        for member in self._members:
            if member.geometry not in placed:
                placed[member.geometry] = Placement.between(member.geometry, self.geometry, member.name, start)
        self.placements = [placed[member.geometry] for member in self._members]
        if align in ("rigid", "affine"):
            from .prealignment import prealigned

            for i in progress(range(len(self)), "Aligning"):
                images = self.scan(i).data, self.reference.data
                self.placements[i] = prealigned(self.placements[i], *images, rigid=align == "rigid")
        self.rescaled = not all(member.levels.near(self._levels) for member in self._members)

    @property
    def names(self) -> list[str]:
        return [member.name for member in self._members]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        image, own = self.placements[index].image(self.scan(index).data), self._members[index].levels
        if not self.rescaled:
            return image
        return np.asarray((image - own.floor) * (self._levels.contrast / own.contrast) + self._levels.floor, np.float32)

    def scan(self, index: int) -> Scan:
        """A member as its file has it."""
        member = self._members[index]
        return (self._kept.get(member.path) or self._read_again(member.path))[member.frame]

    def contents(self) -> list[Any]:
        """Arrays that differ if the reference, any member or its place does."""
        places = [np.column_stack([placement.matrix, placement.offset]) for placement in self.placements]
        checksums = np.array([member.checksum for member in self._members])
        return [self.reference.data, self.geometry.steps, np.array(places), checksums]

    def coverage(self) -> NDArray[np.bool_]:
        """The voxels that every member has data for."""
        covered = np.ones(self.geometry.shape, bool)
        for placement, name in zip(self.placements, self.names, strict=True):
            if not placement.identical:
                covered &= placement.covered()
            if not covered.any():
                raise InputError(f"{name} has no voxel in common with all of the images before it.")
        return covered

    def _typical(self) -> int:
        """The first of the members whose field of view and voxel size are nearest the cohort's median."""
        sizes = np.log([[np.prod(m.geometry.shape), np.prod(m.geometry.spacing)] for m in self._members])
        return int(abs(sizes - np.median(sizes, 0)).sum(1).round(6).argmin())

    def _better_alignment(self) -> Alignment:
        common = self.geometry
        crops = [i for i, member in enumerate(self._members) if member.geometry.shape != common.shape]
        for own in (self._members[i].geometry for i in crops):
            same_axes = own.basis.shape == common.basis.shape and np.allclose(own.basis, common.basis, atol=1e-4)
            same_corner = abs(common.to_index(own.origin)).max() < 1.5  # writers count from 0 or from 1
            if not (own.placed and common.placed and same_axes and same_corner):
                return "world"

        def agreement(align: Alignment) -> float:
            total = 0.0
            for index in crops[:: len(crops) // 16 + 1]:
                scan = self.scan(index)
                placement = Placement.between(scan.geometry, common, scan.name, align)
                inside = placement.covered()
                with np.errstate(invalid="ignore"):
                    total += np.corrcoef(placement.image(scan.data)[inside], self.reference.data[inside])[0, 1]
            return total

        return "centre" if agreement("centre") > agreement("world") else "world"
