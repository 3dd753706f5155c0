"""The Laplace posterior of a registration: how far its map can be trusted, voxel by voxel."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from numbers import Integral

import torch
from numpy.typing import ArrayLike
from scipy.special import chdtri
from torch import Tensor

from ..errors import ConvergenceError, InputError
from ..geometry import separable
from ..geometry.arrays import Array, as_tensor, same_kind
from ..geometry.jacobian import determinant
from ..geometry.reading import as_labels, as_points, nearest, read_at
from ..parallel import in_order, torch_has_the_cores
from ..registration.register import Registration
from ..solvers.eigensolver import eigenpairs
from .agreement import shared_slopes
from .hessian import Hessian
from .unfolding import Unfolding
from .unresolved import unresolved_fields, unresolved_variance
from .woodbury import Woodbury

FAR_FROM_MODE = 1.5  # posterior standard deviations
MAX_LABELS = 1024
MAX_NUMBERS = 2**32  # in one returned array
DRAWN_VOXELS = 2**20  # at a time


@dataclass(frozen=True)
class Ellipses:
    """Credible regions for where target points lie in the source, in physical units from the first voxel."""

    centres: Array  # [n, d]
    radii: Array  # [n, d], the longest first
    axes: Array  # [n, d, d]; axes[i, :, j] is the direction of radii[i, j]
    covariances: Array  # [n, d, d]
    level: float


class Posterior:
    """A Gaussian over maps, centred on `map`. `covariance` is `[..., d, d]` in physical units, on the target's grid."""

    def __init__(self, match: Registration, woodbury: Woodbury, resolved: Tensor, centre: Tensor | None) -> None:
        self.match, self.grid, self.woodbury = match, match.grid, woodbury
        mode = torch.as_tensor(match.map)
        self._map = mode if centre is None else centre
        self._offset = None if centre is None else centre - mode
        unresolved = unresolved_variance(match.stage, woodbury.hessian.slopes, resolved)
        self._unresolved_sd = unresolved.sqrt()
        total = _positive(resolved)
        total.diagonal(dim1=-2, dim2=-1).add_(unresolved[..., None])
        if self._offset is not None:
            offset = self._offset.movedim(0, -1)
            total.addcmul_(offset[..., None], offset[..., None, :])
        total *= self.grid.scale**2
        self.map = self._out(self._map)
        self.covariance = self._out(total)
        self.sd = self._out(total.diagonal(dim1=-2, dim2=-1).mean(-1).sqrt())
        self.unresolved_sd = self._out(self._unresolved_sd * self.grid.scale)
        self.eigenvalues = self._out(woodbury.values)

    def __repr__(self) -> str:
        return f"Posterior(shape={self.grid.shape}, rank={len(self.eigenvalues)})"

    def sample(self, count: int, seed: int | None = None) -> Array:
        """Maps `[count, d, ...]` in units. A draw that would fold is smoothed until it does not."""
        maps = self._map.new_empty(_count(count, self._map.numel()), *self._map.shape)
        for place, drawn in zip(maps, self._draws(count, seed), strict=True):
            place.copy_(drawn)
        return self._out(maps)

    def label_probabilities(self, labels: Array, count: int = 200, seed: int | None = None) -> tuple[Array, Array]:
        """The values in a label image of the source, and for each its probability at each voxel of the target."""
        values, index = as_labels(labels, self.grid.shape, self._map.device).unique(return_inverse=True)
        if len(values) > MAX_LABELS or len(values) * index.numel() > MAX_NUMBERS:
            raise InputError(f"labels has {len(values)} different values, too many for a label image of this size.")
        votes = self._map.new_zeros(len(values), *self.grid.shape)
        for drawn in self._draws(_count(count, 1), seed):
            votes.scatter_add_(0, nearest(index, self.grid.to_index(drawn))[None], torch.ones_like(drawn[:1]))
        return same_kind(values, labels), same_kind(votes / count, labels)

    def ellipses(self, points: ArrayLike | Tensor, level: float = 0.95, placement_sd: float = 0.0) -> Ellipses:
        """At target points `[n, d]` in voxel indices. `placement_sd` adds the physical error of placing landmarks."""
        if not (0 < level < 1 and 0 <= placement_sd < math.inf):
            raise InputError(f"level must lie between 0 and 1 and placement_sd be 0 or more: {level}, {placement_sd}.")
        dim, index = self.grid.dim, as_points(points, self.grid, self._map)
        covariances = read_at(torch.as_tensor(self.covariance).flatten(-2).movedim(-1, 0), index).view(-1, dim, dim)
        covariances = covariances + placement_sd**2 * torch.eye(dim).to(index)
        variances, axes = torch.linalg.eigh(covariances)
        radii = (variances.flip(1).clamp_min(0) * float(chdtri(dim, 1 - level))).sqrt()
        parts = read_at(self._map, index) * self.grid.scale, radii, axes.flip(2), covariances
        centres, lengths, directions, matrices = (self._out(part) for part in parts)
        return Ellipses(centres, lengths, directions, matrices, level)

    def _draws(self, count: int, seed: int | None) -> Iterator[Tensor]:
        generator, hessian, like = seeded(seed), self.woodbury.hessian, self._map
        shape = self.grid.dim, *self.match.stage.shooting.band.nodes
        sizes, unfold = [hessian.size, math.prod(shape), 1], Unfolding(like, self.grid)

        def draw(normals: Tensor) -> Tensor:
            white, fine, share = normals.to(like).split(sizes, 1)
            changes = separable.apply(hessian.to_points, torch.cat(list(hessian.fields(self.woodbury.root(white)))))
            changes.addcmul_(
                unresolved_fields(self.match.stage.shooting.band, fine.view(-1, *shape)), self._unresolved_sd
            )
            if self._offset is not None:
                changes.addcmul_(share.view(-1, *[1] * like.dim()), self._offset)
            return unfold(changes)

        batches = torch.arange(count).split(max(1, DRAWN_VOXELS // like[0].numel()))
        tasks = ((torch.stack([torch.randn(sum(sizes), generator=generator) for _ in batch]),) for batch in batches)
        return chain.from_iterable(in_order(draw, tasks, len(batches), like))

    def _out(self, tensor: Tensor) -> Array:
        return same_kind(tensor, self.match.map)


@torch_has_the_cores()
def posterior(
    match: Registration,
    *,
    tolerance: float = 0.3,
    seed: int = 0,
    around: Array | None = None,
    progress: Callable[[float], None] | None = None,
) -> Posterior:
    """The Laplace approximation at a converged registration.

    Eigenvalues of the Hessian below `tolerance` are dropped, which overstates a variance by at most about that share.
    With `around`, another map of the same images, the result describes the error of that map instead.
    """
    if not isinstance(match, Registration):
        raise InputError(f"posterior takes the result of register, not {type(match).__name__}.")
    if not match.converged:
        raise ConvergenceError(f"The registration has not converged, so it has no posterior. {match.message}")
    if not 0 < tolerance < math.inf:
        raise InputError(f"tolerance must be a positive number, not {tolerance!r}.")
    like, report = match.stage.unknowns, progress or (lambda _: None)
    centre = None if around is None else as_tensor(around, "around", like, match.map.shape).detach()
    hessian = Hessian(match.stage, None if "noise" in match.given else shared_slopes(match.stage.state))
    generator, used = seeded(seed), 0

    def product(rows: Tensor) -> Tensor:
        nonlocal used
        used += len(rows)
        report(0.7 * min(1, 3 * used / hessian.size))
        return hessian @ rows

    values, vectors = (x.to(like) for x in eigenpairs(product, match.stage.sd, tolerance, generator))
    woodbury = Woodbury(hessian, values, vectors)
    if "prior" not in match.given:
        woodbury = woodbury.calibrated()
    elif woodbury.distance_to_mode() > FAR_FROM_MODE:
        raise ConvergenceError("The solver stalled far from the optimum, so the fit has no posterior: raise alpha.")
    coarse = woodbury.covariance(generator, lambda share: report(0.7 + 0.3 * share))
    return Posterior(match, woodbury, separable.apply(hessian.to_points, coarse.to(like)), centre)


def _positive(resolved: Tensor) -> Tensor:
    """As `[..., d, d]`, mended where interpolating a steep covariance from the cells overshot below zero."""
    minors = [
        determinant([row[:size].unbind() for row in resolved[:size] / resolved[0, 0].abs()])
        for size in range(1, len(resolved) + 1)
    ]
    broken, total = ~(torch.stack(minors) > 0).all(0), resolved.movedim((0, 1), (-2, -1)).contiguous()
    values, vectors = torch.linalg.eigh(total[broken])
    total[broken] = (vectors * values.abs()[:, None]) @ vectors.mT
    return total


def seeded(seed: int | None) -> torch.Generator:
    """A generator on the CPU, so that a seed gives the same numbers on every device."""
    generator = torch.Generator()
    if seed is None:
        generator.seed()
    elif isinstance(seed, Integral) and 0 <= seed < 2**64:
        generator.manual_seed(int(seed))
    else:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return generator


def _count(count: int, size: int) -> int:
    if not isinstance(count, Integral) or not 1 <= count <= min(10**6, MAX_NUMBERS // size):
        raise InputError(f"count must be a whole number from 1 to {min(10**6, MAX_NUMBERS // size)}, not {count!r}.")
    return int(count)
