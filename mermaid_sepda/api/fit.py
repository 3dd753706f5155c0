"""The result of `estimate`, and what can be asked of it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..analysis import sampling
from ..analysis.cohort import CohortEffects
from ..analysis.effects import Effects
from ..analysis.forecast import forecast
from ..analysis.normative import Normative
from ..analysis.regions import region_table, template_labels, volume_table
from ..analysis.scores import Scores, score
from ..analysis.subjects import Subjects, atlas_of
from ..dynamics.sampler import Draws
from ..errors import InputError
from ..estimation.fit import FittedModel
from ..estimation.storage import from_arrays
from ..geometry.arrays import Array, same_kind
from ..parallel import Client

if TYPE_CHECKING:
    from ..plugin.image_io import Geometry


@dataclass(frozen=True, kw_only=True)
class Fit(FittedModel):
    """A model of a cohort: subject = template(map), with the map a stochastic flow of `noise` and `momentum`.

    `FittedModel` describes the fields. Arrays are NumPy or torch, as the images were.
    """

    geometry: "Geometry | None" = None
    """Where the grid stands in the world, for a fit that was loaded from a folder."""

    @classmethod
    def of(cls, model: FittedModel, geometry: "Geometry | None" = None) -> Self:
        return cls(**{field.name: getattr(model, field.name) for field in fields(FittedModel)}, geometry=geometry)

    def sample(
        self, count: int, seed: int | None = None, covariates: Any = None, *, appearance: bool = False, **options: Any
    ) -> Draws:
        """Draws `count` new subjects: images `[count, *grid]` and their maps `[count, d, *grid]` in units.

        They have the given `covariates`: a column or a single value of each. Else those of random fitted subjects.
        With `appearance` they also vary in gain and offset as the cohort does, and have its residual texture.
        `options` go to `simulate`, such as `first`, `time` and `client`.
        """
        return sampling.sample(self, count, seed, covariates, appearance, **options)

    @property
    def subjects(self) -> Subjects:
        """The maps of the images that were fitted. That of a stray is the identity."""
        atlas_of(self)
        assert self.registered is not None
        return Subjects(self, self.registered)

    def score(self, images: Any, covariates: Any = None, *, client: Client | None = None) -> Scores:
        """Holds new subjects `[n, *grid]` against the cohort, given their `covariates` if it has any.

        Returns corrected p-values, signed z-maps and the subjects' maps. The fit does not change.
        """
        return score(self._cohort, self._normative, images, covariates, client)

    @cached_property
    def effects(self) -> Effects:
        """Of each covariate on the local volume, by its name. Each is worked out when it is first read."""
        return Effects(self._cohort)

    def regions(self, labels: Any) -> Any:
        """A DataFrame with a row for each label but 0: the mean `volume` and its `sd` in physical units, and each
        effect in per cent for each unit, all with 95% limits. p-values are not corrected for the number of labels.

        `labels` are `[*grid]` on the template, or a dict from the index of some fitted images to their own labels.
        """
        return region_table(self._cohort, labels)

    def volumes(self, labels: Any) -> Any:
        """A DataFrame of each subject's volume of each label, in physical units. `labels` are as for `regions`."""
        return volume_table(self._cohort, labels)

    def template_labels(self, labels: Mapping[int, Any]) -> Array:
        """`[*grid]`: the majority of some fitted images' labels, by their index, carried to the template."""
        return same_kind(template_labels(self._cohort, labels), self.template)

    def forecast(
        self, images: Any, times: Any, at: float, count: int, seed: int | None = None, covariates: Any = None
    ) -> Draws:
        """Draws `count` scans of one person at the time `at`, from their visits `[n, *grid]` at `times`.

        Returns images `[count, *grid]` and maps `[count, d, *grid]` in units, with image = last visit(map). They
        include the error of that future visit. A fit with `covariates` needs this person's.
        """
        return forecast(self._cohort, images, times, at, count, seed, covariates)

    @cached_property
    def _cohort(self) -> CohortEffects:
        return CohortEffects(self)

    @cached_property
    def _normative(self) -> Normative:
        return Normative.of(self._cohort)

    def save(self, folder: str | PathLike[str], geometry: "Geometry | None" = None, overwrite: bool = False) -> None:
        """Writes the folder that `sepda estimate` would, report included. It holds no pickles.

        `geometry` places the images in the world. With `overwrite`, the files of an earlier fit there are replaced.
        """
        from ..report.fit import save_fit

        save_fit(self, Path(folder), geometry or self.geometry, overwrite)


def load_fit(folder: str | PathLike[str]) -> Fit:
    """The fit that `Fit.save` or `sepda estimate` wrote to `folder`, with NumPy arrays."""
    from ..report.format1 import migrated
    from ..report.record import model_arrays
    from ..report.result import load_result

    result = load_result(folder)
    if (command := result.record.get("command")) != "estimate":
        raise InputError(f"{folder} holds the results of sepda {command}, not a fit.")
    if result.record["version"] == 1:
        return Fit.of(migrated(result), result.geometry)
    with model_arrays(result.folder) as arrays:
        return Fit.of(from_arrays(arrays), result.geometry)
