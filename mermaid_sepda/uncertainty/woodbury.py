"""The Laplace covariance of the map from a few eigenpairs of the Hessian.

With H = V^T diag(l) V, the Woodbury identity gives the whitened unknowns the covariance

    (I + H)^-1 = V^T diag(1 / (1 + l)) V + (I - V^T V),

and the map has J (I + H)^-1 J^T. Both terms are summed as squares, so nothing cancels where the images say most.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from .hessian import Hessian

PROBES = 1024
ROWS = 256


@dataclass(frozen=True)
class Woodbury:
    hessian: Hessian
    values: Float[Tensor, " rank"]
    vectors: Float[Tensor, "rank size"]

    def root(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """(I + H)^-1/2, which turns white noise into posterior draws."""
        return self._shrink(rows, 1 - (1 + self.values).rsqrt())

    def covariance(self, generator: torch.Generator, progress: Callable[[float], None]) -> Float[Tensor, "d d *cells"]:
        """Of the map at each of the Hessian's cells, in squared units and float64."""
        like, dim = self.hessian.state.z, len(self.hessian.cells)
        total = self.values.new_zeros(dim, dim, *self.hessian.cells)
        done, count = 0, min(self.hessian.size, len(self.values) + PROBES)
        for rows in self._square_root(generator):
            part = torch.zeros_like(total, dtype=like.dtype)
            for fields in self.hessian.fields(rows.to(like)):
                for field in fields:
                    part.addcmul_(field[:, None], field)
            total += part
            done += len(rows)
            progress(done / count)
        return total

    def _square_root(self, generator: torch.Generator) -> Iterator[Tensor]:
        """Rows whose outer products add up to (I + H)^-1: exactly if that takes no more of them, else on average."""
        size = self.hessian.size
        if size <= len(self.values) + PROBES:
            yield from map(self.root, torch.eye(size).to(self.values).split(ROWS))
            return
        for values, vectors in zip(self.values.split(ROWS), self.vectors.split(ROWS), strict=True):
            yield vectors * (1 + values[:, None]).rsqrt()
        for _ in range(PROBES // ROWS):
            signs = 2 * torch.randint(2, (ROWS, size), generator=generator).to(self.values) - 1
            yield self._shrink(signs, 1.0) / PROBES**0.5

    def _shrink(self, rows: Tensor, shares: Tensor | float) -> Tensor:
        return rows - (rows @ self.vectors.mT * shares) @ self.vectors
