"""The prior-preconditioned Gauss-Newton Hessian of the mismatch, H = J^T W J, as a product with batches.

J takes a change in the whitened unknowns to the change in the map, and W is the outer product of the image gradient
over the noise. Changes of the map are smooth, so W is gathered once onto a coarse quadrature grid, by the transpose
of spline interpolation, and a product costs the same for any size of image: one tangent shooting and its adjoint.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import Band
from ..parallel import in_order
from .deformation import Deformation
from .energy import Energy, State
from .shot import Shot, Sites

BATCH_NODES = 70_000
BATCH_NODES_ACCELERATOR = 4_000_000


class Hessian:
    """At `state`. Vectors are rows `[n, size]` of flattened unknowns; fields lie on the quadrature `cells`.

    `deformation` may shoot the same unknowns more coarsely than the energy's own does.
    """

    def __init__(self, energy: Energy, state: State, deformation: Deformation | None = None) -> None:
        self.energy, self.state = energy, state
        deformation, unknowns = deformation or energy.deformation, state.z * energy.sd
        self.size = state.z.numel()
        self.cells = deformation.quadrature(energy.pair.cells)
        band = Band(deformation.grid, self.cells, deformation.modes.kernel, state.z)
        self.to_pair = band.reader(energy.pair.axes)
        self._shot = Shot(deformation, unknowns, Sites.on(band.axes, deformation, energy.sites.defect))
        nodes = BATCH_NODES if state.z.is_cpu else BATCH_NODES_ACCELERATOR
        self._batch = max(1, nodes // math.prod(deformation.band.nodes))

    def __matmul__(self, vectors: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        tasks, count = zip(self._batches(vectors)), math.ceil(len(vectors) / self._batch)
        return torch.cat(list(in_order(self._product, tasks, count, vectors)))

    def newton(self, vector: Float[Tensor, "d columns"]) -> Float[Tensor, "d columns"]:
        """The product with the Gauss-Newton Hessian of the whole energy: mismatch, prior and barrier."""
        fields, coarse = self._shot.push(vector * self.energy.sd)
        pulled = self._shot.pull(self.weigh(fields[None])[0], self.state.barrier.curvature(coarse))
        return vector + pulled * self.energy.sd

    def fields(self, vectors: Float[Tensor, "n size"]) -> Iterator[Float[Tensor, "batch d *cells"]]:
        """J: the changes of the map, in units, a batch at a time."""
        return (self._shot.push(part)[0] for part in self._batches(vectors))

    def weigh(self, fields: Float[Tensor, "n d *cells"]) -> Float[Tensor, "n d *cells"]:
        """W, less what whitening takes from the long waves of the change in the image."""
        first, *others = zip(self._weights, fields.split(1, 1), strict=True)
        total = first[0] * first[1]
        for weight, component in others:
            total.addcmul_(weight, component)
        if self.energy.pair.whitening.excess:
            slopes, cosines, loss = self._whitened
            lost = separable.apply(cosines, (fields * slopes).sum(1, keepdim=True)) * loss
            total.addcmul_(slopes, separable.apply(separable.transposed(cosines), lost), value=-1)
        return total

    def _batches(self, vectors: Tensor) -> Iterator[Float[Tensor, "batch d columns"]]:
        """As changes of the unknowns."""
        return (part.view(-1, *self.state.z.shape) * self.energy.sd for part in vectors.split(self._batch))

    def _product(self, changes: Tensor) -> Tensor:
        return (self._shot.pull(self.weigh(self._shot.push(changes)[0])) * self.energy.sd).flatten(1)

    @cached_property
    def _weights(self) -> Float[Tensor, "d d *cells"]:
        slopes, gather = self.state.residual.slopes, separable.transposed(self.to_pair)
        return torch.stack([separable.apply(gather, slopes * slope) for slope in slopes]) / self.energy.noise

    @cached_property
    def _whitened(self) -> tuple[Tensor, list[Tensor], Tensor]:
        cosines, loss = self.energy.pair.whitening.loss(self.cells)
        slopes = separable.apply(separable.transposed(self.to_pair), self.state.residual.slopes)
        return slopes, cosines, loss / self.energy.noise
