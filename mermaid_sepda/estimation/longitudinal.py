"""The drift that subjects share when each has its own baseline and interval."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .cohort import Cohort
from .drift import Drifter
from .evidence import Evidence
from .prior import Prior
from .study import Study

HORIZONS = 5


class DriftedBaselines:
    """Gives subjects' baselines, each moved by the drift for its own interval. The drift is a polynomial in time."""

    def __init__(self, study: Study, baselines: Cohort, momentum: Tensor | None) -> None:
        longest = float(study.times.max())
        self.drifter, self.baselines = Drifter(replace(study.drift_model(momentum), time=longest)), baselines
        horizons = np.linspace(0, 1, HORIZONS)
        self.moves = torch.stack([self.drifter.displacement(longest * t) for t in horizons[1:]])
        through = np.vander(study.times.cpu().numpy() / longest, HORIZONS) @ np.linalg.inv(np.vander(horizons))
        self.weights = torch.from_numpy(through[:, 1:]).to(self.moves)

    def __call__(self, subjects: Sequence[int]) -> Tensor:
        moves = torch.tensordot(self.weights[list(subjects)], self.moves, 1)
        return self.drifter.carry(self.baselines.standardised(subjects), moves)


def common_drift(groups: Sequence[Evidence], prior: Prior, mean_time: float) -> Tensor:
    """The displacement per unit time that all subjects share, by generalised least squares."""
    normal, right = prior.precision * mean_time**2, torch.zeros_like(prior.spectrum)
    for group in groups:
        projection = group.projection.double()
        through = projection @ prior.columns.T
        covariance = ((projection * prior.spectrum) @ projection.T + through @ through.T) * (group.time / mean_time)
        factor = torch.linalg.cholesky(covariance + torch.diag(torch.ones_like(group.strengths)))
        white = torch.linalg.solve_triangular(
            factor, torch.cat([projection * group.time, group.readings.T], 1), upper=False
        )
        normal = torch.addmm(normal, white[:, :-1].T, white[:, :-1])
        right += white[:, -1] @ white[:, :-1]
    drift: Tensor = torch.linalg.solve(normal, right)
    return drift
