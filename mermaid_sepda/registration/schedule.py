"""A pair from start to finish: the search, the coarse levels, the checks and the fine levels."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..errors import ConvergenceError
from .affine import Affine, Motion, identity
from .blank import Blank
from .checks import Checks, check
from .continuation import Solution, begin, descend, finish, resolutions
from .deformation import Waves
from .likelihood import Likelihood
from .moments import Moments
from .mutual_information import mutual_information
from .pair import Pair
from .search import ALIKE, LOCAL, affine_likeness, find_start, fit_affine, moments_under, refine_start
from .shooting import Shooting
from .similarities import Automatic, Multimodal
from .spectrum import Spectrum
from .stage import Run, Stage

COARSE_LEVELS = 2
"""These decide which optimum is found, at a small share of the cost."""
SAME_SIGN = 0.98
"""The mean sign of the shared edges. One contrast reaches 0.99 in two people, and a false alarm costs only time."""
UNLIKE = 0.17
"""In standard deviations, between the quantiles. Two contrasts reach 0.23 and more, and one stays mostly below 0.15."""


@dataclass(frozen=True)
class Model:
    """What is fitted. A `start` matrix replaces the search for one, and a `momentum` the coarse levels too."""

    motion: Motion
    modes: Waves
    likelihood: Likelihood
    spectrum: Spectrum
    start: Tensor | None = None
    momentum: Tensor | None = None


@dataclass(frozen=True)
class Trial:
    """One reading of a pair, fitted on the coarse levels."""

    pair: Pair
    model: Model
    stage: Stage
    history: list[float]


def solve_pair(pair: Pair, model: Model, run: Run) -> tuple[Solution, Checks]:
    if model.momentum is not None or (model.start is None and _identical(pair)):
        stage = descend(pair, _resumed(pair, model), [math.inf], run)
        return finish(stage, run), check(pair, stage)
    matrix, skipped = _start(pair, model)
    best = _coarse(pair, model, matrix, skipped, run)
    if isinstance(model.likelihood, Automatic) and _other_contrast(pair, matrix):
        other = replace(model, likelihood=Multimodal())
        best = _better(_coarse(pair, other, *_refined(pair, other, matrix, other.likelihood), run), best, 4)
    if (blank := Blank.of(pair)) is not None:
        matrix, skipped = _start(blank.masked, best.model)
        if blank.remains(matrix):
            best = _better(_coarse(blank.masked, best.model, matrix, skipped, run), best, 2)
    pair, stage, run.history[:] = best.pair, best.stage, best.history
    checks = check(pair, stage)
    if not checks.corresponds and model.start is None and run.steps_left > 0:
        raise ConvergenceError(checks.failure)
    return finish(descend(pair, stage, resolutions(pair)[COARSE_LEVELS:], run), run), checks


def _identical(pair: Pair) -> bool:
    """Up to a gain and an offset. Such images need no coarse levels, whose blur would only lead them astray."""
    sign = (pair.source.flatten() @ pair.target.flatten()).sign()
    return bool(torch.addcmul(pair.source, sign, pair.target, value=-1).abs_().max() < 2e-4)


def _other_contrast(pair: Pair, matrix: Tensor) -> bool:
    """Whether edges differ in sign under the affine `matrix`, or no gain and offset make the two histograms alike.

    The first needs a good start. The second misses a contrast that only swaps the intensities of two tissues.
    """
    if abs(moments_under(pair.view(4 * resolutions(pair)[0]), matrix).polarity) < SAME_SIGN:
        return True
    source, target = (np.quantile(x, np.linspace(0.02, 0.98, 33)) for x in pair.tissue)
    return bool(np.ptp(source) * np.ptp(target) > 0 and 2 * (1 - np.corrcoef(source, target)[0, 1]) > UNLIKE**2)


def _start(pair: Pair, model: Model) -> tuple[Tensor, int]:
    """The affine part, and how many levels to skip. Images that share little but fine texture mislead when blurred."""
    if model.motion == "none":
        return _given(pair, model), 0
    if model.start is None:
        matrix = find_start(pair, model.motion, LOCAL)
    else:
        matrix = fit_affine(pair.view(resolutions(pair)[0]), model.start[None], model.motion, LOCAL)
    found = (matrix, 0) if affine_likeness(pair, matrix) > ALIKE else _refined(pair, model, matrix, LOCAL)
    return _refined(pair, model, found[0], Multimodal()) if model.likelihood.across_contrasts else found


def _refined(pair: Pair, model: Model, matrix: Tensor, likelihood: Likelihood) -> tuple[Tensor, int]:
    """As `_start`, at the second level."""
    if model.motion == "none":
        return matrix, 0
    guesses = None if model.start is None else model.start[None]
    return refine_start(pair, matrix, model.motion, likelihood, guesses), int(len(resolutions(pair)) > COARSE_LEVELS)


def _given(pair: Pair, model: Model) -> Tensor:
    return identity(pair.grid.dim, pair.source) if model.start is None else model.start[None]


def _still(pair: Pair, model: Model, matrix: Tensor) -> Stage:
    affine = Affine(pair.grid, pair.grid.axes, matrix, model.motion)
    return begin(pair, affine, model.modes, model.likelihood, model.spectrum)


def _coarse(pair: Pair, model: Model, matrix: Tensor, skipped: int, run: Run) -> Trial:
    aside = replace(run, history=[])
    stage = descend(pair, _still(pair, model, matrix), resolutions(pair)[skipped:COARSE_LEVELS], aside)
    return Trial(pair, model, stage, aside.history)


def _resumed(pair: Pair, model: Model) -> Stage:
    stage = _still(pair, model, _given(pair, model)).with_modes(len(model.modes))
    if model.momentum is None:
        return stage
    assert isinstance(stage.deformation, Shooting)
    of_modes = stage.deformation.synthesis.coefficients(model.momentum).view(1, -1)
    return replace(stage, unknowns=torch.cat([stage.deformation.split(stage.unknowns)[0], of_modes], 1))


def _better(rival: Trial, trial: Trial, finer: int) -> Trial:
    """By local and global mutual information, on the points that both maps keep within the rival's data."""
    view = rival.pair.view(finer * resolutions(rival.pair)[0])
    points = torch.cat([rival.stage.points(view), trial.stage.points(view)])
    images = view.overlap(points)
    at = replace(images, weight=images.weight.amin(0, keepdim=True)).compare(points)
    scores = Moments(at).information + mutual_information(at)
    return rival if scores[0] > scores[1] else trial
