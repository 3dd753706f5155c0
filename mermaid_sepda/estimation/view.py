"""One level of the image pyramid, and the image model on it.

A subject is its reference, moved by a smooth displacement, under a smooth gain and a constant offset:

    image(x) = (1 + gain(x)) (reference(x + displacement(x)) - floor) + floor + offset + noise.

A subject's parameters are the displacement's coefficients axis by axis, then the gain's, then the offset.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import mesh
from ..geometry.spline import Spline
from .basis import Basis, gram
from .residuals import Residuals

BLUR = 0.5
"""In strides."""
OVERLAP = 1.8
"""Blurring makes neighbouring points share their noise, over this many widths along each axis."""
GAIN_KNOTS = {2: 6, 3: 4}


class View:
    """Every `strides`-th voxel of the basis's box, after a blur of `softness` times the usual."""

    def __init__(self, basis: Basis, strides: Sequence[int], mask: Tensor | None, softness: float = 1.0) -> None:
        grid, like = basis.grid, basis.like
        self.basis, self.grid, self.strides = basis, grid, tuple(strides)
        voxels = [
            np.arange(low + (high - low) % s // 2, high + 1.0, s)
            for (low, high), s in zip(basis.box, strides, strict=True)
        ]
        axes = [x * h for x, h in zip(voxels, grid.step, strict=True)]
        self.axes, self.points = axes, mesh(voxels, like)
        widths = [softness * BLUR * max(s, 1.15) for s in strides]
        blurs = separable.blurs(grid.shape, widths)
        self.blurs = separable.tensors(blurs, like)
        self.reducers = separable.tensors([m[x.astype(int)] for m, x in zip(blurs, voxels, strict=True)], like)
        damping = np.exp(-((np.multiply(widths, grid.step) ** 2) @ basis.waves**2) / 2)
        self.damping = torch.from_numpy(np.tile(damping, grid.dim)).float().to(like.device)
        """Blurring the images blurs the displacement that they show: this is what is left of each coefficient."""
        self.mask = mask
        self.coverage = None if mask is None else separable.apply(self.reducers, mask)
        shared = math.prod(OVERLAP * width / stride for width, stride in zip(widths, strides, strict=True))
        self.weight = (like.new_ones(self.points.shape[1:]) if self.coverage is None else self.coverage**8) / shared
        self.gain = Basis(grid, basis.box, [GAIN_KNOTS[grid.dim]] * grid.dim, like)
        self.at, self.gain_at = basis.at(axes), self.gain.at(axes)
        self.step = like.new_tensor(grid.step)[:, None]
        self.moving = grid.dim * len(basis)
        self.size = self.moving + len(self.gain) + 1

    def observe(self, images: Float[Tensor, "n *grid"]) -> Float[Tensor, "n *points"]:
        """The images at the view's points. Nothing outside the mask reaches them."""
        if self.mask is None or self.coverage is None:
            return separable.apply(self.reducers, images)
        return separable.apply(self.reducers, images * self.mask) / self.coverage.clamp_min(1e-3)

    def displacement(self, parameters: Float[Tensor, "n size"]) -> Float[Tensor, "n d *points"]:
        """In voxels."""
        coefficients = parameters[:, : self.moving].unflatten(1, (self.grid.dim, -1))
        return self.basis.evaluate(coefficients / self.step, self.at)


@dataclass(frozen=True)
class Comparison:
    """The model less the `observed` images, the moved reference with its slopes, and the gain."""

    observed: Float[Tensor, "n *points"]
    residual: Float[Tensor, "n *points"]
    value: Float[Tensor, "n *points"]
    slope: Float[Tensor, "n d *points"]
    gain: Float[Tensor, "n *points"]

    @cached_property
    def leverage(self) -> Float[Tensor, "n *points"]:
        """The squared derivative of the residual in the displacement."""
        return self.slope.square().sum(1).mul_(self.gain).mul_(self.gain)


class Reference:
    """One reference image for all subjects, or one for each, as a view sees it."""

    def __init__(self, view: View, images: Float[Tensor, "g *grid"]) -> None:
        self.view, dim = view, view.grid.dim
        blurred = separable.apply(view.blurs, images)
        self.floor = blurred.amin(tuple(range(1, dim + 1)), keepdim=True)
        self.spline = Spline(blurred - self.floor, dim)
        self.value, self.slope = self.spline.value_and_gradient(view.points.expand(len(images), *view.points.shape))

    def compare(self, parameters: Tensor, observed: Tensor) -> Comparison:
        view = self.view
        value, slope = self.spline.value_and_gradient(view.displacement(parameters).add_(view.points))
        gain = view.gain.evaluate(parameters[:, view.moving : -1], view.gain_at).add_(1)
        offset = parameters[:, -1].view(-1, *[1] * view.grid.dim) + self.floor
        return Comparison(observed, (offset - observed).addcmul_(gain, value), value, slope, gain)

    def misfit(self, at: Comparison, noise: Residuals) -> tuple[Tensor, Float[Tensor, "n size"]]:
        """Each image's negative log likelihood, and its gradient."""
        view = self.view
        loss, weighted = noise.loss(at.residual)
        gain, offset = view.gain.adjoint(at.value * weighted, view.gain_at), weighted.flatten(1).sum(1, keepdim=True)
        moving = view.basis.adjoint(at.slope * weighted.mul_(at.gain)[:, None], view.at).div_(view.step)
        return loss, torch.cat([moving.flatten(1), gain, offset], 1)

    def information(self, noise: Residuals) -> Float[Tensor, "g size size"]:
        """The Gauss-Newton Hessian of `misfit` with no displacement, in float64."""
        view = self.view
        moving, gain = ([m.double() for m in at] for at in (view.at, view.gain_at))
        slopes = view.grid.to_index(self.slope.double()).unbind(1)
        channels = [(slope, view.basis.kept, moving) for slope in slopes]
        channels.append((self.value.double(), view.gain.kept, gain))
        channels.append((torch.ones_like(slopes[0]), view.gain.kept[:1], [torch.ones_like(m[:, :1]) for m in gain]))
        precision = noise.precision
        edges = np.cumsum([0, *[len(kept) for _, kept, _ in channels]])
        matrix = slopes[0].new_empty(len(self.value), view.size, view.size)
        for i, (f, left, at_left) in enumerate(channels):
            for j, (g, right, at_right) in enumerate(channels[: i + 1]):
                block = gram(f * g * precision, at_left, at_right).index_select(1, left).index_select(2, right)
                matrix[:, edges[i] : edges[i + 1], edges[j] : edges[j + 1]] = block
                matrix[:, edges[j] : edges[j + 1], edges[i] : edges[i + 1]] = block.mT
        return matrix
