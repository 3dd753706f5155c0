"""Saved registrations, joined end to end. Their maps are composed, so an image is interpolated only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..geometry.reading import resampled, voted
from ..plugin.image_io import Geometry, Placement, Scan
from ..plugin.image_io.scan import Floats
from ..plugin.image_io.transforms import Displacement
from .result import load_result

FIELDS = ("displacement", "inverse_displacement")


@dataclass(frozen=True)
class Link:
    """One registration, taken one way. `back` lies on the grid where it ends, and `onward` on that where it starts."""

    folder: Path
    back: Displacement
    onward: Displacement
    converged: bool

    @classmethod
    def read(cls, folder: Path, inverse: bool) -> Self:
        """From the source of the result in `folder` to its target, or the `inverse` way."""
        result = load_result(folder)
        back, onward = (Displacement.read(result.file(name)) for name in FIELDS[:: -1 if inverse else 1])
        return cls(folder, back, onward, bool(result.record.get("figures", {}).get("converged", True)))


class Chain:
    """Carries data from the grid `start` of the first of `links` to the grid `end` of the last."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links, self.start, self.end = links, links[0].onward.geometry, links[-1].back.geometry
        for before, after in pairwise(links):
            try:
                Placement.between(after.onward.geometry, before.back.geometry, str(after.folder))
            except InputError as error:
                raise InputError(f"{after.folder} does not start in the space where {before.folder} ends.") from error
        self._origins: Floats | None = None

    def image(self, scan: Scan, labels: bool = False) -> NDArray[Any]:
        """A `scan` in the space of `start`, on the grid `end`: by cubic spline, or by vote. It is 0 without data."""
        if self._origins is None:
            voxels = np.indices(self.end.shape, np.float32).reshape(len(self.end.shape), -1).T
            self._origins = _through([link.back for link in reversed(self.links)], voxels, self.start)
        index = Placement.between(scan.geometry, self.start, scan.name)(self._origins)
        points = torch.from_numpy(np.ascontiguousarray(index.T, np.float32)).nan_to_num_(-2).view(-1, *self.end.shape)
        return (voted if labels else resampled)(torch.from_numpy(scan.data), points).numpy()

    def points(self, index: Floats) -> Floats:
        """From voxels `[n, d]` of `start` to voxels of `end`. A point that leaves an image on the way becomes NaN."""
        return _through([link.onward for link in self.links], index, self.end)


def _through(fields: Sequence[Displacement], index: Floats, last: Geometry) -> Floats:
    for field, following in zip(fields, [*(field.geometry for field in fields[1:]), last], strict=True):
        index = following.to_index(field(index))
    return index
