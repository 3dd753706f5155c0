"""`result.json`: what a command did and found. Its noise is in world coordinates and loads back onto any grid."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal
from zipfile import BadZipFile

import numpy as np
import pydantic
import torch
from pydantic import Field, FiniteFloat

from .. import __version__
from ..errors import InputError
from ..noise.base import FAMILIES, Noise
from ..noise.families import RadialNoise, SinusoidalNoise
from ..plugin.image_io import Geometry
from .json_files import read_json
from .regridding import regridded

RECORD = "result.json"
FORMAT = "mermaid_sepda"
VERSION = 2
"""Format 1 has no `MODEL` file, and is otherwise a part of this one."""
MODEL = "model.npz"
PLACED_FAMILIES = ("gaussian", "bspline", "sinusoidal")
"""Those whose few numbers stand in the record itself."""

Point = Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)]


class _Strict(pydantic.BaseModel, extra="forbid"):
    pass


class StoredGeometry(_Strict):
    size: list[pydantic.PositiveInt]
    origin: Point
    steps: list[Point]
    placed: bool
    declared: bool = False

    @classmethod
    def of(cls, geometry: Geometry) -> "StoredGeometry":
        origin, steps = geometry.origin.tolist(), geometry.steps.T.tolist()
        return cls(
            size=list(geometry.size), origin=origin, steps=steps, placed=geometry.placed, declared=geometry.declared
        )

    def restored(self) -> Geometry:
        return Geometry(tuple(self.size), np.array(self.origin), np.array(self.steps).T, self.placed, self.declared)


class StoredNoise(_Strict):
    type: Literal["gaussian", "bspline", "sinusoidal"]
    centres: list[Point] | None = None
    width: FiniteFloat | list[FiniteFloat] | None = None
    order: int | None = None
    amplitudes: list[FiniteFloat] | list[list[FiniteFloat]] | list[list[list[FiniteFloat]]]
    duration: FiniteFloat = 1.0

    @classmethod
    def of(cls, noise: Noise, geometry: Geometry) -> "StoredNoise":
        grid = geometry.grid
        amplitudes = plain(noise.amplitudes).astype(float)
        amplitudes = amplitudes if amplitudes.ndim else np.full(noise.count(grid.dim), amplitudes)
        family: Any = noise.name
        stored = cls(type=family, amplitudes=(amplitudes * grid.scale).tolist(), duration=noise.duration)
        if isinstance(noise, RadialNoise):
            stored.centres = geometry.to_world(plain(noise.centres) / grid.step).tolist()
            stored.width = (plain(noise.width) * grid.scale).tolist()
        elif isinstance(noise, SinusoidalNoise):
            stored.order = int(noise.order)
        return stored

    def restored(self, fitted_on: Geometry, geometry: Geometry) -> Noise:
        grid = geometry.grid
        if len(fitted_on.shape) != grid.dim:
            raise InputError(f"its noise is {len(fitted_on.shape)}D, but the image is {grid.dim}D.")
        amplitudes = np.array(self.amplitudes) / grid.scale
        if self.type == "sinusoidal":
            corners = [g.to_world(np.diag(np.array(g.shape) - 1.0)) for g in (fitted_on, geometry)]
            if not np.allclose(corners[0], corners[1], atol=geometry.spacing.max()):
                raise InputError("sinusoidal noise belongs to the field of view and axes that it was fitted on.")
            return SinusoidalNoise(self.order or 0, amplitudes, self.duration)
        if self.centres is None or self.width is None:
            raise InputError(f"{self.type} noise needs centres and width.")
        if amplitudes.ndim > 1 and amplitudes.shape[-1] > 1:
            cosines = abs(geometry.directions.T @ fitted_on.directions)
            if cosines.max(1).min() < 0.999:
                raise InputError("its amplitudes differ by axis, and this image's axes are turned against those.")
            amplitudes = amplitudes[..., cosines.argmax(1)]
        centres = geometry.to_index(np.array(self.centres)) * grid.step
        family: Any = FAMILIES[self.type]
        noise: Noise = family(centres, np.array(self.width) / grid.scale, amplitudes, self.duration)
        if (
            np.linalg.norm(centres - centres.clip(0, grid.extent), axis=1) > 4 * np.array(self.width) / grid.scale
        ).all():
            raise InputError("its noise lies outside this image, by their world coordinates.")
        return noise


def plain(value: Any) -> Any:
    """A tensor, array or number as a NumPy array."""
    return np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)


def describe(
    command: str, geometry: Geometry | None, noise: Noise | None, inputs: Mapping[str, Path | None], **entries: Any
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": command,
        "versions": {FORMAT: __version__, **{name: version(name) for name in ("torch", "numpy")}},
        **({} if geometry is None else {"unit": geometry.unit}),
        "inputs": {name: str(path) for name, path in inputs.items() if path is not None},
        **entries,
        **({} if geometry is None else {"geometry": StoredGeometry.of(geometry).model_dump()}),
        **({} if noise is None or geometry is None else {"noise": _described(noise, geometry)}),
    }


def _described(noise: Noise, geometry: Geometry) -> dict[str, Any]:
    if noise.name in PLACED_FAMILIES:
        return StoredNoise.of(noise, geometry).model_dump(exclude_none=True)
    return {"type": noise.name, "profiles": noise.count(len(geometry.shape)), "file": MODEL}


@contextmanager
def model_arrays(folder: Path) -> Iterator[Mapping[str, Any]]:
    """Those of a fit's folder. Any fault in them, met while they are in use, is an error that names the file."""
    try:
        with np.load(folder / MODEL, allow_pickle=False) as arrays:
            yield arrays
    except InputError as error:
        raise InputError(f"{folder / MODEL}: {error}") from error
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise InputError(f"{folder / MODEL} is missing or damaged: {error}.") from error


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if record.get("format") != FORMAT:
        raise InputError(f"{path} is not a result of {FORMAT}.")
    if record.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path} has format version {record.get('version')!r}; this release reads 1 to {VERSION}.")
    return record


def load_noise(path: str | PathLike[str], geometry: Geometry | None = None) -> Noise:
    """The noise in a result folder or its `result.json`, in the units of its own grid or of `geometry`."""
    file = Path(path, RECORD) if Path(path).is_dir() else Path(path)
    record = read_record(file)
    if "noise" not in record:
        raise InputError(f"{file} holds no noise.")
    try:
        fitted_on = StoredGeometry.model_validate(record.get("geometry")).restored()
        if isinstance(record["noise"], dict) and "file" in record["noise"]:
            from ..estimation.storage import noise_from  # it loads all of the estimators

            with model_arrays(file.parent) as arrays:
                return regridded(noise_from(arrays), fitted_on, geometry or fitted_on)
        return StoredNoise.model_validate(record["noise"]).restored(fitted_on, geometry or fitted_on)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{file}: {(*first['loc'], 'geometry or noise')[0]}: {first['msg']}.") from error
    except (ValueError, IndexError) as error:
        raise InputError(str(error) if MODEL in str(error) else f"{file}: {error}") from error
