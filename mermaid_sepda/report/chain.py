"""Saved registrations, joined end to end. Their maps are composed, so an image is interpolated only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..geometry.reading import resampled, voted
from ..plugin.image_io import Placement, Scan
from ..plugin.image_io.opening import read_geometry
from ..plugin.image_io.placement import transformed
from ..plugin.image_io.scan import Floats
from ..plugin.image_io.transforms import Displacement
from .result import load_result

FIELDS = ("displacement", "inverse_displacement")


@dataclass(frozen=True)
class Link:
    """One registration, taken one way. The field `back` lies where it ends, and `onward` where it starts."""

    folder: Path
    back: Path
    onward: Path
    converged: bool

    @classmethod
    def read(cls, folder: Path, inverse: bool) -> Self:
        """From the source of the result in `folder` to its target, or the `inverse` way."""
        result = load_result(folder)
        back, onward = (result.file(name) for name in FIELDS[:: -1 if inverse else 1])
        return cls(folder, back, onward, bool(result.record.get("figures", {}).get("converged", True)))


class Chain:
    """Carries data from the grid `start` of the first of `links` to the grid `end` of the last."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self._starts = [read_geometry(link.onward) for link in links]
        self._ends = [read_geometry(link.back) for link in links]
        self.start, self.end = self._starts[0], self._ends[-1]
        for (before, after), end, start in zip(pairwise(links), self._ends, self._starts[1:], strict=False):
            try:
                Placement.between(start, end, str(after.folder))
            except InputError as error:
                raise InputError(f"{after.folder} does not start in the space where {before.folder} ends.") from error

    def image(self, scan: Scan, labels: bool = False) -> NDArray[Any]:
        """A `scan` in the space of `start`, on the grid `end`: by cubic spline, or by vote. It is 0 without data."""
        placement = Placement.between(scan.geometry, self.start, scan.name)
        index = transformed(placement.matrix, self._origins, placement.offset)
        points = torch.from_numpy(index).nan_to_num_(-2)
        return (voted if labels else resampled)(torch.from_numpy(scan.data), points).numpy()

    def points(self, index: Floats) -> Floats:
        """From voxels `[n, d]` of `start` to voxels of `end`. A point that leaves an image on the way becomes NaN."""
        found = index.T
        for link, following in zip(self.links, [*self._starts[1:], self.end], strict=True):
            found = Displacement.read(link.onward).onto(following, found)
        return found.T

    @cached_property
    def _origins(self) -> Floats:
        """`[d, *end.shape]`: the voxel of `start` that each one of `end` comes from."""
        found: Any = None
        for link, following in zip(self.links[::-1], [self.start, *self._ends[:-1]][::-1], strict=True):
            found = Displacement.read(link.back).onto(following, found)
        return np.asarray(found)
