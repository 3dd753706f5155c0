"""The covariates of new subjects, from `--table` or from `--covariates age=70,sex=F`."""

from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..estimation.fit import FittedModel
from .subject_table import SubjectTable


def listed(options: Sequence[str] | None) -> list[str]:
    """An option may be repeated, and may list several things between commas."""
    return [word.strip() for option in options or () for word in option.split(",") if word.strip()]


def given_covariates(
    fit: FittedModel, values: Sequence[str] | None, table: SubjectTable | None = None
) -> dict[str, Any] | None:
    """Those of the fit. `values` serve all subjects, and the `table` gives the rest."""
    levels, found = {} if fit.covariates is None else fit.covariates.levels, dict[str, Any]()
    for entry in listed(values):
        name, equals, value = map(str.strip, entry.partition("="))
        if not equals or name not in levels:
            wanted = ",".join(f"{known}=..." for known in levels) or "none"
            raise InputError(f"--covariates cannot take {entry!r}. This fit has: {wanted}.")
        found[name] = value
    if table is not None:
        if not levels:
            raise InputError("This fit was made without covariates, so it has no use for --table.")
        found |= table.covariates([f"C({name})" if own else name for name, own in levels.items() if name not in found])
    return found or None
