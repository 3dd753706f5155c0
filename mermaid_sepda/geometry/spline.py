"""Cubic B-spline interpolation with its own gradient, in any dimension."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import spline_filter1d
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import separable, spline_loop

MARGIN = 4
GATHERED_TAPS = 2**26
HAS_TRITON = find_spec("triton") is not None


@lru_cache(32)
def _prefilter(size: int, dtype: torch.dtype, device: torch.device) -> separable.Banded:
    """From samples to coefficients, with `MARGIN` more at each end, for a signal that goes on at its end values."""
    far = 16
    padded = np.eye(size)[np.clip(np.arange(-far, size + far), 0, size - 1)]
    matrix = spline_filter1d(padded, axis=0, mode="nearest")[far - MARGIN : size + far + MARGIN]
    return separable.Banded.of(matrix, dtype, device)


class Spline:
    """The cubic interpolant of one image `[*grid]`, or of a batch `[n, *grid]` when `dim` says so.

    Points are `[n, d, ...]`; with a batch, image i is read at points i. They are voxel indices, unless the voxels
    stand at `origin + index * step`. Outside the image the border values go on, as in SciPy's mode "nearest". Calls
    are differentiable in the points and the image.
    """

    frame: tuple[Sequence[float], Sequence[float]] | None = None

    def __init__(
        self, image: Tensor, dim: int | None = None, origin: Sequence[float] = (), step: Sequence[float] = ()
    ) -> None:
        shape = image.shape[-(dim or image.dim()) :]
        self.frame = (origin, step) if step else None
        matrices = [_prefilter(n, image.dtype, image.device) for n in shape]
        coefficients = separable.apply(matrices, image.reshape(-1, *shape))
        # The prefilter's tails decay into a zero background as denormals, which are slow to multiply.
        self.coefficients = coefficients
        torch.hardshrink(plain := coefficients.detach(), torch.finfo(image.dtype).tiny ** 0.5, out=plain)

    @classmethod
    def from_coefficients(cls, coefficients: Float[Tensor, "n *padded"]) -> "Spline":
        """Splines whose coefficients are known, with `MARGIN` more at each end of each axis."""
        spline = cls.__new__(cls)
        spline.coefficients = coefficients
        return spline

    def __call__(self, points: Float[Tensor, "n d ..."]) -> Float[Tensor, "n ..."]:
        if points.requires_grad and not self.coefficients.requires_grad:
            values: Tensor = _Lookup.apply(points, self)
            return values
        return self._read(points, sloped=False)[:, 0]

    def value_and_gradient(self, points: Float[Tensor, "n d ..."]) -> tuple[Tensor, Float[Tensor, "n d ..."]]:
        """The values, and their derivatives along each axis."""
        out = self._read(points, sloped=True)
        return out[:, 0], out[:, 1:]

    def _read(self, points: Tensor, sloped: bool) -> Tensor:
        flat = points.reshape(*points.shape[:2], -1)
        origin, step = self.frame or ([0.0] * flat.shape[1], [1.0] * flat.shape[1])
        traced = torch.is_grad_enabled() and (points.requires_grad or self.coefficients.requires_grad)
        if points.is_cpu and not traced:
            offsets = [MARGIN - x / h for x, h in zip(origin, step, strict=True)]
            out = spline_loop.read(self.coefficients.detach(), flat.detach(), [1 / h for h in step], offsets, sloped)
        elif self.frame is None:
            out = self._at_indices(flat, traced)
        else:
            first, gap = flat.new_tensor([[0.0, *origin], [1.0, *step]])[..., None]
            out = self._at_indices((flat - first[1:]) / gap[1:], traced) / gap
        return out.view(len(points), -1, *points.shape[2:])

    def _at_indices(self, points: Float[Tensor, "n d p"], traced: bool) -> Float[Tensor, "n 1+d p"]:
        if points.is_cuda and HAS_TRITON and not traced:
            from . import spline_gpu

            return spline_gpu.read(self.coefficients.detach(), points.detach(), MARGIN)
        chunk = max(1, GATHERED_TAPS // (len(points) * 4 ** points.shape[1]))
        return torch.cat([self._gather(part) for part in points.split(chunk, 2)], 2)

    def _gather(self, points: Float[Tensor, "n d p"]) -> Float[Tensor, "n 1+d p"]:
        table = self.coefficients
        index = (torch.arange(len(points), device=points.device) % len(table))[:, None]
        factors = []
        for x, size in zip(points.unbind(1), table.shape[1:], strict=True):
            held = (x + MARGIN).nan_to_num(1.0).clamp(1, size - 3)
            cell = held.detach().floor()
            weights, slopes = spline_loop.taps(held - cell, 1 / 6, 1 / 2)
            factors.append((weights, [slope * (held == x + MARGIN) for slope in slopes]))
            index = torch.stack([index * size + (cell.long() + tap - 1) for tap in range(4)])
        terms = [table.flatten()[index]]
        for weights, slopes in reversed(factors):
            w, dw = (torch.stack(f).view(4, *[1] * (terms[0].dim() - 3), *f[0].shape) for f in (weights, slopes))
            terms = [(terms[0] * w).sum(0), (terms[0] * dw).sum(0), *[(term * w).sum(0) for term in terms[1:]]]
        return torch.stack(terms, 1)


class _Lookup(torch.autograd.Function):
    """Backpropagates to the points through the spline's own gradient, which keeps no taps in memory."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, spline: Spline) -> Tensor:
        value, gradient = spline.value_and_gradient(points)
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream.unsqueeze(1), None
