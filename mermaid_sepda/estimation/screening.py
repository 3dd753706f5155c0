"""Looks a cohort over before it is registered: finds copies, stray files and large poses."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from ..registration.affine import Motion, identity
from .pose import LARGE, Poses, Thumbnails, centred
from .stack import ImageStack

SAME, NEARLY_SAME = 1e-5, 0.02
"""A copy differs by rounding: under the first in standard deviations, or the second of the usual nearest distance."""
SKETCH = 8
"""Random projections of each image. Two distinct ones then come 50 times too near by a chance of under 1 in 10^12."""
INTENSITY_KNOTS = 8
"""Of a change of contrast: about two for each of background, fluid, grey and white matter."""
SAMPLE = 48
"""Images from which the typical one is chosen. The mean of half of them has a twenty-fourth of one's variance."""
UNUSUAL, POOR = 2.5, 0.3
"""An image is looked at closely if its reference leaves this many times the usual share unexplained, or this share."""
SLIGHT = 0.01
"""Of an image's variance. Interpolation alone can leave this much, so it is never unusual."""
MASK_FLAT, FLATTER = 0.8, 0.3
"""A mask repeats its neighbour's value at over the first share of its voxels, and the typical scan at far fewer."""
UNLIKE = 0.3
"""Of the usual correlation inside the anatomy. The most extreme of 346 ageing brains keep more."""
FAR_BETTER = 0.6
"""A mirror image or a change of contrast is taken as the cause if it leaves under this share of the mismatch.
For an image that is still like its reference inside, a change of contrast must leave under the square of it."""
SCATTERED = 0.25
"""If more of the subjects have large poses, none of them is a fit reference, and all are aligned to their mean."""
UNDERSHOOT = 0.7
"""One linear step falls short of a large pose, so a pose of this share of `LARGE` is worked out in full."""
OUTLYING = 4.0
"""Times the median pose. Deformation alone gives one subject in 60,000 so large a rigid part."""


@dataclass(frozen=True)
class Screening:
    """`poses` are the identity where they are small. `strays` gives a reason for each, and `copies` its original."""

    poses: Poses
    strays: dict[int, str]
    copies: dict[int, int]

    @property
    def kept(self) -> list[int]:
        return [i for i in range(len(self.poses)) if i not in self.strays and i not in self.copies]


def screen(thumbnails: Thumbnails, motion: Motion, flatness: Callable[[int], float] | None) -> Screening:
    """Against the cohort's own typical image. `flatness` gives that of an image; without it none is a stray."""
    copies = find_copies(thumbnails.values)
    distinct = [i for i in range(len(thumbnails)) if i not in copies]
    poses = identity(thumbnails.level.grid.dim, thumbnails.values).repeat(len(thumbnails), 1, 1)
    own = thumbnails[distinct] if copies else thumbnails
    reference = typical(own)
    found, scattered = find_poses(own, reference, motion)
    for _ in range(2 * scattered):
        reference = typical(own.placed(found := centred(own.aligned(reference, motion, found), motion)))
    poses[distinct] = found
    strays = find_strays(own, reference, found, lambda i: flatness(distinct[i])) if flatness else {}
    return Screening(poses, {distinct[i]: reason for i, reason in strays.items()}, copies)


def typical(thumbnails: Thumbnails) -> Float[Tensor, "1 *points"]:
    """The mean of the images that are most like the medoid. Strays have no part in it, even if they are half."""
    some = thumbnails[np.unique(np.linspace(0, len(thumbnails) - 1, SAMPLE).round().astype(int)).tolist()]
    rows = torch.lerp(some.mean, some.values, some.weight).flatten(1)
    likeness = torch.corrcoef(rows).nan_to_num(0.0).view(len(rows), -1)
    nearest = likeness.topk(max(1, len(rows) // 2))
    whole = some.weight.flatten(1).mean(1)
    chosen = some[nearest.indices[(nearest.values.mean(1) * (whole >= whole.median())).argmax()]]
    total = chosen.weight.sum(0, keepdim=True)
    return torch.where(total > 0.1, chosen.mean, some.mean)


def find_copies(images: Float[Tensor, "n *points"]) -> dict[int, int]:
    """Each image that repeats an earlier one, whatever its gain and offset, and that one."""
    rows = images.flatten(1)
    directions = torch.from_numpy(np.random.default_rng(0).normal(size=(rows.shape[1], SKETCH))).to(rows)
    sketches = ((rows - rows[:1]) @ directions).cpu().numpy() / directions.numel() ** 0.5
    tree = KDTree(sketches)
    nearest = tree.query(sketches, 2)[0][:, 1]
    distinct = nearest[np.isfinite(nearest) & (nearest > SAME)]
    reach = max(SAME, NEARLY_SAME * float(np.quantile(distinct, 0.75)) if len(distinct) else 0.0)
    firsts = {int(i): min(tree.query_ball_point(sketches[i], reach)) for i in np.flatnonzero(nearest <= reach)}
    return {i: firsts.get(first, first) for i, first in firsts.items() if first < i}


def find_poses(
    thumbnails: Thumbnails, references: Tensor, motion: Motion, usual: float | None = None
) -> tuple[Poses, bool]:
    """Relative to one reference or to one each, and whether many are large. If few are, the rest are the identity.

    `usual` is the share of a typical image that the reference leaves unexplained, if these are not a whole cohort.
    """
    still = identity(thumbnails.level.grid.dim, references)
    if motion == "none":
        return still.expand(len(thumbnails), -1, -1), False
    anatomy, left = thumbnails.anatomy(references.mean(0, keepdim=True)), _unexplained(thumbnails, references)
    if len(references) == 1 and motion == "rigid":
        poses = thumbnails.first_order(references)
        doubtful = left > min(POOR, _unusual(usual or float(left.quantile(0.25))))
        if (doubtful := doubtful | (thumbnails.sizes(poses, anatomy) > UNDERSHOOT * LARGE)).any():
            poses[doubtful] = thumbnails[doubtful].aligned(references, motion)
    else:
        poses, doubtful = thumbnails.aligned(references, motion), torch.ones_like(left, dtype=torch.bool)
    sizes = thumbnails.sizes(poses, anatomy)
    scattered = motion == "affine" or (usual is None and bool((sizes > LARGE).double().mean() > SCATTERED))
    large = (sizes > max(LARGE, 0 if usual else OUTLYING * float(sizes.median()))) | scattered
    return torch.where((large & doubtful)[:, None, None], poses, still), scattered


def find_strays(
    thumbnails: Thumbnails,
    references: Tensor,
    poses: Poses,
    flatness: Callable[[int], float],
    usual: tuple[float, float] | None = None,
) -> dict[int, str]:
    """Images that are no deformed copy of their reference, and why. `usual` is what `resemblance` typically gives."""
    left, inside = resemblance(thumbnails, references, poses)
    usual_left, usual_inside = usual or (float(left.quantile(0.25)), float(inside.quantile(0.75)))
    least_inside, strays = UNLIKE * usual_inside if usual_inside > UNLIKE else -1.0, {}
    doubtful = ((left > _unusual(usual_left)) | (inside < least_inside)).nonzero().flatten()
    for some in doubtful.split(SAMPLE) if len(doubtful) else ():
        # Each is judged at its best placing, or a shift would pass for a mirroring and a size for a contrast.
        own, theirs = thumbnails[some], references[some] if len(references) > 1 else references
        placings = poses[some], _fitted(own, theirs)
        lefts, insides = (torch.stack(x) for x in zip(*[resemblance(own, theirs, x) for x in placings], strict=True))
        placed, least, unlike = [own.placed(x) for x in placings], lefts.amin(0), insides.amax(0) < least_inside
        odd, most = (least > _unusual(usual_left)) | unlike, (FAR_BETTER * least).clamp_max(_unusual(2 * usual_left))
        mirrored = odd & _mirrored(own, theirs, most) if odd.any() else odd
        for j, i in enumerate(some.tolist()):
            remapped = min(_remapped(x[[j]], theirs[[j % len(theirs)]]) for x in placed)
            if flatness(i) > MASK_FLAT > flatness(int(inside.argmax())) + FLATTER:
                strays[i] = "it is a mask or a label image"
            elif mirrored[j]:
                strays[i] = "it is upside down or mirrored"
            elif odd[j] and remapped < FAR_BETTER ** (1 if unlike[j] else 2) * least[j]:
                strays[i] = "it has another contrast"
            elif unlike[j]:
                strays[i] = "it has another contrast" if inside[i] < -UNLIKE else "it does not show the same anatomy"
    return strays


def resemblance(thumbnails: Thumbnails, references: Tensor, poses: Poses) -> tuple[Tensor, Tensor]:
    """The share of each placed image that its reference leaves unexplained, and their correlation in the anatomy."""
    still = torch.equal(poses, identity(thumbnails.level.grid.dim, poses).expand_as(poses))
    placed = thumbnails if still else thumbnails.placed(poses)
    interior = thumbnails.anatomy(references.mean(0, keepdim=True), eroded=3)
    return _unexplained(placed, references), placed.correlations(references, interior)


def flatness(stack: ImageStack, index: int) -> float:
    """The share of an image's voxels above its least value that equal their neighbour exactly."""
    image = stack.raw([index])[0]
    counted = image[1:] > image.nan_to_num(torch.inf).min()
    return float(((image[1:] == image[:-1]) & counted).sum() / counted.sum().clamp_min(1))


def _unusual(usual: float) -> float:
    return UNUSUAL * usual + SLIGHT


def _unexplained(thumbnails: Thumbnails, references: Tensor) -> Tensor:
    return 1 - thumbnails.correlations(references).clamp(0, 1).square()


def _fitted(thumbnails: Thumbnails, reference: Tensor) -> Poses:
    return thumbnails.aligned(reference, "affine", thumbnails.aligned(reference, "rigid"))


def _mirrored(thumbnails: Thumbnails, references: Tensor, most: Float[Tensor, " n"]) -> Tensor:
    """Whether any mirror image of each, once it is aligned, leaves less than `most` unexplained."""
    axes = range(1, thumbnails.values.dim())
    flips = list(chain.from_iterable(combinations(axes, count) for count in axes))
    parts = (torch.cat([x.flip(flip) for flip in flips]) for x in (thumbnails.values, thumbnails.weight))
    mirrors, theirs = (
        Thumbnails(thumbnails.level, *parts),
        torch.cat([references] * (len(flips) if len(references) > 1 else 1)),
    )
    return _unexplained(mirrors.placed(_fitted(mirrors, theirs)), theirs).view(len(flips), -1).amin(0) < most


def _remapped(one: Thumbnails, reference: Tensor) -> float:
    """What is left unexplained of an image by the best broken line through the reference's intensities."""
    values, knots = reference.flatten(), torch.arange(INTENSITY_KNOTS).to(reference)
    hats = (1 - ((values - values.min()) / (values.max() - values.min()) * knots[-1] - knots[:, None]).abs()).relu()
    weighted = hats * one.weight.flatten()
    heights = torch.linalg.solve(weighted @ hats.T + 1e-3 * torch.diag(knots**0), weighted @ one.values.flatten())
    return float(_unexplained(one, (heights @ hats).view_as(reference)))
