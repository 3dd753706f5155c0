"""What the images say about their displacements, in a form that any noise model can be fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from .reference import Hessian

FAINTEST_SIGNAL, FAINTEST_SHARE = 0.5, 0.01
"""A direction is kept if its variance under the prior is this many times its noise, or this share of the best one's.
One that is dropped holds under a ninth of a clear one's information about a variance."""


@dataclass(frozen=True)
class Observations:
    """Whitened observations of subjects who share a reference and an interval. With coefficients a, in float64,

        values = projection @ a + standard normal noise,

    and `eigenvalues` are those of the Hessian that belong to the rows of `projection`.
    """

    subjects: list[int]
    time: float
    values: Float[Tensor, "n r"]
    projection: Float[Tensor, "r k"]
    eigenvalues: Float[Tensor, " r"]

    @property
    def evenness(self) -> Float[Tensor, " r"]:
        """Factors for the values under which all well-determined directions count alike, as lengths."""
        return (self.eigenvalues + self.eigenvalues.median()).rsqrt()

    def subset(self, chosen: set[int]) -> "Observations":
        rows = [row for row, subject in enumerate(self.subjects) if subject in chosen]
        return replace(self, subjects=[self.subjects[row] for row in rows], values=self.values[rows])

    def project(self, coefficients: Float[Tensor, "k m"]) -> Float[Tensor, "r m"]:
        return (self.projection @ coefficients.to(self.projection)).double()

    def shifted(self, coefficients: Float[Tensor, "#n k"]) -> "Observations":
        """As if the subjects had moved by this much more."""
        return replace(self, values=self.values + self.project(coefficients.T).T)


def held_out(count: int) -> list[int]:
    """Every third subject. They judge what the others have shaped."""
    return list(range(1, count, 3))


def split(groups: Sequence[Observations]) -> tuple[list[Observations], list[Observations]]:
    """The subjects to fit on, and those held out."""
    everyone = {subject for group in groups for subject in group.subjects}
    judges = set(held_out(max(everyone) + 1))
    return [group.subset(everyone - judges) for group in groups], [group.subset(judges) for group in groups]


def whitened(
    hessian: Hessian, reference: int, unknowns: Float[Tensor, "n size"], mean: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors of `Observations`, from the most probable `unknowns` under a prior of this `mean` and `spread`.

    The shading is integrated out, the prior's shrinkage is undone, and only directions that the images show are kept.
    """
    scale, prior, full = hessian.reference.scale, hessian.prior, hessian.information[0][reference]
    k = scale.transform.size
    shading = full[k:, k:] + torch.diag(scale.shading.precision)
    information = full[:k, :k] - full[:k, k:] @ torch.linalg.solve(shading, full[k:, :k])
    eigenvalues, directions = (x.double() for x in torch.linalg.eigh(information.float()))
    signal = eigenvalues * prior.variance_along(directions)
    kept = (signal > FAINTEST_SIGNAL) | (signal > FAINTEST_SHARE * signal.max())
    kept &= eigenvalues > 1e-6 * eigenvalues.max()
    eigenvalues, directions, moves = eigenvalues[kept], directions[:, kept], unknowns[:, :k].double()
    root, gradients = eigenvalues.sqrt(), prior.precision(moves - mean) / spread
    values = moves @ directions * root + gradients @ directions / root
    return values, (directions * root).T.float().contiguous() * scale.damping, eigenvalues
