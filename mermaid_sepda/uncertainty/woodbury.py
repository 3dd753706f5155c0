"""The Laplace covariance of the map from a few eigenpairs of the Hessian.

With H = V^T diag(l) V, the Woodbury identity gives the whitened unknowns the covariance

    (I + H)^-1 = V^T diag(1 / (1 + l)) V + (I - V^T V),

and the map has J (I + H)^-1 J^T. That is summed as squares, so nothing cancels where the images say most.

If the true deformation has `roughness` times the prior's variance, the error of the fit has the variance
(roughness + l) / (1 + l)^2 in place of 1 / (1 + l).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..parallel import in_order
from .hessian import Hessian

PROBES = 3072
ROWS = 128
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
        values, seen = self.values[half], (self.vectors @ self.hessian.state.z.flatten())[half].square()
        choices = torch.linspace(*ROUGHNESS, 24).to(values)[:, None]
        expected = values * (1 + choices * values) / (1 + values).square()
        return replace(self, roughness=float(choices[(expected.log() + seen / expected).sum(1).argmin()]))

    def distance_to_mode(self) -> float:
        """How far a Newton step would move the fit, in posterior standard deviations for each decided direction."""
        step = replace(self, roughness=1.0).root(self.hessian.state.gradient.view(1, -1))
        return float((step.square().sum() / (1 + (self.values / (1 + self.values)).sum())).sqrt())

    def root(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """The covariance's square root, which turns white noise into posterior draws."""
        outside = float(self.roughness**0.5)
        return outside * rows + (rows @ self.vectors.mT * (self._sd - outside)) @ self.vectors

    def covariance(self, generator: torch.Generator, progress: Callable[[float], None]) -> Float[Tensor, "d d *cells"]:
        """Of the map at each of the Hessian's cells, in squared units and float64."""
        like, dim = self.hessian.state.z, len(self.hessian.cells)
        total = self.values.new_zeros(dim, dim, *self.hessian.cells, dtype=torch.float64)
        count = min(PROBES, self.hessian.size)
        tasks = ((rows.to(like),) for rows in self._probes(count, generator))
        for done, part in enumerate(in_order(self._squares, tasks, math.ceil(count / ROWS), like), 1):
            total += part
            progress(min(1.0, done * ROWS / count))
        return total

    def _squares(self, probes: Tensor) -> Float[Tensor, "d d *cells"]:
        dim = len(self.hessian.cells)
        total = probes.new_zeros(dim, dim, *self.hessian.cells)
        for fields in self.hessian.fields(self.root(probes)):
            for field in fields:
                total.addcmul_(field[:, None], field)
        return total

    def _probes(self, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        """`count` rows whose outer products add up to the identity: exactly if they are enough, else on average.

        Each unknown enters one row, with a random sign. They are dealt back and forth from the longest wave down, so
        that only faint ones share a row with strong ones.
        """
        dim, columns = self.hessian.state.z.shape
        turns = torch.arange(dim * columns).view(columns, dim).T.flatten()
        lap, seat = turns // count, turns % count
        owners = torch.where(lap % 2 == 0, seat, count - 1 - seat)
        signs = 2 * torch.randint(2, owners.shape, generator=generator) - 1
        return ((owners == rows[:, None]) * signs for rows in torch.arange(count).split(ROWS))

    @property
    def _sd(self) -> Tensor:
        return (self.roughness + self.values).sqrt() / (1 + self.values)
