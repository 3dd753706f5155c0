"""The drift that subjects share when each has its own baseline and interval."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..registration.prior import LowRankPrior
from .dataset import Dataset
from .drift import Drifter
from .observations import Observations
from .stack import ImageStack
from .template import complete_images

HORIZONS = 5
"""A geodesic that does not fold is a quartic in time to well under a tenth of a voxel."""


class DriftedBaselines:
    """Gives subjects' baselines, each moved by the drift for its own interval. The drift is a polynomial in time."""

    def __init__(self, dataset: Dataset, baselines: ImageStack, momentum: Tensor | None) -> None:
        longest = float(dataset.times.max())
        self.drifter, self.baselines = Drifter(replace(dataset.drift_model(momentum), time=longest)), baselines
        horizons = np.linspace(0, 1, HORIZONS)
        self.moves = torch.stack([self.drifter.displacement(longest * t) for t in horizons[1:]])
        through = np.vander(dataset.times.cpu().numpy() / longest, HORIZONS) @ np.linalg.inv(np.vander(horizons))
        self.weights = torch.from_numpy(through[:, 1:]).to(self.moves)

    def __call__(self, subjects: Sequence[int]) -> Tensor:
        moves = torch.tensordot(self.weights[list(subjects)], self.moves, 1)
        return self.drifter.carry(complete_images(self.baselines, subjects), moves)


def common_drift(groups: Sequence[Observations], prior: LowRankPrior, mean_time: float) -> Tensor:
    """The displacement per unit time that all subjects share, by generalised least squares."""
    every = torch.arange(len(prior.variances), device=prior.variances.device)
    normal, right = prior.precision_block(every) * mean_time**2, torch.zeros_like(prior.variances)
    for group in groups:
        projection = group.projection.double()
        through = projection @ prior.factors.T
        covariance = ((projection * prior.variances) @ projection.T + through @ through.T) * (group.time / mean_time)
        factor = torch.linalg.cholesky(covariance + torch.diag(torch.ones_like(group.eigenvalues)))
        white = torch.linalg.solve_triangular(
            factor, torch.cat([projection * group.time, group.values.sum(0)[:, None]], 1), upper=False
        )
        normal = torch.addmm(normal, white[:, :-1].T, white[:, :-1], alpha=len(group.subjects))
        right += white[:, -1] @ white[:, :-1]
    drift: Tensor = torch.linalg.solve(normal, right)
    return drift
