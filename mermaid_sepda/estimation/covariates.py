"""A table of covariates as the columns of a linear model, each centred on the cohort's mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

SPARE_SUBJECTS = 4
"""Beyond one for each column and one for the mean: fewer leave no variance to test against."""
COLLINEAR = 1e-3
"""A column of which the others leave less than this share of the variance has a thirtyfold standard error."""


@dataclass(frozen=True)
class Covariates:
    """`levels` lists those of each categorical column, the reference first, and is None for a numeric one.

    `values` `[n, p]` has a column for each number, and for each level but the reference, less their `means`.
    """

    levels: Mapping[str, Sequence[str] | None]
    means: NDArray[np.float64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, table: Any, names: Sequence[str]) -> Self:
        """From a dict of columns or a DataFrame, with a row for each of `names`. The levels are sorted, unless the
        column is a pandas Categorical, which has its own order."""
        import pandas

        frame, levels = _frame(table, names), {}
        for name, column in frame.items():
            numeric = pandas.api.types.is_numeric_dtype(column) and not pandas.api.types.is_bool_dtype(column)
            kinds = column.astype("category").cat.remove_unused_categories().cat.categories
            levels[str(name)] = None if numeric else [str(kind) for kind in kinds]
            if len(kinds) < 2:
                raise InputError(
                    f"The covariate {name} is the same for every subject, so it has no effect to estimate."
                )
        unscaled = cls(levels, np.zeros(()), np.zeros(()))
        return replace(unscaled, values=unscaled.rows(table, names))

    @property
    def terms(self) -> list[tuple[str, str | None]]:
        """The covariate and the level of each column."""
        return [(name, level) for name, levels in self.levels.items() for level in (levels or [None, None])[1:]]  # type: ignore[list-item]

    @property
    def names(self) -> list[str]:
        return [name if level is None else f"{name}[{level}]" for name, level in self.terms]

    def of_subjects(self, rows: Sequence[int]) -> Self:
        """For these subjects, centred on them. Each column must say something that the others do not."""
        values = self.values[list(rows)]
        mean = values.mean(0)
        values = values - mean
        if len(values) < values.shape[1] + 1 + SPARE_SUBJECTS:
            raise InputError(
                f"{len(values)} subjects are too few for {values.shape[1]} columns of {', '.join(self.levels)}."
            )
        for j, name in enumerate(self.names):
            weights = np.linalg.lstsq(values[:, :j], values[:, j], rcond=None)[0]
            if np.square(values[:, j] - values[:, :j] @ weights).sum() <= COLLINEAR * np.square(values[:, j]).sum():
                sizes = abs(weights) * values[:, :j].std(0)
                others = [self.names[i] for i in np.flatnonzero(sizes > 0.05 * values[:, j].std())]
                cause = (
                    f"is collinear with {', '.join(others)}" if others else "is the same for every subject who counts"
                )
                raise InputError(f"The covariate {name} {cause}: leave it out.")
        return replace(self, means=self.means + mean, values=values)

    def rows(self, table: Any, names: Sequence[str]) -> NDArray[np.float64]:
        """The columns for other subjects. A single value in `table` serves all of them."""
        frame, columns = _frame(table, names, list(self.levels)), []
        for name, levels in self.levels.items():
            if levels is None:
                columns.append(_numbers(frame[name], name, names))
                continue
            given = frame[name].astype(str).to_numpy()
            for row in np.flatnonzero(~np.isin(given, levels))[:1]:
                raise InputError(f"{names[row]}: {name} is {given[row]!r}, but the fit knows only {', '.join(levels)}.")
            columns += [given == level for level in levels[1:]]
        return np.asarray(np.stack(columns, 1) - self.means, float)


def _frame(table: Any, names: Sequence[str], wanted: list[str] | None = None) -> Any:
    import pandas

    if not isinstance(table, Mapping | pandas.DataFrame) or not len(table.keys()):
        raise InputError("covariates must be a dict of columns or a DataFrame, with at least one column.")
    given, columns = {str(key): table[key] for key in table}, {}
    for name in wanted or given:
        if name not in given:
            raise InputError(f"covariates has no column {name}, which the fit was made with.")
        values = given[name].tolist() if hasattr(given[name], "numpy") else given[name]
        column = pandas.Series([values] * len(names) if np.ndim(values) == 0 else values).reset_index(drop=True)
        if len(column) != len(names):
            raise InputError(f"The covariate {name} has {len(column)} values for {len(names)} subjects.")
        for row in np.flatnonzero(column.isna() | (column.astype(str).str.strip() == ""))[:1]:
            raise InputError(f"{names[row]}: the covariate {name} is missing.")
        columns[name] = column.infer_objects()
    return pandas.DataFrame(columns)


def _numbers(column: Any, name: str, names: Sequence[str]) -> NDArray[np.float64]:
    import pandas

    numbers = pandas.to_numeric(column, errors="coerce").to_numpy(float)
    for row in np.flatnonzero(~np.isfinite(numbers))[:1]:
        raise InputError(f"{names[row]}: the covariate {name} is {column[row]!r}, not a finite number.")
    return np.asarray(numbers)
