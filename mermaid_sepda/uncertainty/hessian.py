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
from ..geometry.band import Band, resample
from ..geometry.grid import mesh
from ..geometry.jacobian import stretch
from .deformation import transform
from .energy import Energy, State, excess

BATCH_NODES = 70_000
BATCH_NODES_ACCELERATOR = 4_000_000


class Hessian:
    """At `state`. Vectors are rows `[n, size]` of flattened unknowns; fields lie on the quadrature `cells`."""

    def __init__(self, energy: Energy, state: State) -> None:
        self.energy, self.state = energy, state
        deformation, unknowns = energy.deformation, state.z * energy.sd
        self.size = state.z.numel()
        self.cells = deformation.quadrature(energy.pair.cells)
        band = Band(deformation.grid, self.cells, deformation.modes.kernel, state.z)
        self.to_pair = band.reader(energy.pair.axes)
        sizes = zip(self.cells, deformation.band.nodes, strict=True)
        self._to_cells = separable.tensors([separable.fourier_resampling(*size) for size in sizes], state.z)
        self._tangent = deformation.tangent(unknowns)
        self._matrix = deformation.affine(unknowns)[:, 1:]
        self._shot = mesh(band.axes, state.z) + resample(state.displacement, self.cells)
        nodes = BATCH_NODES if state.z.is_cpu else BATCH_NODES_ACCELERATOR
        self._batch = max(1, nodes // math.prod(deformation.band.nodes))

    def __matmul__(self, vectors: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        return torch.cat([self._product(part, barrier=False) for part in vectors.split(self._batch)])

    def newton(self, vector: Float[Tensor, "d columns"]) -> Float[Tensor, "d columns"]:
        """The product with the Gauss-Newton Hessian of the whole energy: mismatch, prior and barrier."""
        return vector + self._product(vector.view(1, -1), barrier=True).view_as(vector)

    def fields(self, vectors: Float[Tensor, "n size"]) -> Iterator[Float[Tensor, "batch d *cells"]]:
        """J: the changes of the map, in units, a batch at a time."""
        return (self._change(part)[0] for part in vectors.split(self._batch))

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

    def _change(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Of the map on the cells, and of the shooting's displacement on the nodes."""
        deformation = self.energy.deformation
        change = vectors.view(-1, *self.state.z.shape) * self.energy.sd
        coarse = self._tangent(change)
        moved = separable.apply(self._to_cells, separable.along(self._matrix, coarse, 1 - coarse.dim()))
        return moved + transform(deformation.start[:, 1:] @ deformation.affine_change(change), self._shot), coarse

    def _product(self, vectors: Tensor, barrier: bool) -> Tensor:
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            fields, coarse = self._change(vectors)
        outputs, seeds = [fields], [self.weigh(fields.detach())]
        if barrier and self._excess_slopes is not None:
            with torch.enable_grad():
                slopes = separable.partials(self.energy.deformation.band.spectral, coarse[0])
                outputs.append((torch.stack(slopes) * self._excess_slopes).sum((0, 1)))
            seeds.append(outputs[-1].detach() * self.energy.stiffness)
        return torch.autograd.grad(outputs, vectors, seeds)[0]

    @cached_property
    def _weights(self) -> Float[Tensor, "d d *cells"]:
        slopes, gather = self.state.residual.slopes, separable.transposed(self.to_pair)
        return torch.stack([separable.apply(gather, slopes * slope) for slope in slopes]) / self.energy.noise

    @cached_property
    def _whitened(self) -> tuple[Tensor, list[Tensor], Tensor]:
        cosines, loss = self.energy.pair.whitening.loss(self.cells)
        slopes = separable.apply(separable.transposed(self.to_pair), self.state.residual.slopes)
        return slopes, cosines, loss / self.energy.noise

    @cached_property
    def _excess_slopes(self) -> Float[Tensor, "d d *nodes"] | None:
        """The derivative of the barrier's excess in each slope of the displacement, unless there is no excess."""
        if not excess(self.state.determinant, self.energy.squeeze).any():
            return None
        band = self.energy.deformation.band
        with torch.enable_grad():
            slopes = torch.stack(separable.partials(band.spectral, band.restrict(self.state.displacement)))
            over = excess(stretch(slopes.requires_grad_().unbind()), self.energy.squeeze)
            return torch.autograd.grad(over.sum(), slopes)[0]
