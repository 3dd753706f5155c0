"""Gives the source the target's contrast when no gain and offset relate them, as between T1 and T2 weighting."""

import math
from collections.abc import Callable

import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

from ..geometry.grid import Grid, mesh
from ..geometry.reading import nearest

SAMPLE, LEAST_SAMPLE = 8000, 200
KNOTS = 12
FAR_BETTER, CLEARLY_BETTER = 0.5, 0.85
UNLIKE = 0.15  # the share of the target's variance that a straight line must leave
STIFFNESS = 1e-3


def in_contrast_of(
    source: Tensor, target: Tensor, mask: Tensor, grid: Grid, points: Callable[[tuple[int, ...]], Tensor], aligned: bool
) -> Tensor:
    """The source, remapped if a sample of voxels calls for it. `points` gives the map so far on any cells."""
    stride = math.ceil((float(mask.sum()) / SAMPLE) ** (1 / grid.dim))
    cells = tuple(max(1, n // stride) for n in grid.shape)
    here = grid.to_index(mesh(grid.cells(cells), source))
    inside = nearest(mask, here) > 0
    if inside.sum() < LEAST_SAMPLE:
        return source
    return _transfer(
        source, nearest(source, grid.to_index(points(cells)))[inside], nearest(target, here)[inside], aligned
    )


def _transfer(source: Tensor, seen: Tensor, wanted: Tensor, aligned: bool) -> Tensor:
    """`source` through the broken line that best takes the values `seen` in it to those `wanted` in the target.

    Misalignment also bends that line, but does not turn it back. So the source stays as it is unless the line is
    clearly better than a monotone one or, once the images are `aligned`, far better than a poor straight one.
    """
    seen, wanted = seen.double(), wanted.double()
    low, high = seen.quantile(seen.new_tensor([0.001, 0.999])).tolist()
    if not high > low:
        return source
    knots = torch.arange(KNOTS).to(seen)

    def place(values: Tensor) -> Tensor:
        return ((values - low) * ((KNOTS - 1) / (high - low))).clamp(0, KNOTS - 1)

    hats = (1 - (place(seen)[:, None] - knots).abs()).relu()
    bends = torch.eye(KNOTS).to(seen).diff(2, 0)
    heights = torch.linalg.solve(hats.mT @ hats + STIFFNESS * len(seen) / KNOTS * bends.mT @ bends, hats.mT @ wanted)
    left = (hats @ heights - wanted).var()
    straight = wanted.var() * (1 - torch.corrcoef(torch.stack([seen, wanted]))[0, 1] ** 2)
    support = hats.sum(0).cpu().numpy() + 1
    fits = (isotonic_regression(heights.cpu().numpy(), weights=support, increasing=up).x for up in (True, False))
    monotone = min(float((hats @ seen.new_tensor(fit.copy()) - wanted).var()) for fit in fits)
    bent = aligned and straight > UNLIKE * wanted.var() and left < FAR_BETTER * straight
    if not (bent or left < CLEARLY_BETTER * min(monotone, float(straight))):
        return source
    position, heights = place(source), heights.to(source)
    knot = position.long().clamp_max(KNOTS - 2)
    return torch.lerp(heights[knot], heights[knot + 1], position - knot)
