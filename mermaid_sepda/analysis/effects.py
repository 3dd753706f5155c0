"""What goes with a covariate: maps of volume change, with p-values corrected for all places by permutation.

The subjects' log-Jacobians are regressed on the covariates. Each place is tested as it is, and by the local tests of
`local`, which see a small change through the normal variation around it. The null distribution of the largest
statistic comes from Freedman and Lane's (1983) permutations of the residuals, or for a mean from changing their signs.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..estimation.distributions import normal_deviate, t_limit, two_sided_p
from ..estimation.regression import Regression
from ..estimation.space import knot_level
from ..geometry.arrays import Array, same_kind
from ..parallel import torch_has_the_cores
from .cohort import CohortEffects
from .local import WIDTHS, LocalTests, corrected
from .regions import SUBJECTS_AT_ONCE

PERMUTATIONS, AT_ONCE = 2000, 100
"""They give a p of 0.05 to a tenth of itself."""
SEEN_PLAINLY = 1.0
"""A local test counts only where the plain z has its sign and this size, so that it marks no unchanged place."""


@dataclass(frozen=True, eq=False)
class Responses:
    """For each subject: the log volume change on the atlas's lattice, and the velocity that it comes from."""

    cohort: CohortEffects
    regression: Regression
    velocities: Float[Tensor, "n size"]
    measure: Callable[[slice], Tensor]

    @cached_property
    def logs(self) -> Float[Tensor, "n *lattice"]:
        starts = range(0, len(self.velocities), SUBJECTS_AT_ONCE)
        return torch.cat([self.measure(slice(i, i + SUBJECTS_AT_ONCE)) for i in starts])

    @cached_property
    def features(self) -> Float[Tensor, "n 1+widths places"]:
        """The plain response at each knot of the anatomy, and the local tests. No covariate has a part in them."""
        atlas, tests = self.cohort.atlas, LocalTests(self.cohort.atlas)
        plain = knot_level(atlas.basis).from_level(atlas.lattice, self.logs)
        # The second moment about zero stays as it is when subjects are permuted or their signs changed.
        rows = self.velocities * self.regression.weights.sqrt()[:, None]
        local = tests.dilations(tests.precision(rows).precision(self.velocities))
        return torch.cat([plain[:, None], local], 1)[..., self.cohort.compared]


@dataclass(frozen=True, eq=False)
class Effect:
    """Of one covariate, with the others held fixed. Maps are `[*grid]` on the template's grid.

    For a category it is the difference from the reference level. With several levels, `p_value` and `p_map` cover all
    of them, and the other fields are those of the level that differs most.
    """

    name: str
    responses: Responses = field(repr=False)
    columns: tuple[int, ...] = field(repr=False)

    @cached_property
    def log_jacobian(self) -> Array:
        """The change in the logarithm of the local volume, for each unit of the covariate."""
        return self._map(self._slope)

    @cached_property
    def standard_error(self) -> Array:
        """Infinite where too few subjects have data."""
        cohort, error = self.responses.cohort, torch.as_tensor(self._map(self._error)).abs()
        short = cohort.atlas.on_template(1 - cohort.covered[None].to(cohort.atlas.reference))[0] > 0.5
        return same_kind(error.masked_fill(short.to(error.device), torch.inf), self.log_jacobian)

    @cached_property
    def interval(self) -> Array:
        """95% limits of `log_jacobian`, `[*grid, 2]`."""
        half = t_limit(self.responses.regression.degrees) * torch.as_tensor(self.standard_error)
        middle = torch.as_tensor(self.log_jacobian)
        return same_kind(torch.stack([middle - half, middle + half], -1), self.log_jacobian)

    @cached_property
    def z_map(self) -> Array:
        """`log_jacobian` over its standard error, as a normal deviate; 0 where no test is made."""
        t = (self._slope / self._error.clamp_min(1e-20)).double().cpu().numpy()
        z = normal_deviate(t, self.responses.regression.degrees)
        return self._map(torch.from_numpy(z).to(self._slope), self.responses.cohort.tested)

    @cached_property
    def p_map(self) -> Array:
        """Corrected for all places."""
        cohort, (statistics, null) = self.responses.cohort, self._test
        at_knots = torch.zeros_like(cohort.compared, dtype=null.dtype).masked_scatter_(
            cohort.compared, statistics.amax(0)
        )
        voxels = knot_level(cohort.atlas.basis).at_voxels(at_knots[None]) * cohort.tested
        voxels *= statistics.max() / voxels.max().clamp_min(1e-20)  # the peak lies between voxels
        return same_kind(
            corrected(cohort.atlas.on_template(voxels)[0].clamp_max(statistics.max()), null), cohort.fit.template
        )

    @property
    def p_value(self) -> float:
        """Is there an effect at any place?"""
        return float(corrected(self._test[0].max()[None], self._test[1]))

    @property
    def variability(self) -> tuple[float, float, float, float]:
        """The factor by which a unit multiplies the subjects' overall random deformation, its 95% limits, and p."""
        regression = self.responses.regression
        sizes = self.responses.cohort.log_sizes(regression, self.responses.velocities)
        slope = float(regression.coefficients(sizes)[self._column])
        error = float((regression.covariance[self._column, self._column] * regression.variance(sizes)).sqrt()) + 1e-30
        half = t_limit(regression.degrees) * error
        low, factor, high = np.exp([slope - half, slope, slope + half]).tolist()
        return factor, low, high, float(two_sided_p(slope / error, regression.degrees))

    @property
    def _column(self) -> int:
        return self.columns[int(self._test[0].amax(1).argmax())] if len(self.columns) > 1 else self.columns[0]

    @cached_property
    def _slope(self) -> Tensor:
        return self.responses.regression.coefficients(self.responses.logs)[self._column]

    @cached_property
    def _error(self) -> Tensor:
        regression, j = self.responses.regression, self._column
        return (regression.covariance[j, j] * regression.variance(self.responses.logs)).sqrt()

    def _map(self, values: Tensor, within: Tensor | float = 1.0) -> Array:
        cohort = self.responses.cohort
        voxels = cohort.atlas.lattice.at_voxels(values[None])
        return same_kind(cohort.atlas.on_template(voxels * within)[0], cohort.fit.template)

    @cached_property
    @torch_has_the_cores()
    def _test(self) -> tuple[Float[Tensor, "columns places"], Float[Tensor, " permutations"]]:
        """The statistic of each column at each place, and the largest of them under each permutation."""
        regression, features, tested = self.responses.regression, self.responses.features, list(self.columns)
        root, count = regression.weights.sqrt()[:, None], len(features)
        design, values = regression.design * root, features.flatten(1) * root
        nuisance = torch.linalg.qr(design[:, [j for j in range(design.shape[1]) if j not in tested]])[0]
        residuals = values - nuisance @ (nuisance.T @ values)
        contrasts = torch.nn.functional.normalize(regression.covariance[tested] @ design.T)
        rows, total = torch.cat([contrasts, torch.linalg.qr(design)[0].T]), residuals.square().sum(0)

        def statistics(shuffled: Float[Tensor, "m rows n"]) -> Float[Tensor, "m columns places"]:
            products = shuffled @ residuals
            variance = (total - products[:, len(tested) :].square().sum(1)).clamp_min(1e-6 * total + 1e-30)
            t = products[:, : len(tested)] * (regression.degrees / variance).sqrt()[:, None]
            plain, local = t.unflatten(2, features.shape[1:]).split([1, len(WIDTHS)], 2)
            return torch.maximum(
                plain.abs(), (local * plain.sign() * (plain.abs() > SEEN_PLAINLY)).amax(2, keepdim=True)
            )[:, :, 0]

        rng, null = np.random.default_rng(0), []
        for _ in range(PERMUTATIONS // AT_ONCE):
            if 0 in tested:
                shuffled = rows * torch.from_numpy(rng.choice([-1.0, 1.0], (AT_ONCE, 1, count))).to(rows)
            else:
                orders = torch.from_numpy(rng.permuted(np.tile(np.arange(count), (AT_ONCE, 1)), axis=1))
                shuffled = rows[:, orders.to(rows.device)].transpose(0, 1)
            null.append(statistics(shuffled).flatten(1).amax(1))
        return statistics(rows[None])[0], torch.cat(null)


class Effects(Mapping[str, Effect]):
    """By covariate, and as "site[B]" by level. A longitudinal fit adds "time", and "time:site" for effects on it."""

    def __init__(self, cohort: CohortEffects) -> None:
        fit, self._effects = cohort.fit, dict[str, Effect]()
        columns: dict[str, list[int]] = {}
        for j, (name, level) in enumerate([] if fit.covariates is None else fit.covariates.terms, 1):
            columns.setdefault(name, []).append(j)
            columns |= {} if level is None else {f"{name}[{level}]": [j]}
        if columns:
            sizes = Responses(cohort, cohort.regression, cohort.velocities, cohort.log_jacobians)
            self._effects |= {name: Effect(name, sizes, tuple(own)) for name, own in columns.items()}
        if (change := fit.change) is not None:
            rates = Responses(
                cohort,
                change.regression(fit.covariates),
                change.slopes,
                lambda rows: cohort.atlas.log_rates(change.slopes[rows]),
            )
            named = {"time": [0]} | {f"time:{name}": own for name, own in columns.items()}
            self._effects |= {name: Effect(name, rates, tuple(own)) for name, own in named.items()}

    def __getitem__(self, name: str) -> Effect:
        if name not in self._effects:
            raise KeyError(f"The fit has no effect {name!r}. It has: {', '.join(self) or 'none; give covariates'}.")
        return self._effects[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._effects)

    def __len__(self) -> int:
        return len(self._effects)
