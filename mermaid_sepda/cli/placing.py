"""Lays the source of a pair on the target's grid, so that what the target shows of it is not cut off."""

from dataclasses import replace

import numpy as np
import torch

from ..errors import InputError
from ..geometry.grid import Grid
from ..plugin.image_io import Placement, Scan
from ..plugin.image_io.alignment import Align, aligned
from ..plugin.image_io.gaps import mark_gaps
from ..plugin.image_io.scan import thinned
from ..registration.pair import COARSEST, Pair, anatomy
from ..registration.search import LOCAL, find_start, moments_under

WHOLE = 0.98
"""Of the source's anatomy. If the target's grid holds this much of it, no other place can show more."""


def placed(source: Scan, target: Scan, align: Align, movable: bool) -> Placement:
    """As `Cohort` places it. If that cuts its anatomy off and it is `movable`, "auto" shifts it by whole voxels to
    where a coarse rigid fit, from there or from the centres, finds the target."""

    def by(how: Align) -> Placement:
        return aligned([source.name], [source.geometry], lambda _: mark_gaps(source), target, how)[1][0]

    if not (movable and align == "auto" and source.geometry.placed and target.geometry.placed):
        return by(align)
    centred = Placement.between(source.geometry, target.geometry, source.name, "centre")
    try:
        first = by(align)
    except InputError:  # The headers lie far apart. Any other fault is raised again.
        first = by("centre")
    if first.identical or _covered_share(first, source) > WHOLE:
        return first
    return max((_shifted(start, source, target) for start in (first, centred)), key=lambda found: found[1])[0]


def _covered_share(placement: Placement, source: Scan) -> float:
    """Of the source's anatomy."""
    covered, image = thinned(placement.inverse.covered()), np.ascontiguousarray(thinned(source.data))
    return float(covered[anatomy(torch.from_numpy(image))].mean())


def _shifted(start: Placement, source: Scan, target: Scan) -> tuple[Placement, float]:
    """Moved as the fit moves the target's centre, and the fit's local mutual information."""
    grid: Grid = target.geometry.grid
    moving, fixed = (torch.from_numpy(x) for x in (start.image(source.data), target.data))
    known = torch.from_numpy(start.covered(source.measured))
    if not moving[known].std() > 0:
        return start, 0.0
    pair = Pair(
        grid, (moving - moving[known].mean()) / moving[known].std(), (fixed - fixed.mean()) / fixed.std(), known.float()
    )
    matrix = find_start(pair, "rigid", LOCAL)
    centre = np.append(np.array(grid.extent) / 2, 1)
    shift = ((matrix[0].numpy() @ centre - centre)[:-1] / grid.step).round()
    information = moments_under(pair.view(2 * COARSEST[grid.dim]), matrix).information
    return replace(start, offset=start(shift)), float(information)
