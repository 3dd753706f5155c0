"""Blank parts of an image that are missing data, as after stripping a skull or cutting off a field of view.

The edge of such a part is as strong as a true outline, and a coarse fit draws it onto the other image's outline. So
where one image shows clearly less anatomy than the other, the pair is also aligned by the interior alone.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from scipy import ndimage
from torch import Tensor

from .pair import Pair, anatomy

SMALLER = 0.9
"""Of the other image's anatomy. Two contrasts of one head differ by 5%, and a brain is 70% of its head or less."""
LEAST_KEPT = 0.03
"""Of the image. Less is a thin shape whose outline is all that it has, or too little for the coarsest level."""
FLAT = 0.01
"""Of the image's standard deviation. An interior that varies less, as a mask's does, has nothing to align."""
RIM = 2
"""In voxels. `foreground` reaches one past an edge, and the next holds part of it."""


@dataclass(frozen=True)
class Blank:
    """`masked` is the pair without the blank. `excess` is the size of the source's anatomy over the target's."""

    masked: Pair
    excess: float

    @classmethod
    def of(cls, pair: Pair) -> Self | None:
        """Of the image that shows less, or None if both show about as much."""
        excess = len(pair.tissue[0]) / len(pair.tissue[1])
        if SMALLER < excess < 1 / SMALLER:
            return None
        side = "source" if excess < 1 else "target"
        kept = torch.from_numpy(ndimage.minimum_filter(anatomy(getattr(pair, side)), 2 * RIM + 1)).to(pair.source)
        if (given := getattr(pair, f"{side}_mask")) is not None:
            kept *= given
        masked = replace(pair, source_mask=kept) if excess < 1 else replace(pair, target_mask=kept)
        shows = kept.mean() > LEAST_KEPT and getattr(pair, side)[kept > 0].std() > FLAT
        return cls(masked, float(excess)) if shows else None

    def remains(self, matrix: Float[Tensor, "1 d+1 d+1"]) -> bool:
        """Whether the same image still shows clearly less under this alignment, so that its size is not the cause."""
        excess = self.excess / float(torch.linalg.det(matrix))
        return excess < SMALLER if self.excess < 1 else excess > 1 / SMALLER
