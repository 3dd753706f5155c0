"""The Laplace covariance of the map from a few eigenpairs of the Hessian.

With H = V^T diag(l) V, the Woodbury identity gives the whitened unknowns the covariance

    (I + H)^-1 = V^T diag(1 / (1 + l)) V + (I - V^T V),

and the map has J (I + H)^-1 J^T. Both terms are summed as squares, so nothing cancels where the images say most.

If the true deformation has `roughness` times the prior's variance, the error of the fit has the variance
(roughness + l) / (1 + l)^2 in place of 1 / (1 + l).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from .hessian import Hessian

PROBES = 1024
ROWS = 256
HALF_DECIDED = 0.2, 5.0
LEAST_DIRECTIONS = 20
ROUGHNESS = 0.7, 3.0


@dataclass(frozen=True)
class Woodbury:
    hessian: Hessian
    values: Float[Tensor, " rank"]
    vectors: Float[Tensor, "rank size"]
    roughness: float = 1.0

    def calibrated(self) -> "Woodbury":
        """With the likeliest roughness within its bounds, judged on the directions that the images only half decide."""
        half = (self.values > HALF_DECIDED[0]) & (self.values < HALF_DECIDED[1])
        if half.sum() < LEAST_DIRECTIONS:
            return self
        values, seen = self.values[half], (self.vectors @ self.hessian.state.z.flatten().double())[half].square()
        choices = torch.linspace(*ROUGHNESS, 24).to(values)[:, None]
        expected = values * (1 + choices * values) / (1 + values).square()
        return replace(self, roughness=float(choices[(expected.log() + seen / expected).sum(1).argmin()]))

    def distance_to_mode(self) -> float:
        """How far a Newton step would move the fit, in posterior standard deviations for each decided direction."""
        step = replace(self, roughness=1.0).root(self.hessian.state.gradient.view(1, -1).double())
        return float((step.square().sum() / (1 + (self.values / (1 + self.values)).sum())).sqrt())

    def root(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """The covariance's square root, which turns white noise into posterior draws."""
        outside = float(self.roughness**0.5)
        return outside * rows + (rows @ self.vectors.mT * (self._sd - outside)) @ self.vectors

    def covariance(self, generator: torch.Generator, progress: Callable[[float], None]) -> Float[Tensor, "d d *cells"]:
        """Of the map at each of the Hessian's cells, in squared units and float64."""
        like, dim = self.hessian.state.z, len(self.hessian.cells)
        total = self.values.new_zeros(dim, dim, *self.hessian.cells)
        done, count = 0, self.hessian.size if self._exact else self._leading + PROBES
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
        """Rows whose outer products add up to the covariance: exactly if that takes few more rows, else on average."""
        size = self.hessian.size
        if self._exact:
            yield from map(self.root, torch.eye(size).to(self.values).split(ROWS))
            return
        leading = self.vectors[: self._leading]
        for sd, vectors in zip(self._sd[: self._leading].split(ROWS), leading.split(ROWS), strict=True):
            yield vectors * sd[:, None]
        for _ in range(PROBES // ROWS):
            signs = 2 * torch.randint(2, (ROWS, size), generator=generator).to(self.values) - 1
            yield self.root(signs - (signs @ leading.mT) @ leading) / PROBES**0.5

    @property
    def _exact(self) -> bool:
        return self.hessian.size <= self._leading + 1.5 * PROBES

    @property
    def _leading(self) -> int:
        """How many directions are worth summing one by one."""
        return max(1, int((self.values > HALF_DECIDED[0]).sum()))

    @property
    def _sd(self) -> Tensor:
        return (self.roughness + self.values).sqrt() / (1 + self.values)
