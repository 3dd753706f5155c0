"""A covariance of vector fields from a few subjects: their principal components, shrunk, and a smooth remainder.

With the sample's eigenpairs (l, u) and a threshold t,

    C(x, y) = sum((1 - g) l u(x) u(y)^T) + taper(x, y) sum(g l u(x) u(y)^T),    g = min(1, t / l)^2.

The remainder is what the components give up, localised as in ensemble filters (Hamill et al., 2001): the taper is
sum(w(x) w(y)) over smooth windows whose squares add up to 1. So each point keeps the sample's tensor and its ties to
its neighbours, while far correlations that the sample may show by chance fade, and the span grows far past the
subjects'. t sets both the rank and the shrinkage. It is the one that best predicts the covariance of held-out subjects.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import interpolate

from ..geometry import separable
from ..geometry.basis import Basis
from ..parallel import in_order
from .reference import Hessian
from .space import knot_level

WINDOWS = {2: 5, 3: 3}
"""Along the longest side of the box. More would leave each too few fields."""
REMAINDER_FIELDS = 500
"""Shared among the windows. The size of a fit, and the cost of a draw, grow with their number."""
MOST_RANK = 200
"""Further components go to the remainder."""
MOST_SUBJECTS = 1000
"""Who shape the template and the components, whose cost is cubic in them. The variance at each knot has everyone."""
BACKGROUND = 1e-3
"""The weight of a knot away from the anatomy, where the velocity is only a guess."""
NEIGHBOURS, GUESSWORK = 1.5, 8.0
"""In knots, the blur that gives a variance's prior mean; and the factor of its sampling variance where the template
shows nothing. Both are from the agreement of disjoint halves of a real cohort, which differ most in such places."""
JUDGED_VALUES = 800
"""Of a field, between which the covariances of the ranks are compared."""
RANKS = (0, 1, 2, 4, 8, 16, 32, 64, 128)
"""Those that are tried. The score is flat enough between them."""

Fields = Float[Tensor, "k d *knots"]


@dataclass(frozen=True, eq=False)
class Sample:
    """Fields at evenly spaced knots, whose outer products add up to a covariance.

    The `subjects` give the components. `unseen` is variance that the images hide, which goes to the remainder.
    Components are orthogonal, and distances are measured, after multiplying by the tensors `metric`.
    """

    subjects: Fields
    unseen: Fields
    metric: Float[Tensor, "d d *knots"]
    fineness: float = 1.0
    """Times the usual number of windows along a side. The remainder's fields grow as the square of it."""

    @cached_property
    def components(self) -> tuple[Float[Tensor, " k"], Fields]:
        return principal(self.subjects, self.metric)

    def threshold(self, rank: int) -> float:
        """Under which so many components are left."""
        values = self.components[0]
        return float(values[rank]) if rank < len(values) else 0.0

    def fields(self, threshold: float) -> tuple[Fields, Fields]:
        """The shrunk components and the remainder's fields."""
        values, components = self.components
        threshold = max(threshold, self.threshold(MOST_RANK))
        given_up = (threshold / values).clamp_max(1).square().view(-1, *[1] * (components.dim() - 1))
        rank = int((values > threshold).sum())
        rest = torch.cat([components * given_up.sqrt(), self.unseen])
        return (components * (1 - given_up).sqrt())[:rank], self._remainder(rest)

    def taper(self, index: Int[Tensor, " m"]) -> Float[Tensor, "m m"]:
        """Between these values of a flattened field."""
        windows = self.metric.new_zeros(len(self._windows), *self.metric.shape[1:])
        for row, (place, window) in zip(windows.split(1), self._windows, strict=True):
            row[place] = window
        return windows.flatten(1)[:, index].T @ windows.flatten(1)[:, index]

    def _remainder(self, rest: Fields) -> Fields:
        """Each window's own principal components. Those past its share are folded into the others with random signs."""

        def of_window(seed: int, place: tuple[slice, ...], window: Tensor) -> Fields:
            local = principal(rest[place] * window, self.metric[place])[1]
            count = min(len(local), int(REMAINDER_FIELDS * self.fineness**2) // len(self._windows))
            turns, signs = torch.arange(len(local)), np.random.default_rng(seed).choice([-1.0, 1.0], len(local))
            # The leading half stay as they are.
            slots = torch.where(turns < count, turns, count - 1 - turns % max(1, count // 2))
            folding = (slots == turns[:count, None]) * torch.from_numpy(signs)
            fields = rest.new_zeros(count, *rest.shape[1:])
            fields[place] = torch.tensordot(folding.to(local), local, 1)
            return fields

        tasks = [(seed, *window) for seed, window in enumerate(self._windows)]
        return torch.cat(list(in_order(of_window, tasks, len(tasks), rest)))

    @cached_property
    def _windows(self) -> list[tuple[tuple[slice, ...], Tensor]]:
        """Each one's index into the fields, and its values there: cosine arcs that overlap by half."""
        shape, along = self.metric.shape[2:], []
        for knots in shape:
            count = max(2, round(self.fineness * WINDOWS[len(shape)] * knots / max(shape)))
            offsets = np.linspace(-0.25, count - 0.75, knots).clip(0, count - 1) - np.arange(count)[:, None]
            spans = [np.flatnonzero(abs(x) < 1) for x in offsets]
            along.append(
                [(slice(i[0], i[-1] + 1), np.cos(math.pi / 2 * x[i])) for x, i in zip(offsets, spans, strict=True)]
            )
        windows = [tuple(zip(*axes, strict=True)) for axes in product(*along)]
        return [
            ((slice(None), slice(None), *place), self.metric.new_tensor(reduce(np.multiply.outer, arcs)))
            for place, arcs in windows
        ]


def pointwise(fields: Fields) -> Float[Tensor, "*knots d d"]:
    """The sum of the fields' outer products at each point."""
    return torch.stack([(fields * row[:, None]).sum(0) for row in fields.unbind(1)]).movedim((0, 1), (-2, -1))


def principal(fields: Fields, metric: Tensor) -> tuple[Float[Tensor, " k"], Fields]:
    """The same covariance as orthogonal fields, by falling variance, and those variances."""
    rows = measure(fields, metric)
    if len(rows) > 2 * rows.shape[1]:  # more fields than values: fewer have the same covariance
        fields = torch.linalg.qr(fields.flatten(1), "r").R.view(-1, *fields.shape[1:])
        rows = measure(fields, metric)
    values, vectors = torch.linalg.eigh(rows @ rows.T)
    kept = (values >= 1e-7 * values[-1]).nonzero().flatten().flip(0)
    return values[kept], torch.tensordot(vectors[:, kept].T, fields, 1)


def best_threshold(training: Sample, held_out: Fields) -> float:
    """By the squared distance from the covariance of `held_out`, whose outer products add up to it.

    Of those within a standard error of the nearest, the one that shrinks least is taken: a real component that is
    spread over the windows is a worse fault than a chance one that is kept.
    """
    values, components = training.components
    judges, own, unseen = (measure(x, training.metric) for x in (held_out, components, training.unseen))
    thresholds = [training.threshold(rank) for rank in RANKS if rank < max(1, len(values))]
    # The distance is a sum over pairs of values, so evenly spread shares of the variance stand for all of it.
    variances = own.square().sum(0) + unseen.square().sum(0) + 1e-30
    marks = (torch.arange(JUDGED_VALUES).to(own) + 0.5) / JUDGED_VALUES * variances.sum()
    some, repeats = (
        torch.searchsorted(variances.cumsum(0), marks).clamp_max(len(variances) - 1).unique(return_counts=True)
    )
    judges, own, unseen = (x[:, some] * (repeats / variances[some]).sqrt() for x in (judges, own, unseen))
    taper, whole, hidden = training.taper(some), own.T @ own, unseen.T @ unseen

    def distances(threshold: float) -> Float[Tensor, " judges"]:
        given_up = own * (threshold / values).clamp_max(1)[:, None]
        covariance = torch.addcmul(whole - (rest := given_up.T @ given_up), taper, rest + hidden)
        return covariance.square().sum() - 2 * len(judges) * (judges @ covariance * judges).sum(1)

    scores = torch.stack([distances(threshold) for threshold in thresholds])
    losses = scores - scores[scores.mean(1).argmin()]
    return thresholds[int((losses.mean(1) <= losses.std(1) / len(judges) ** 0.5).nonzero().max())]


def steadied(
    components: Fields,
    remainder: Fields,
    unseen: Fields,
    subjects: Fields,
    weight: Float[Tensor, "*knots"],
    metric: Tensor,
) -> Fields:
    """The remainder, rescaled so that the variance at each knot is shrunk towards its neighbours' by empirical Bayes.

    The sampling error of a log variance comes from the subjects' fourth moments. So a peak that one mismatched sulcus
    makes is mostly taken out, and one at an edge that all subjects share is kept. `metric` is `image_metric`.
    """
    squares = subjects.square().sum(1)
    variance = squares.mean(0).clamp_min(1e-30)
    total, count = separable.blurred(torch.stack([weight * variance, weight]), [NEIGHBOURS] * weight.dim())
    excess, error = (variance * count / total).log(), (squares / variance).var(0) / len(squares)
    info = torch.linalg.matrix_power(metric.movedim((0, 1), (-2, -1)), 4).diagonal(0, -2, -1).mean(-1)
    real = ((excess.square() - error) * weight).sum().clamp_min(0) / weight.sum()
    error = error * GUESSWORK / (1 + (info * weight.sum() / (info * weight).sum()) ** 2)
    wanted = variance * (-excess * error / (error + real + 1e-12)).exp() * len(squares) / (len(squares) - 1)
    whole, rest, hidden = (x.square().sum((0, 1)) for x in (components, remainder, unseen))
    return remainder * ((wanted + hidden - whole) / rest.clamp_min(1e-30)).clamp(0.25, 4).sqrt()


def measure(fields: Fields, metric: Tensor) -> Float[Tensor, "k values"]:
    """Rows whose plain inner products are those of the fields. `metric` is `[d, d, *knots]`, or `[*knots]`."""
    if metric.dim() < fields.dim():
        return (fields * metric).flatten(1)
    first, *others = zip(metric.unbind(1), fields.split(1, 1), strict=True)
    return reduce(lambda total, pair: total.addcmul_(*pair), others, first[0] * first[1]).flatten(1)


def at_voxels(basis: Basis, fields: Fields) -> Float[Tensor, "*grid d d"]:
    """`pointwise` for fields at the knots. It is found halfway between them too, and is linear in between."""
    between = separable.tensors(
        [separable.spline_within(*x) for x in zip(basis.knots, basis.samples, basis.bounds, strict=True)], fields
    )
    tensors = torch.stack([pointwise(separable.apply(between, part)) for part in fields.split(32)]).sum(0)
    sizes, dim = [high - low + 1 for low, high in basis.box], basis.grid.dim
    flat = tensors.flatten(-2).movedim(-1, 0)[None]
    within = interpolate(flat, sizes, mode="bilinear" if dim == 2 else "trilinear", align_corners=True)
    margins = [x for (low, high), n in zip(basis.box, basis.grid.shape, strict=True) for x in (n - 1 - high, low)]
    return torch.nn.functional.pad(within, margins[::-1], mode="replicate")[0].movedim(0, -1).unflatten(-1, (dim, dim))


def image_metric(hessian: Hessian) -> Float[Tensor, "d d *knots"]:
    """Halfway between plain lengths and the images' information about a displacement, at each knot.

    Under it, variation counts for more where the images show it: a ventricle's wall for much, sliding along an edge or
    the guesswork of matching sulci for little.
    """
    basis, level = hessian.reference.scale.transform.basis, hessian.reference.scale.level
    slopes = hessian.slopes[0]
    tensors = knot_level(basis).from_level(level, slopes * slopes[:, None]).movedim((0, 1), (-2, -1))
    values, axes = torch.linalg.eigh(tensors)
    roots = (values.clamp_min(0) / values.mean() + BACKGROUND) ** 0.25
    return ((axes * roots[..., None, :]) @ axes.mT).movedim((-2, -1), (0, 1))
