"""What the images say about their displacements, in a form that any noise model can be fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from .prior import Prior

FAINTEST_SIGNAL = 0.5
"""A direction is kept if its variance under the prior is this many times its noise, or near the best one's."""
FAINTEST_SHARE = 0.01


@dataclass(frozen=True)
class Evidence:
    """Subjects who share a reference and an interval. With displacement coefficients a, in float64,

        readings = projection @ a + standard normal noise,

    and `strengths` are the eigenvalues of the Hessian that belong to the rows of `projection`.
    """

    subjects: list[int]
    time: float
    readings: Float[Tensor, "n r"]
    projection: Float[Tensor, "r k"]
    strengths: Float[Tensor, " r"]

    @property
    def evenness(self) -> Float[Tensor, " r"]:
        """Factors for the readings under which all well-determined directions count alike, as lengths."""
        return (self.strengths + self.strengths.median()).rsqrt()

    def subset(self, chosen: set[int]) -> "Evidence":
        rows = [row for row, subject in enumerate(self.subjects) if subject in chosen]
        return replace(self, subjects=[self.subjects[row] for row in rows], readings=self.readings[rows])

    def project(self, coefficients: Float[Tensor, "k m"]) -> Float[Tensor, "r m"]:
        return (self.projection @ coefficients.to(self.projection)).double()


def split(groups: Sequence[Evidence]) -> tuple[list[Evidence], list[Evidence]]:
    """The subjects to fit on, and every third subject, who is held out."""
    everyone = {subject for group in groups for subject in group.subjects}
    held_out = set(sorted(everyone)[1::3])
    return [group.subset(everyone - held_out) for group in groups], [group.subset(held_out) for group in groups]


def weigh(information: Tensor, prior: Prior, moves: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Takes a prior's pull out of the most probable displacements, and keeps the directions that the images show.

    `information` is the Hessian `[k, k]` of the negative log likelihood. `moves` are the most probable coefficients
    `[n, k]`, and `pulls` the gradients of the negative log prior there. Returns the tensors of an `Evidence`.
    """
    strengths, directions = (x.double() for x in torch.linalg.eigh(information.float()))
    signal = strengths * prior.variance_along(directions)
    kept = (signal > FAINTEST_SIGNAL) | (signal > FAINTEST_SHARE * signal.max())
    kept &= strengths > 1e-6 * strengths.max()
    strengths, directions = strengths[kept], directions[:, kept]
    root = strengths.sqrt()
    readings = moves @ directions * root + pulls @ directions / root
    return readings, (directions * root).T.float().contiguous(), strengths
