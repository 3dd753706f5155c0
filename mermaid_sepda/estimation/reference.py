"""What subjects are registered to, and the Gauss-Newton Hessian that they share, taken with no displacement.

Sharing it is why a cohort is registered in batches: one factorisation preconditions every subject.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..geometry import separable
from ..registration.likelihood import Comparison, Likelihood
from ..registration.prior import LowRankPrior
from ..registration.problem import Images, Problem
from ..solvers.cholesky import BlockCholesky, Downdated
from .space import Scale

DAMPING = 0.01
"""Of the mean information, assumed everywhere. A subject may show edges where the references have none."""
LEAK = 0.1
"""Of the information within a gap between knots, which a stiffened Hessian adds along every axis."""
WIDENING = 16
"""For a mean as large as a subject's own variation, the bias that is left is then an eighth of its standard error."""


class Reference:
    """One standardised image `[1, *grid]` for all subjects, or one for each, as a scale sees it."""

    def __init__(self, scale: Scale, images: Float[Tensor, "g *grid"]) -> None:
        self.scale, self.count = scale, len(images)
        self.spline = scale.level.spline(images, at_voxels=True)
        dark = self.spline(self.positions).amin(tuple(range(1, images.dim())), keepdim=True)
        self.dark, self.spline.coefficients = dark, self.spline.coefficients - dark

    @property
    def positions(self) -> Float[Tensor, "g d *points"]:
        positions = self.scale.transform.positions
        return positions.expand(self.count, *positions.shape)

    def images(self, targets: Tensor, weight: Tensor) -> Images:
        """Beside observed subjects. Both have the reference's dark level taken off, as the shading needs."""
        return Images(self.scale.level, self.spline, targets - self.dark, weight)


@dataclass(frozen=True, eq=False)
class Hessian:
    """Of the likelihood and the prior, for subjects with the point weights `weight` and `spread` times the prior.

    It is dense in the unknowns `index`: the longest waves along each axis, and the shading. With several references and
    one `spread`, it is their mean.
    """

    reference: Reference
    likelihood: Likelihood
    prior: LowRankPrior
    weight: Float[Tensor, "#g *points"]
    spread: Float[Tensor, " g"]
    stiff: bool = False

    @cached_property
    def stiffened(self) -> "Hessian":
        """A better preconditioner of flows, which bring edges to where the reference has none at rest."""
        return replace(self, stiff=True) if self.reference.scale.transform.flows else self

    def problem(self, targets: Tensor, weight: Tensor, mean: Tensor, spread: Float[Tensor, " n"]) -> Problem:
        scale, images = self.reference.scale, self.reference.images(targets, weight)
        return Problem(
            images, scale.transform, self.likelihood, self.prior, mean, spread[:, None].to(mean), scale.shading
        )

    @cached_property
    def index(self) -> Int[Tensor, " m"]:
        scale = self.reference.scale
        every = torch.arange(scale.size, device=self.weight.device)
        moving = every[: scale.transform.size].view(scale.level.grid.dim, -1)
        return torch.cat([moving[:, : scale.dense].flatten(), every[scale.transform.size :]])

    @cached_property
    def _at_rest(self) -> tuple[Comparison, Tensor]:
        """The reference compared with itself, and the likelihood's weights there."""
        reference = self.reference
        values, slopes = reference.spline.value_and_gradient(reference.positions)
        at = Comparison(reference.scale.level, values, slopes, values, self.weight)
        return at, self.likelihood(at).weights

    @property
    def slopes(self) -> Float[Tensor, "g d *points"]:
        """The derivative of the standardised residual in the displacement."""
        return self._at_rest[0].slopes * self._at_rest[1].sqrt()[:, None]

    @cached_property
    def information(self) -> tuple[Float[Tensor, "g m m"], Float[Tensor, " size"]]:
        """The likelihood's part in float64: dense, and the diagonal of the velocity's."""
        scale, (at, weights) = self.reference.scale, self._at_rest
        values, weights, basis = at.warped, weights.double(), scale.transform.basis
        rows = basis.rows[:, : scale.dense]
        moving = [m[:, : top + 1].double() for m, top in zip(scale.transform.matrices, rows.max(1), strict=True)]
        gain = [m.double() for m in scale.shading.matrices]
        channels = [(slope, moving, rows) for slope in at.slopes.double().unbind(1)]
        channels.append((values.double(), gain, scale.shading.basis.rows))
        channels.append((torch.ones_like(channels[0][0]), [torch.ones_like(m[:, :1]) for m in gain], rows[:, :1]))
        edges = np.cumsum([0, *[rows.shape[1] for *_, rows in channels]])
        dense = weights.new_empty(len(self.spread), edges[-1], edges[-1])
        for i, (f, left, down) in enumerate(channels):
            for j, (g, right, across) in enumerate(channels[: i + 1]):
                products = (f * g * weights).unflatten(0, (len(dense), -1)).mean(1)
                if self.stiff and i == j < basis.grid.dim:
                    products += self._nearby
                block = separable.gram(products, left, right, down, across)
                dense[:, edges[i] : edges[i + 1], edges[j] : edges[j + 1]] = block
                dense[:, edges[j] : edges[j + 1], edges[i] : edges[i + 1]] = block.mT
        squares = self.slopes.square().mean(0)
        return dense, basis.adjoint(squares, [m.square() for m in scale.transform.matrices]).flatten().double()

    @cached_property
    def _nearby(self) -> Float[Tensor, "*points"]:
        """`LEAK` of the local mean of the information, along any axis."""
        scale = self.reference.scale
        widths = [scale.transform.basis.pitch / h for h in scale.level.step]
        return LEAK * separable.blurred(self.slopes.square().mean((0, 1)), widths)

    @cached_property
    def factor(self) -> BlockCholesky | Downdated:
        scale, (dense, diagonal) = self.reference.scale, self.information
        k, like, shading = len(self.index) - scale.shading.size, self.weight, scale.shading.precision
        hessian = dense.clone()
        hessian.diagonal(dim1=1, dim2=2)[:, k:] += shading
        if len(self.index) == scale.size:
            hessian[:, :k, :k] += self.prior.precision_block(self.index[:k]) / self.spread[:, None, None]
            return BlockCholesky(hessian, like)
        # The prior's fields reach past the dense block. Cut off there, they would be far too stiff.
        spread = self.spread.mean()
        stationary, relief = 1 / (self.prior.variances * spread), self.prior.relief / spread.sqrt()
        hessian.diagonal(dim1=1, dim2=2)[:, :k] += stationary[self.index[:k]]
        block = BlockCholesky(hessian, hessian, self.index, torch.cat([diagonal + stationary, shading]))
        return Downdated(block, torch.nn.functional.pad(relief, (0, len(shading))), like)

    def apply_information(self, rows: Float[Tensor, "g*n size"]) -> Float[Tensor, "g*n size"]:
        dense, diagonal = self.information
        product = rows * torch.nn.functional.pad(diagonal, (0, rows.shape[1] - len(diagonal))).to(rows)
        block = rows[:, self.index].view(len(dense), -1, len(self.index)).double() @ dense
        return product.index_copy_(1, self.index, block.flatten(0, 1).to(rows))

    def recovered(self, moves: Float[Tensor, "n moving"]) -> Float[Tensor, "n moving"]:
        """What registration would recover of these velocities without noise, as a mean over the references."""
        count, size = len(self.spread), moves.shape[1]
        rows = torch.nn.functional.pad(moves, (0, self.reference.scale.size - size)).repeat(count, 1).to(self.weight)
        return self.factor.solve(self.apply_information(rows))[:, :size].unflatten(0, (count, -1)).mean(0)

    def shrinkage(self, moves: Float[Tensor, "n moving"], count: int) -> Float[Tensor, "n moving"]:
        """What most probable velocities would gain, to first order, under a prior w = `WIDENING` `count` as wide:

            (H + P / w)^-1 (H + P) v - v.

        The prior that suits one subject would bias the mean of `count` of them towards zero.
        """
        size, times, floor = moves.shape[1], WIDENING * count, DAMPING * self.information[1].mean()
        prior = LowRankPrior(1 / (1 / (times * self.prior.variances) + floor), self.prior.factors * times**0.5)
        gradients = torch.nn.functional.pad(self.prior.precision(moves), (0, self.reference.scale.size - size))
        return (1 - 1 / times) * replace(self, prior=prior).factor.solve(gradients)[:, :size]

    def draws(self, count: int) -> Float[Tensor, "g*count size"]:
        """From a subject's posterior, less its mean. They are the same at every call."""
        size = self.reference.scale.size + (len(self.factor.extra) if isinstance(self.factor, Downdated) else 0)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.spread) * count, size))
        return self.factor.draws(torch.from_numpy(signs).to(self.weight))

    @cached_property
    def degrees(self) -> float:
        """The effective degrees of freedom of one registration, roughly."""
        draws = self.draws(2)
        return float((self.apply_information(draws) * draws).sum(1).mean())
