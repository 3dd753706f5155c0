"""Tests of a local change, given what the rest of the anatomy does.

For a velocity v with covariance C, the most powerful test of an added pattern d is d^T C^-1 v. It discounts whatever
normal variation explains. The patterns are dilations and shifts of a few widths, about each knot.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..estimation.atlas import Atlas
from ..estimation.covariance import MOST_SUBJECTS, Sample
from ..estimation.groupwise import evenly
from ..estimation.hyperprior import Hyperprior
from ..estimation.pose import pose_fields
from ..geometry import separable
from ..registration.prior import LowRankPrior

WIDTHS = (1.8, 2.7)
"""Of the patterns, in gaps between knots. A change between two of them keeps over nine tenths of its z."""
RANK = 3
"""Components of C that span the whole anatomy. The rest are localised."""
FINENESS = 1.6
"""Of the windows of C. A test needs the ties between near neighbours, which small windows estimate best."""
STATIONARY = 0.8
"""The share of the subjects' mean spectrum that is added to C, for what no subject happened to show."""
FLOOR = 1e-3
"""Of the largest variance in that spectrum. Weaker waves show where a registration stopped, and not the anatomy."""


@dataclass(frozen=True, eq=False)
class LocalTests:
    atlas: Atlas

    def precision(self, residuals: Float[Tensor, "n size"]) -> LowRankPrior:
        """C, from velocities of mean zero. It gives the pose so wide a variance that it has no part in any test."""
        basis, residuals = self.atlas.basis, residuals[evenly(range(len(residuals)), MOST_SUBJECTS)]
        subjects = basis.vectors(residuals, basis.at_knots) / len(residuals) ** 0.5
        sample = Sample(subjects, subjects[:0], self.atlas.metric, FINENESS)
        fields = basis.adjoint(torch.cat(sample.fields(sample.threshold(RANK))), basis.at_knots).flatten(1)
        shells = Hyperprior.of(basis).shells
        spectrum = (shells @ residuals.double().square().mean(0) / shells.sum(1)) @ shells
        pose = pose_fields(basis, self.atlas.motion)
        return LowRankPrior(STATIONARY * spectrum + FLOOR * spectrum.max() + 1e-20, torch.cat([fields, pose]).double())

    def dilations(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n widths *knots"]:
        """The products of each row with each dilation. They are positive where a subject is the larger."""
        fields = self.atlas.basis.vectors(rows, self.atlas.basis.at_knots).unbind(1)
        each = [
            sum(separable.apply([*bells[:i], slopes[i], *bells[i + 1 :]], field) for i, field in enumerate(fields))
            for bells, slopes in self._patterns
        ]
        return torch.stack(each, 1)  # type: ignore[arg-type]

    def shifts(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n widths*d *knots"]:
        fields = self.atlas.basis.vectors(rows, self.atlas.basis.at_knots)
        return torch.cat([separable.apply(bells, fields) for bells, _ in self._patterns], 1)

    def pooled(self, squares: Float[Tensor, "... knots"]) -> Tensor:
        """Local means, which steady a variance that few subjects give."""
        return separable.blurred(squares, [1.0] * self.atlas.grid.dim)

    @cached_property
    def _patterns(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For each width and axis: a Gaussian about each knot, and the same times the way back to that knot."""
        basis = self.atlas.basis
        offsets = [(x[:, None] - x) / basis.pitch for x in basis.lattice(basis.knots)]
        bells = [[np.exp(-((x / width) ** 2) / 2) for x in offsets] for width in WIDTHS]
        slopes = [[x * bell for x, bell in zip(offsets, own, strict=True)] for own in bells]
        return [
            (separable.tensors(b, basis.like), separable.tensors(s, basis.like))
            for b, s in zip(bells, slopes, strict=True)
        ]


def corrected(statistics: Tensor, null: Float[Tensor, " m"]) -> Tensor:
    """The chance that the largest statistic of all is at least this large, given m draws of it under the null.

    Past the largest draw the tail goes on as an exponential, at the rate of the top fifth.
    """
    ordered = null.sort().values
    reached = len(null) - torch.searchsorted(ordered, statistics.to(ordered).contiguous())
    top = ordered[-max(3, len(null) // 5) :]
    beyond = (statistics - ordered[-1]).clamp_min(0) / (top[1:].mean() - top[0]).clamp_min(1e-6)
    return ((reached + 1) / (len(null) + 1) * (-beyond).exp()).clamp_min(1e-12)
