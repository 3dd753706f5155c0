"""The settings of the noise models, under `model.registration_model`. This file needs no mermaid."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, model_validator

from ..errors import InputError
from ..geometry.grid import Grid
from ..noise.base import Noise
from ..noise.families import BSplineNoise, GaussianNoise, RadialNoise, SinusoidalNoise
from ..noise.lattices import hexagonal_lattice, square_lattice
from .sections import ROOT, Section, read_sections, record_section

RADIAL: dict[str, type[RadialNoise]] = {"gaussian": GaussianNoise, "bspline": BSplineNoise}
PITCH = {("square", 2): 0.2, ("hexagonal", 2): 0.18, ("square", 3): 0.25, ("hexagonal", 3): 0.25}
"""The default distance between centres, which gives about as many profiles as the paper has in 2D, and 27 in 3D."""


def _numbers(value: Any) -> Any:
    """A number, or a rectangular list of them at any depth."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("every row must have the same length.") from None
    if array.dtype.kind not in "iuf" or not array.size or not np.isfinite(array).all():
        raise ValueError(f"must be a finite number or a list of them, not {value!r:.60}.")
    return array.astype(float).tolist()


def _positive(value: Any) -> Any:
    if np.min(numbers := _numbers(value)) <= 0:
        raise ValueError(f"must be greater than 0, not {value!r:.60}.")
    return numbers


Numbers = Annotated[Any, BeforeValidator(_numbers)]
Positive = Annotated[Any, BeforeValidator(_positive)]


class NoiseSettings(Section):
    """The noise fields. Lengths are in units where the image's longest side is 1."""

    type: Literal["gaussian", "bspline", "sinusoidal"] = Field("gaussian", description="the shape of the profiles")
    lattice: Literal["square", "hexagonal"] | None = Field(None, description="a regular layout of the centres")
    pitch: float | None = Field(None, gt=0, le=2, description="the distance between neighbours in the lattice")
    centres: Numbers | None = Field(None, description="one row of coordinates for each profile, in array-axis order")
    width: Positive | None = Field(None, description="one width, or one for each centre")
    order: int | None = Field(None, ge=1, le=45, description="sinusoidal waves along each axis")
    amplitudes: Numbers | None = Field(None, description="one amplitude, or one for each profile")
    duration: float = Field(1.0, gt=0, description="the time that amplitudes given in phases span")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        foreign = ("lattice", "pitch", "centres", "width") if self.type == "sinusoidal" else ("order",)
        for key in foreign:
            if getattr(self, key) is not None:
                raise ValueError(f'"{key}" does not apply to type "{self.type}".')
        if self.centres is not None and (self.lattice or self.pitch):
            raise ValueError('give either "centres", or "lattice" and "pitch".')
        return self

    @property
    def automatic(self) -> bool:
        """Whether the layout is left open, so that a cohort can choose it."""
        given = self.lattice, self.pitch, self.centres, self.width, self.amplitudes
        return self.type == "gaussian" and all(value is None for value in given)

    def build(self, grid: Grid) -> Noise:
        """The noise on an image of this grid. What is left open follows the paper: a hexagonal lattice, or order 4."""
        try:
            noise = self._family(grid)
            noise.lengths(grid)
            if self.amplitudes is not None:
                noise.table(torch.empty(0), grid.dim)
        except InputError as error:
            raise InputError(f"Setting {ROOT}.noise: {error}") from None
        return noise

    def _family(self, grid: Grid) -> Noise:
        if self.type == "sinusoidal":
            return SinusoidalNoise(self.order or 6 - grid.dim, self.amplitudes, self.duration)
        lattice = self.lattice or "hexagonal"
        pitch = self.pitch or PITCH[lattice, grid.dim]
        lay = square_lattice if lattice == "square" else hexagonal_lattice
        centres = lay(pitch, grid.extent, margin=0.55 * pitch) if self.centres is None else self.centres
        family = RADIAL[self.type]
        width = pitch / 2 / family.GAUSSIAN_WIDTH if self.width is None else self.width
        return family(centres, width, self.amplitudes, self.duration)

    @classmethod
    def describing(cls, noise: Noise) -> Self:
        """The settings that build `noise` again."""
        if isinstance(noise, RadialNoise):
            kind = next(name for name, family in RADIAL.items() if isinstance(noise, family))
            layout = {"type": kind, "centres": noise.centres, "width": noise.width}
        else:
            layout = {"type": "sinusoidal", "order": getattr(noise, "order", None)}
        return cls.parse(layout | {"amplitudes": noise.amplitudes, "duration": noise.duration}, f"{ROOT}.noise")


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
    intervals: list[Annotated[float, Field(gt=0)]] | None = Field(
        None, description="the time from each source to its target, for longitudinal pairs"
    )
    learn: list[Literal["centres", "width"]] = Field([], description="parts of the layout to fit too")
    anisotropic: bool = Field(False, description="fit one amplitude along each axis")
    phases: int = Field(1, ge=1, le=8, description="fit one amplitude in each of this many spans of time")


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
