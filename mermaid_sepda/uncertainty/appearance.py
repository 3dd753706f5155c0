"""Sharpens label probabilities by what the labels look like (atlas-based segmentation: Van Leemput et al., 1999).

Where the model's own error dominates, draws of the map have not used the images. There the share of the draws is the
prior of a label, and is multiplied by the chance of the target's intensity under that label.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..geometry import separable

BINS, RANGE, PARZEN = 48, 4.0, 1.5
"""Of each label's histogram: over this many standard deviations either way, and blurred by this many bins."""
POWER = 0.5
"""Of the chance, since the fit has used the same intensities once already."""
STRAYS = 0.05
"""The share of each law that is uniform, for tissue that the source's label does not show."""
BLUR = 0.6
"""In voxels. It averages the noise of neighbours, as the labeller's eye does."""


def weighed(
    votes: Float[Tensor, "labels *grid"], index: Int[Tensor, "*grid"], example: Tensor, target: Tensor, share: Tensor
) -> Float[Tensor, "labels *grid"]:
    """The label of number `index` has the intensities of `example`. `share` of each voxel's `votes` is renewed."""
    seen, asked = (((x / RANGE + 1) * (BINS / 2)).clamp_(0, BINS - 1).long() for x in (example, target))
    counts = votes.new_zeros(len(votes) * BINS).index_add_(
        0, (index * BINS + seen).flatten(), torch.ones_like(example).flatten()
    )
    laws = separable.blurred(counts.view(-1, BINS), [PARZEN])
    laws = (laws / laws.sum(1, keepdim=True).clamp_min(1e-6) + STRAYS / BINS) ** POWER
    before, total = votes.sum(0), torch.full_like(share, 1e-30)
    for vote, law in zip(votes, laws, strict=True):
        total.addcmul_(vote, law[asked])
    total /= before.clamp_min(1e-30)
    for vote, law in zip(votes, laws, strict=True):
        vote.lerp_(separable.blurred(vote * law[asked] / total, [BLUR] * target.dim()), share)
    return votes.mul_(before / votes.sum(0).clamp_min(1e-30))
