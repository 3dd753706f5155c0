"""Is a new scan abnormal, and where?"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..estimation.covariance import at_voxels
from ..estimation.space import knot_level
from ..geometry.arrays import Array, same_kind
from ..parallel import Client, torch_has_the_cores
from .cohort import CohortEffects
from .local import corrected
from .normative import SIZES, Normative
from .regions import regional_z
from .subjects import Subjects

UNDESCRIBED = 2.0
"""Times the largest residual of the fitted subjects, their worst twentieth aside."""
POSTERIOR_DRAWS = 128


@dataclass(frozen=True)
class Scores(Subjects):
    """New subjects held against a fit. Beside these fields they have the maps and log-Jacobians of `Subjects`."""

    p_values: Array
    """`[n]`: the chance that a normal subject is as abnormal at any place."""
    problems: Mapping[int, str]
    """The scans that the model cannot describe, and why. Their other results are not to be trusted."""
    cohort: CohortEffects = field(repr=False)
    design: Tensor = field(repr=False)
    z: Tensor = field(repr=False)
    """`[n, tests, *knots]`."""
    normative: Normative = field(repr=False)

    def __getitem__(self, rows: Any) -> "Scores":
        chosen = torch.arange(len(self))[[rows] if isinstance(rows, int) else rows].tolist()
        problems = {new: self.problems[old] for new, old in enumerate(chosen) if old in self.problems}
        parts = {name: getattr(self, name)[chosen] for name in ("registered", "p_values", "design", "z")}
        return replace(self, problems=problems, **parts)

    @property
    def threshold(self) -> float:
        """The size of z past which a place is abnormal at a corrected p of 0.05."""
        null = self.normative.null
        sizes = torch.linspace(0, 3 * float(null.max()), 3000).to(null)
        return float(sizes[(corrected(sizes, null) >= 0.05).sum().clamp_max(2999)])

    @cached_property
    def z_maps(self) -> Array:
        """`[n, *grid]` on the template's grid: of a local change of size at its likeliest width. Positive is larger."""
        return self._maps_of(self.z[:, SIZES])

    @cached_property
    def shift_maps(self) -> Array:
        """`[n, *grid]`: the size of the z of a local shift, at its likeliest width and axis."""
        return self._maps_of(self.z[:, SIZES.stop :].abs())

    @cached_property
    def covariances(self) -> Array:
        """`[n, *grid, d, d]` in physical units, at the template's voxels: the posterior of each map under the fitted
        covariance, for images like the cohort's. It is widened for a subject whose residuals are larger."""
        atlas, prior = self.cohort.atlas, self.normative.covariance
        draws = replace(atlas.hessians[-1], prior=prior).draws(POSTERIOR_DRAWS)[:, : len(prior.variances)]
        tensors = at_voxels(atlas.basis, atlas.basis.vectors(draws, atlas.basis.at_knots)) / POSTERIOR_DRAWS
        tensors = atlas.on_template(tensors.flatten(-2).movedim(-1, 0)).movedim(0, -1).view_as(tensors)
        scales = self.registered.excess.clamp_min(1) * atlas.grid.scale**2
        return same_kind(scales.view(-1, *[1] * tensors.dim()) * tensors, self.fit.template)

    def regions(self, labels: Any) -> Any:
        """A DataFrame with a row for each scan and label: its volume, the expected one, and z. See `Fit.regions`."""
        return regional_z(self.cohort, labels, self.registered, self.design)

    def _maps_of(self, z: Tensor) -> Array:
        atlas, level, maps = self.cohort.atlas, knot_level(self.cohort.atlas.basis), []
        for one in z * self.cohort.inside:
            widths = level.at_voxels(one)
            maps.append(widths.take_along_dim(widths.abs().max(0, keepdim=True).indices, 0)[0] * self.cohort.anatomy)
        return same_kind(atlas.on_template(torch.stack(maps)), self.fit.template)


@torch_has_the_cores()
def score(cohort: CohortEffects, normative: Normative, images: Any, covariates: Any, client: Client | None) -> Scores:
    most = UNDESCRIBED * max(1.0, float(cohort.registered.excess.quantile(0.95)))
    registered, problems = cohort.atlas.register(images, client, most)
    design = cohort.design(covariates, len(registered))
    for i in (registered.excess > most).nonzero().flatten().tolist():
        problems.setdefault(i, "it differs from the template by more than a deformation")
    sd = cohort.spread(design) * (1 + cohort.regression.leverage(design)).sqrt()
    z = normative.z((cohort.without_pose(registered.velocities) - design @ cohort.coefficients) / sd[:, None])
    p_values = same_kind(corrected(normative.largest(z, normative.inside), normative.null), cohort.fit.template)
    problems = dict(sorted(problems.items()))
    return Scores(cohort.fit, registered, p_values, problems, cohort, design, z, normative)
