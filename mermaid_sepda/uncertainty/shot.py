"""The map that some unknowns give at a set of points, with its derivative and that derivative's adjoint."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.band import periodic_reader
from ..geometry.grid import Axes, mesh
from .deformation import Deformation, transform


@dataclass(frozen=True)
class Sites:
    """Points on a tensor product of axes, to which `reader` takes fields from the nodes.

    The `defect`, on any cells, is the gap to a finer shooting. It is added to the solver's displacement, so that the
    minimum is the finer one's: `start` is the points moved by it, and `on_nodes` what the nodes hold of it.
    """

    reader: list[Tensor]
    start: Float[Tensor, "d *points"]
    defect: Tensor | None = None
    on_nodes: Tensor | float = 0.0

    @classmethod
    def on(cls, axes: Axes, deformation: Deformation, defect: Tensor | None) -> "Sites":
        grid, like = deformation.grid, deformation.start
        reader, start = periodic_reader(grid, deformation.band.nodes, axes, like), mesh(axes, like)
        if defect is None:
            return cls(reader, start)
        start += separable.apply(periodic_reader(grid, defect.shape[1:], axes, like), defect)
        return cls(reader, start, defect, deformation.band.restrict(defect))


class Shot:
    """The shooting gives `displacement` on the nodes and takes the sites to `landed`. The affine `matrix` follows."""

    def __init__(self, deformation: Deformation, unknowns: Tensor, sites: Sites) -> None:
        self.deformation, self.sites = deformation, sites
        self.geodesic, self.matrix = deformation.geodesic(unknowns), deformation.affine(unknowns)
        self.displacement = self.geodesic.end
        self.landed = separable.apply(sites.reader, self.displacement).add_(sites.start)

    @property
    def points(self) -> Float[Tensor, "d *points"]:
        return transform(self.matrix, self.landed)

    def push(self, changes: Float[Tensor, "*n d columns"]) -> tuple[Tensor, Tensor]:
        """From changes of the unknowns to those of `points` and of `displacement`."""
        deformation, dim = self.deformation, len(self.matrix)
        coarse = self.geodesic.tangent(deformation.momentum(changes))
        moved = separable.apply(self.sites.reader, separable.along(self.matrix[:, 1:], coarse, -dim - 1))
        return moved.add_(transform(deformation.affine_change(changes), self.landed)), coarse

    def pull(self, forces: Float[Tensor, "*n d points"], on_nodes: Tensor | None = None) -> Tensor:
        """From gradients in `points`, and in `displacement` if given, to those in the unknowns."""
        dim = len(self.matrix)
        flat = forces.flatten(-dim)
        to_affine = torch.cat([flat.sum(-1, keepdim=True), flat @ self.landed.flatten(1).mT], -1)
        coarse = separable.apply(separable.transposed(self.sites.reader), forces)
        coarse = separable.along(self.matrix[:, 1:].mT, coarse, -dim - 1)
        to_momentum = self.geodesic.adjoint(coarse if on_nodes is None else coarse.add_(on_nodes))
        return self.deformation.gradient(to_affine, to_momentum)
