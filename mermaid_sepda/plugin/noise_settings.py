"""The section `noise` of the settings: any family by its name, a sum of terms, or the noise of a saved fit."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
import torch
from pydantic import BeforeValidator, Field, create_model, model_validator

from ..errors import InputError
from ..estimation.storage import noise_from
from ..geometry.grid import Grid
from ..noise.base import FAMILIES, Noise, NoiseSum
from ..noise.families import RadialNoise, SinusoidalNoise
from ..noise.fields import FieldNoise
from ..noise.lattices import hexagonal_lattice, square_lattice
from .arrays import arrays_in
from .sections import ROOT, Section, hint, is_given

WHERE = f"{ROOT}.noise"
LATTICES = {"square": square_lattice, "hexagonal": hexagonal_lattice}
PITCH = {("square", 2): 0.2, ("hexagonal", 2): 0.18, ("square", 3): 0.25, ("hexagonal", 3): 0.25}
"""The default distance between centres, which gives about as many profiles as the paper has in 2D, and 27 in 3D."""
MARGIN = 0.55
"""In pitches, from the border to the centres. Just over a half, which leaves the paper's square lattice of 4 x 4."""
IMPLIED_TYPES = {"terms": "sum", "folder": "fit", "fields": "fields", "file": "fields"}
"""By the key that implies each, where no type is given."""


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


def _types() -> list[str]:
    return [*(name for name, family in FAMILIES.items() if not inspect.isabstract(family)), "fit"]


def _arguments(family: type[Noise]) -> dict[str, bool]:
    """The keywords of a family, and whether each must be given."""
    return {x.name: x.default is MISSING and x.default_factory is MISSING for x in fields(family)}  # type: ignore[arg-type]


class NoiseSettings(Section):
    """The noise fields. Lengths are in units where the image's longest side is 1."""

    type: str = Field(
        "gaussian", description="the family", json_schema_extra=lambda schema: schema.update(enum=[*_types()])
    )
    lattice: Literal["square", "hexagonal"] | None = Field(None, description="a regular layout of the centres")
    pitch: float | None = Field(None, gt=0, le=2, description="the distance between neighbours in the lattice")
    centres: Numbers | None = Field(None, description="one row of coordinates for each profile, in array-axis order")
    width: Positive | None = Field(None, description="one width, or one for each centre")
    order: int | None = Field(None, ge=1, le=45, description="sinusoidal waves along each axis")
    fields: Numbers | None = Field(None, description="vector fields [k, d, *image], which usually come from a file")
    box: Numbers | None = Field(None, description="the first and last position along each axis that the fields span")
    file: str | None = Field(None, description="a .npy file of the fields, or a .npz file with any of these keys")
    learned: bool = Field(
        False, description="the fields came from a cohort, so a fit of the likelihood learns them anew"
    )
    terms: list[Any] | None = Field(None, min_length=1, description="the noises to add up, each like this section")
    folder: str | None = Field(None, description="a saved fit, whose noise is taken")
    amplitudes: Numbers | None = Field(None, description="one amplitude, or one for each profile")
    duration: float = Field(1.0, gt=0, description="the time that amplitudes given in phases span")

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """A family's own keys come from its class."""
        if not isinstance(given, Mapping):
            return super().parse(given, where)
        kept = {key: value for key, value in given.items() if is_given(key, value)}
        name = kept.get("type", next((kind for key, kind in IMPLIED_TYPES.items() if key in kept), "gaussian"))
        if name not in (types := _types()):
            raise InputError(
                f"Setting {where}.type: unknown family {json.dumps(name, default=str)}.{hint(str(name), types)} Choose "
                f"from {', '.join(types)}, or first import the module that defines it."
            )
        if cls is not (kind := _section_for(FAMILIES.get(name))):
            return cast(Self, kind.parse(given, where))
        section = super().parse(kept | {"type": name}, where)
        for place, term in section._terms(where).items():
            if term.learned:
                raise InputError(f"Setting {place}.learned: one term of a sum cannot be learned anew.")
        return section

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        family = FAMILIES.get(self.type, NoiseSum)
        radial = issubclass(family, RadialNoise)
        own = {"sum": ["terms"], "fit": ["folder"]}.get(self.type)
        valid = [*own, "amplitudes"] if own else [*_arguments(family), "file", *["lattice", "pitch"] * radial]
        valid += ["learned"] * (family is FieldNoise)
        for key in self._given().keys() - valid:
            raise ValueError(f'"{key}" does not apply to type "{self.type}", whose keys are {", ".join(valid)}.')
        if own and not self._given().get(own[0]):
            raise ValueError(f'type "{self.type}" needs "{own[0]}".')
        if radial and self.centres is not None and (self.lattice or self.pitch):
            raise ValueError('give either "centres", or "lattice" and "pitch".')
        return self

    @property
    def automatic(self) -> bool:
        """Whether the layout is left open, so that it can be learned from a cohort."""
        return self.type == "gaussian" and not self._given().keys() - {"duration"}

    @property
    def paths(self) -> list[Path]:
        """The files and folders that `build` reads."""
        return [Path(x) for x in (self.file, self.folder) if x] + [x for t in self._terms().values() for x in t.paths]

    def build(self, grid: Grid, load_fit: Callable[[Path], Noise] | None = None, where: str = WHERE) -> Noise:
        """The noise on an image of this grid. What is left open follows the paper: a hexagonal lattice, or order 4.

        `load_fit` places the noise of a folder on the grid. Without it, the fit must have been made on this grid.
        """
        terms = [term.build(grid, load_fit, place) for place, term in self._terms(where).items()]
        if self.folder is not None:
            terms = [load_fit(Path(self.folder)) if load_fit else _saved(Path(self.folder), grid, f"{where}.folder")]
        arguments = {} if terms else self._with_file(where)
        try:
            noise = sum(terms[1:], terms[0]) if terms else _family(FAMILIES[self.type], arguments, grid)
            noise = noise.with_amplitudes(self.amplitudes) if terms and self.amplitudes is not None else noise
            noise.lengths(grid)
            if noise.amplitudes is not None:
                noise.weights(torch.empty(0), grid.dim)
        except (ValueError, TypeError) as error:  # of any family's own checks
            raise InputError(f"Setting {where}: {f'{self.file}: ' if self.file else ''}{error}") from None
        # With a box, the fields serve mermaid's coarse scales too.
        spanning = isinstance(noise, FieldNoise) and noise.box is None
        return replace(noise, box=np.outer(grid.extent, [0, 1])) if spanning else noise  # type: ignore[type-var]

    @classmethod
    def describing(cls, noise: Noise, stored: Callable[[Noise], dict[str, Any]] | None = None) -> Self:
        """The settings that build `noise` again. `stored` gives the keys of a term, in place of its arguments."""
        terms = [{"type": term.name} | (stored(term) if stored else term.arguments()) for term in noise.terms]
        terms = [cls.parse(term, WHERE).model_dump(mode="json", exclude_none=True) for term in terms]
        return cls.parse(terms[0] if len(terms) == 1 else {"terms": terms}, WHERE)

    def _given(self) -> dict[str, Any]:
        """The keys that differ from their defaults, but for the type."""
        defaults = type(self).model_fields
        return {key: value for key, value in self if key != "type" and value != defaults[key].default}

    def _terms(self, where: str = WHERE) -> dict[str, "NoiseSettings"]:
        places = [f"{where}.terms[{i}]" for i in range(len(self.terms or ()))]
        return {place: NoiseSettings.parse(term, place) for place, term in zip(places, self.terms or (), strict=True)}

    def _with_file(self, where: str) -> dict[str, Any]:
        """The keys that are given here, and for the rest those of the file."""
        keys, given = list(_arguments(FAMILIES[self.type])), self._given()
        given.pop("learned", None)
        if given.pop("file", None) is None:
            return given
        with arrays_in(str(self.file), keys[0], f"{where}.file") as arrays:
            for key in arrays.keys() - keys:
                raise InputError(f'"{key}" is not a key of type "{self.type}", whose keys are {", ".join(keys)}.')
            if not arrays.keys() - given.keys():
                raise InputError("all that it holds is given in the settings too.")
            return {key: x if x.ndim else x.item() for key, x in arrays.items()} | given


@cache
def _section_for(family: type[Noise] | None) -> type[NoiseSettings]:
    """With the keys of a family from outside the package, which checks their values itself."""
    if family is None or family.__module__.startswith(f"{Noise.__module__.partition('.')[0]}."):
        return NoiseSettings
    checked = ["amplitudes", "duration", *["centres", "width"] * issubclass(family, RadialNoise)]
    own: Any = {
        key: (Any, Field(None, description=f"as {family.__name__} takes it"))
        for key in _arguments(family)
        if key not in checked
    }
    if taken := own.keys() & {"type", "file", "terms", "folder", "learned"}:
        raise InputError(
            f'The family {family.name} cannot stand in the settings, which use "{taken.pop()}" themselves.'
        )
    return create_model(family.__name__, __base__=NoiseSettings, __doc__=NoiseSettings.__doc__, **own)


def _family(family: type[Noise], given: dict[str, Any], grid: Grid) -> Noise:
    arguments: dict[str, Any] = {
        key: np.array(value) if isinstance(value, list) else value for key, value in given.items()
    }
    if issubclass(family, RadialNoise):
        lattice = arguments.pop("lattice", "hexagonal")
        pitch = arguments.pop("pitch", PITCH[lattice, grid.dim])
        if "centres" not in arguments:
            arguments["centres"] = LATTICES[lattice](pitch, grid.extent, margin=MARGIN * pitch)
        arguments.setdefault("width", pitch / 2 / family.GAUSSIAN_WIDTH)
    elif issubclass(family, SinusoidalNoise):
        arguments.setdefault("order", 6 - grid.dim)
    for key, needed in _arguments(family).items():
        if needed and key not in arguments:
            raise InputError(f'type "{family.name}" needs "{key}", here or in a "file".')
    return family(**arguments)


def _saved(folder: Path, grid: Grid, where: str) -> Noise:
    if not (file := folder / "model.npz").is_file():
        raise InputError(
            f"Setting {where}: {folder} has no {file.name}, so it is not the folder of a fit. One of format 1 can be "
            "renewed by load_fit(folder).save(other)."
        )
    with arrays_in(file, "description", where) as arrays:
        own = Grid(*json.loads(arrays["description"].item())["grid"])
        if own.shape != grid.shape or not np.allclose(own.step, grid.step, rtol=1e-3):
            shapes = (f"shape {x.shape} and sides {np.round(x.extent, 3).tolist()}" for x in (own, grid))
            raise InputError("it was fitted on a grid of {}, but the images have {}.".format(*shapes))
        return noise_from(arrays)
