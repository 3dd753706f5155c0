"""The prior-preconditioned Gauss-Newton Hessian of the mismatch, H = J^T W J, as a product with batches.

J takes a change in the whitened unknowns to the change in the map, and W is the outer product of the standardised
residual's slopes. Changes of the map are smooth, so W is gathered once onto a coarse quadrature grid, by the transpose
of spline interpolation, and a product costs the same for any size of image: one tangent of the flow and its adjoint.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from ..geometry.kernel import GaussianKernel
from ..parallel import in_order
from ..registration.stage import Stage

BATCH_NODES, BATCH_NODES_ACCELERATOR = 70_000, 4_000_000
"""Of a batch of products: what a processor's cache holds, and what keeps a GPU busy."""


class Hessian:
    """At `stage`. Vectors are rows `[n, size]` of whitened unknowns; fields lie on the quadrature `cells`.

    `slopes` are the derivatives of the standardised residual in the map, if they are not to be the stage's own.
    Only the first `count` modes are used, if that is given.
    """

    def __init__(
        self, stage: Stage, slopes: Float[Tensor, "d *points"] | None = None, count: int | None = None
    ) -> None:
        self.slopes = stage.state.slopes[0] if slopes is None else slopes
        level, self.whitening = stage.images.level, stage.state.misfit.whitening
        self.stage = stage = stage if count is None else stage.with_modes(count)
        deformation = stage.deformation.unrefined(stage.unknowns)
        self.size, self.cells = deformation.size, deformation.quadrature(level.shape)
        self.band = Band(level.grid, self.cells, GaussianKernel(), stage.unknowns)
        self.to_points = self.band.reader(level.axes)
        self._shot = deformation.at(self.band.axes)(stage.unknowns)
        nodes = BATCH_NODES if stage.unknowns.is_cpu else BATCH_NODES_ACCELERATOR
        self._batch = max(1, nodes // math.prod(deformation.nodes))

    def __matmul__(self, vectors: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        batches = vectors.split(self._batch)
        return torch.cat(list(in_order(self._product, zip(batches), len(batches), vectors)))

    def fields(self, vectors: Float[Tensor, "n size"]) -> Iterator[Float[Tensor, "batch d *cells"]]:
        """J: the changes of the map, in units, a batch at a time."""
        return (self._shot.jvp(part * self.stage.sd) for part in vectors.split(self._batch))

    def pulled(self, forces: Float[Tensor, "n d *cells"]) -> Float[Tensor, "n size"]:
        """J^T."""
        return self._shot.vjp(forces) * self.stage.sd

    def weigh(self, fields: Float[Tensor, "n d *cells"]) -> Float[Tensor, "n d *cells"]:
        """W, less what whitening takes from the long waves of the change in the image."""
        first, *others = zip(self._weights, fields.split(1, 1), strict=True)
        total = first[0] * first[1]
        for weight, component in others:
            total.addcmul_(weight, component)
        if self._whitened is not None:
            slopes, cosines, loss = self._whitened
            lost = separable.apply(cosines, (fields * slopes).sum(1, keepdim=True)) * loss
            total.addcmul_(slopes, separable.apply(separable.transposed(cosines), lost), value=-1)
        return total

    def _product(self, vectors: Tensor) -> Tensor:
        return self.pulled(self.weigh(self._shot.jvp(vectors * self.stage.sd)))

    @cached_property
    def _weights(self) -> Float[Tensor, "d d *cells"]:
        gather = separable.transposed(self.to_points)
        return torch.stack([separable.apply(gather, self.slopes * slope) for slope in self.slopes])

    @cached_property
    def _whitened(self) -> tuple[Tensor, list[Tensor], Tensor] | None:
        if self.whitening is None:
            return None
        return separable.apply(separable.transposed(self.to_points), self.slopes), *self.whitening.loss(self.cells)
