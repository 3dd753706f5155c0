"""The settings of the noise models, under `model.registration_model`. This file needs no mermaid."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ..estimation.estimate import MAX_PHASES
from ..registration.affine import Motion
from .noise_settings import NoiseSettings as NoiseSettings
from .sections import Section, read_sections, record_section


class MomentumSettings(Section):
    """The initial momentum, which drives the drift that all images share."""

    file: str | None = Field(None, description="a .npy file, or a .npz file with `momentum`, of shape [d, *image]")
    freeze: bool = Field(False, description="keep the momentum as given; with none given there is no drift")


class EstimationSettings(Section):
    """How the noise is fitted."""

    method: Literal["likelihood", "mean", "variance"] | None = Field(
        None, description="the estimator; likelihood for several targets and mean for one, unless given"
    )
    warm_start: bool = Field(True, description="start mermaid's optimizer from the solution of our own solver")
    template: Literal["source", "estimate"] = Field("source", description="whether the source is the template")
    mask: str | None = Field(None, description="an image or .npy file that is 0 where the images are to be ignored")
    pose: Motion = Field("rigid", description="what is position in the scanner, and so no variability")
    intervals: list[Annotated[float, Field(gt=0)]] | None = Field(
        None, description="the time from each source to its target, for longitudinal pairs"
    )
    learn: list[Literal["centres", "width"]] = Field([], description="parts of the layout to fit too")
    anisotropic: bool = Field(False, description="fit one amplitude along each axis")
    phases: int = Field(1, ge=1, le=MAX_PHASES, description="fit one amplitude in each of this many spans of time")


class SamplingSettings(Section):
    """The paths that the stochastic model draws."""

    count: int = Field(32, ge=1, le=100_000, description="the number of paths")
    seed: int = Field(0, ge=0, description="path i depends on this and on i alone")
    steps: int = Field(8, ge=1, le=4096, description="Wiener increments along each path")


@dataclass(frozen=True)
class Settings:
    """All sections of the noise models."""

    noise: NoiseSettings
    momentum: MomentumSettings
    estimation: EstimationSettings
    sampling: SamplingSettings

    @classmethod
    def parse(cls, model: Mapping[str, Any]) -> Self:
        """From the JSON value of `model.registration_model`."""
        return cls(**read_sections(model, cls.__annotations__))

    def record(self, params: Any) -> None:
        """Lets mermaid's `ParameterDict` for `model.registration_model` write these settings out."""
        for name, section in vars(self).items():
            record_section(params, name, section)
