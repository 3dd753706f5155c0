"""The Laplace posterior of a registration: how far its map can be trusted, voxel by voxel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtri
from torch import Tensor

from ..errors import ConvergenceError, InputError
from ..geometry.arrays import Array, as_tensor, same_kind
from ..geometry.jacobian import determinant
from ..geometry.reading import as_labels, as_points, inside, nearest, read_at, voted
from ..parallel import torch_has_the_cores
from ..registration.dispersion import is_white
from ..registration.register import Registration
from ..registration.stage import Stage
from ..solvers.eigensolver import eigenpairs
from .agreement import shared_slopes
from .appearance import weighed
from .hessian import Hessian
from .map_error import MapError
from .model_error import LENGTH, model_variance
from .patches import Patches
from .smooth_noise import SmoothNoise
from .unresolved import unresolved_variance
from .volumes import label_volumes
from .woodbury import Woodbury

FAR_FROM_MODE = 1.5  # posterior standard deviations
MAX_LABELS = 1024
MAX_NUMBERS = 2**32  # in one returned array
MOST_UNKNOWNS = {True: 2400, False: 900}
"""By whether the residual is noise. If not, the model's own error outweighs the modes that are left out."""
CHUNK = 2**16
"""Voxels at a time, which keeps the work in the processor's cache."""
FEWEST_MODES = 150
"""So many take no time worth saving."""


@dataclass(frozen=True)
class Ellipses:
    """Credible regions for where target points lie in the source, in physical units from the first voxel."""

    centres: Array  # [n, d]
    radii: Array  # [n, d], the longest first
    axes: Array  # [n, d, d]; axes[i, :, j] is the direction of radii[i, j]
    covariances: Array  # [n, d, d]
    level: float


class Posterior:
    """A Gaussian over maps, centred on `map` `[d, *grid]` in units. All else is in physical units on the target's grid.

    Attributes:
        covariance: `[*grid, d, d]`, of the source position that each voxel is sent to.
        sd: `[*grid]`, the root of its mean diagonal entry.
        model_sd: The part of `sd` that is the model's own error.
        unresolved_sd: The part of `sd` that is finer than the modes of the Laplace covariance.
        eigenvalues: `[rank]`, of the prior-preconditioned Hessian, largest first.
        shared_edges: The share of the source's information that the target's edges bear out.
        prior_scale: The factor of the prior's variance that the half-decided directions show.
    """

    def __init__(self, match: Registration, error: MapError, resolved: Tensor, shared_edges: float) -> None:
        self.match, self.grid, self.woodbury, self._error = match, match.grid, error.woodbury, error
        self._map, (unresolved, model) = error.centre, (sd for _, sd in error.fields)
        resolved.diagonal().add_((unresolved.square() + model.square())[..., None])
        total = _positive(resolved)
        if error.offset is not None:
            offset = error.offset.movedim(0, -1)
            total.addcmul_(offset[..., None], offset[..., None, :])
        total *= self.grid.scale**2
        self.map, self.covariance = self._out(self._map), self._out(total)
        self.sd = self._out(total.diagonal(dim1=-2, dim2=-1).mean(-1).sqrt())
        self.unresolved_sd, self.model_sd = (self._out(sd * self.grid.scale) for sd in (unresolved, model))
        self.eigenvalues = self._out(error.woodbury.values)
        self.shared_edges, self.prior_scale = shared_edges, error.woodbury.prior_scale

    def __repr__(self) -> str:
        return f"Posterior(shape={self.grid.shape}, rank={len(self.eigenvalues)})"

    def sample(self, count: int, seed: int | None = None) -> Array:
        """`count` maps `[count, d, *grid]` in units, from `seed`. Any that would fold is smoothed there."""
        maps = self._map.new_empty(_count(count, self._map.numel()), *self._map.shape)
        for place, drawn in zip(maps, self._error.draws(count, seeded(seed)), strict=True):
            place.copy_(drawn)
        return self._out(maps)

    def label_probabilities(self, labels: Array, count: int = 200, seed: int | None = None) -> tuple[Array, Array]:
        """How likely each label is at each voxel of the target.

        Args:
            labels: `[*grid]`, a label image of the source.
            count: The number of maps to draw.
            seed: Of the draws.

        Returns:
            The values `[k]` in `labels`, and their probabilities `[k, *grid]`. Outside the source the label is 0.
        """
        values, index = self._labels(labels).unique(return_inverse=True)
        if len(values) * index.numel() > MAX_NUMBERS:
            raise InputError(f"labels has {len(values)} different values, too many for a label image of this size.")
        votes = self._map.new_zeros(len(values), *self.grid.shape)
        for drawn in self._error.draws(_count(count, 1), seeded(seed), unfolded=False):
            points = self.grid.to_index(drawn)
            votes.scatter_add_(0, nearest(index, points)[None], inside(self.grid.shape, points)[None].to(votes))
        votes /= count
        if (share := (torch.as_tensor(self.model_sd) / torch.as_tensor(self.sd)).square()).any():
            votes = self._weighed(votes, index, share)
        votes[values == 0] += (1 - votes.sum(0)).relu_()
        return same_kind(values, labels), same_kind(votes, labels)

    def volumes(self, labels: Array, level: float = 0.95) -> dict[str, NDArray[Any]]:
        """The volume, or in 2D the area, that each label of the source takes up in the target.

        Args:
            labels: `[*grid]`, a label image of the source. 0 is the background.
            level: The chance that an interval holds the true volume.

        Returns:
            Columns `[k]` in physical units, for `pandas.DataFrame`: "label", "source_volume", "volume", its "sd", and
            the interval from "low" to "high".
        """
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, not {level}.")
        source = self._labels(labels)
        source = source.to(torch.uint8) if source.dtype == torch.bool else source
        return label_volumes(self._error, source, voted(source, self.grid.to_index(self._map)), level)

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

    def _weighed(self, votes: Tensor, index: Tensor, share: Tensor) -> Tensor:
        """The source shows what its labels look like if one line relates the images, and otherwise the target does."""
        match, target = self.match, torch.as_tensor(self.match.target)
        if match.similarity in ("robust", "ssd"):
            example = torch.as_tensor(match.source) * match.gain + match.offset
        else:
            example, index = target, votes.argmax(0)
        sd, mean = torch.std_mean(target)
        return weighed(votes, index, (example - mean) / sd, (target - mean) / sd, share)

    def _labels(self, labels: Array) -> Tensor:
        image = as_labels(labels, self.grid.shape, self._map.device)
        if (count := len(image.unique())) > MAX_LABELS:
            raise InputError(f"labels has {count} different values, too many for a label image.")
        return image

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
    With `around`, another map `[d, *grid]` of the same images in units, the result describes the error of that map
    instead. `seed` is that of the randomised eigensolver, and `progress` is called with the share that is done.
    """
    if not isinstance(match, Registration):
        raise InputError(f"posterior takes the result of register, not {type(match).__name__}.")
    if not match.converged:
        raise ConvergenceError(f"The registration has not converged, so it has no posterior. {match.message}")
    if not 0 < tolerance < math.inf:
        raise InputError(f"tolerance must be a positive number, not {tolerance!r}.")
    stage, mode, report = match.stage, torch.as_tensor(match.map), progress or (lambda _: None)
    centre = mode if around is None else as_tensor(around, "around", mode, mode.shape).detach()
    patches, own = Patches(stage.images.level, mode), stage.state.slopes[0]
    slopes = own if "noise" in match.given else shared_slopes(stage.state, patches)
    model = torch.zeros_like(patches.mean(own[0])) if "noise" in match.given else model_variance(stage.state, patches)
    used = _resolved_modes(stage, bool(match.given))
    woodbury = _low_rank(Hessian(stage, slopes, used), tolerance, seeded(seed), report)
    if "prior" not in match.given:
        woodbury = woodbury.calibrated()
    elif woodbury.distance_to_mode(stage.deformation.truncated(stage.state.gradient, used)) > FAR_FROM_MODE:
        raise ConvergenceError("The solver stalled far from the optimum, so the fit has no posterior: raise alpha.")
    coarse, band = (
        woodbury.covariance(lambda share: report(0.7 + 0.3 * share)).to(mode),
        woodbury.hessian.band,
    )
    unresolved = unresolved_variance(stage, used, slopes, band.read(coarse, stage.images.level.axes), patches)
    widths = min(band.step), LENGTH
    fields = [
        (SmoothNoise(match.grid, width, mode), patches.spread(variance.sqrt(), match.grid.axes).abs_())
        for width, variance in zip(widths, (unresolved, model), strict=True)
    ]
    error = MapError(match.grid, centre, woodbury, fields, None if around is None else centre - mode)
    shared = float(slopes.square().sum() / own.square().sum().clamp_min(1e-30))
    return Posterior(match, error, band.interpolate(coarse), shared)


def _resolved_modes(stage: Stage, every: bool) -> int:
    """All that matter, or `every` one, up to a bound that is lower where the model's own error will outweigh them."""
    most = MOST_UNKNOWNS[is_white(stage.state.misfit, stage.likelihood.noise[1])] // stage.deformation.grid.dim
    return min(
        most, stage.deformation.count, most if every else max(stage.information.needed(stage.variances), FEWEST_MODES)
    )


def _low_rank(
    hessian: Hessian, tolerance: float, generator: torch.Generator, report: Callable[[float], None]
) -> Woodbury:
    used = 0

    def product(rows: Tensor) -> Tensor:
        nonlocal used
        used += len(rows)
        report(0.7 * min(1, 1.5 * used / hessian.size))
        return hessian @ rows

    sd = hessian.stage.sd
    values, vectors = (x.to(sd) for x in eigenpairs(product, sd, tolerance, generator))
    return Woodbury(hessian, values, vectors)


def _positive(resolved: Tensor) -> Tensor:
    """As `[..., d, d]`, mended where interpolating a steep covariance from the cells overshot below zero."""
    total = resolved.new_empty(*resolved.shape[2:], *resolved.shape[:2])
    for part, mended in zip(resolved.flatten(2).split(CHUNK, 2), total.flatten(0, -3).split(CHUNK), strict=True):
        rows = part / part[0, 0].abs()
        minors = [determinant([row[:size].unbind() for row in rows[:size]]) for size in range(1, len(rows) + 1)]
        (broken,) = (~(torch.stack(minors).amin(0) > 0)).nonzero().T
        values, vectors = torch.linalg.eigh(mended.copy_(part.movedim(2, 0))[broken])
        mended[broken] = (vectors * values.abs()[:, None]) @ vectors.mT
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
