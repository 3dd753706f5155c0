"""The result of `estimate`."""

from dataclasses import dataclass, fields
from typing import Self

from ..estimation.fit import FittedModel


@dataclass(frozen=True, kw_only=True)
class Fit(FittedModel):
    @classmethod
    def of(cls, model: FittedModel) -> Self:
        return cls(**{field.name: getattr(model, field.name) for field in fields(model)})
