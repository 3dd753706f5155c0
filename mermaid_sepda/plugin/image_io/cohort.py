"""Many image files as one lazily read sequence on one grid and one intensity scale."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import InputError
from ...geometry.gaps import filled
from .alignment import Align, Progress, aligned
from .finding import Search, Source
from .gaps import read_with_gaps, with_nan
from .levels import Levels
from .scan import Geometry, Scan

KEPT_BYTES = 2**29  # files up to this much in all are read only once


@dataclass(frozen=True)
class _Member:
    path: Source
    frame: int
    name: str
    geometry: Geometry
    levels: Levels
    checksum: int
    partial: bool


class Cohort:
    """The images in `paths` (files, folders, 4D files), as arrays on the grid of `reference` or of a typical member.

    Every file is checked at once, so a bad one is found before any work starts, and read again when it is needed.
    Images are placed by their headers' world coordinates, or by their centres. Crops of different sizes often all claim
    the same origin, and plain pictures claim none; "auto" then takes what makes them agree best. "rigid" and "affine"
    go on from the centres to fit such a motion to the reference.

    With a `suffix`, only files whose names end in it are taken, as "T1w" in a BIDS dataset. `passed_over` gives the
    reason for each file or folder that was left out, and `notes` what there is to know of each member's file.
    """

    def __init__(
        self,
        paths: Iterable[str | PathLike[str]],
        reference: Scan | None = None,
        align: Align = "auto",
        progress: Progress = lambda items, _: items,
        suffix: str | None = None,
    ) -> None:
        search = Search(suffix)
        sources = search.images(search.named(paths))
        self.passed_over = search.passed_over
        self.notes: dict[str, tuple[str, ...]] = {}
        self._members: list[_Member] = []
        self._kept: dict[Source, list[Scan]] = {}
        self._read_again = lru_cache(1)(read_with_gaps)  # the frames of a 4D file follow one another
        room = KEPT_BYTES
        for path in progress(sources, "Reading"):
            scans = read_with_gaps(path)
            for i, scan in enumerate(scans):
                checksum = zlib.crc32(np.ascontiguousarray(scan.data).data)
                partial = scan.measured is not None
                self._members.append(_Member(path, i, scan.name, scan.geometry, Levels.of(scan), checksum, partial))
            if scans[0].notes:
                self.notes[str(path)] = scans[0].notes
            room -= len(scans) * scans[0].data.nbytes
            if room > 0:
                self._kept[path] = scans
        if not self._members:
            raise InputError("No images were given.")
        self.reference = reference or self.scan(self._typical())
        self.geometry = self.reference.geometry
        self._levels = Levels.of(self.reference)
        geometries = [member.geometry for member in self._members]
        self.align, self.placements = aligned(self.names, geometries, self.scan, self.reference, align, progress)
        self.rescaled = not all(member.levels.near(self._levels) for member in self._members)

    @property
    def names(self) -> list[str]:
        return [member.name for member in self._members]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        """Where the member has no data, its nearest values go on."""
        scan, own = self.scan(index), self._members[index].levels
        whole = scan.data if scan.measured is None else filled(torch.from_numpy(with_nan(scan))).numpy()
        return self._rescaled(self.placements[index].image(whole), own)

    def with_gaps(self, index: int) -> NDArray[np.float32]:
        """With NaN where the member has no data, which is how `estimate` takes it."""
        scan, placement = self.scan(index), self.placements[index]
        if placement.identical:
            return self._rescaled(with_nan(scan), self._members[index].levels)
        return np.where(placement.covered(scan.measured), self[index], np.float32("nan"))

    def _rescaled(self, image: NDArray[np.float32], own: Levels) -> NDArray[np.float32]:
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
        own = self.reference.measured
        covered = np.ones(self.geometry.shape, bool) if own is None else own.copy()
        for index, (placement, member) in enumerate(zip(self.placements, self._members, strict=True)):
            if member.partial or not placement.identical:
                covered &= placement.covered(self.scan(index).measured if member.partial else None)
            if not covered.any():
                raise InputError(f"{member.name} has no voxel in common with all of the images before it.")
        return covered

    def _typical(self) -> int:
        """The first of the members whose field of view and voxel size are nearest the cohort's median."""
        sizes = np.log([[np.prod(m.geometry.shape), np.prod(m.geometry.spacing)] for m in self._members])
        return int(abs(sizes - np.median(sizes, 0)).sum(1).round(6).argmin())
