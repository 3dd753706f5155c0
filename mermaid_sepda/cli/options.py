"""From the options that several commands share to what the core takes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..noise.base import Noise
from ..plugin.image_io import Geometry, Placement, Scan, read_image, read_vectors
from ..plugin.inputs import read_array
from ..plugin.laplace_settings import register_keywords, smoother_kernel
from ..plugin.quiet import quiet
from ..plugin.sections import ROOT
from ..plugin.settings import Settings
from ..report.record import load_noise, read_json


@dataclass(frozen=True)
class SettingsFile:
    """`model.registration_model` of a mermaid settings file; empty without one."""

    path: Path | None = None
    model: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            return cls()
        model = read_json(path).get("model")
        if not (isinstance(model, dict) and isinstance(model.get("registration_model"), dict)):
            raise InputError(f"{path} is not a mermaid settings file: it has no model.registration_model.")
        return cls(path, model["registration_model"])

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        except (TypeError, ValueError, AttributeError, IndexError, AssertionError) as error:
            raise InputError(f"{self.path}: mermaid cannot use these settings: {error!r}.") from error

    def sections(self) -> Settings:
        with self.blamed():
            return Settings.parse(self.model)

    def seed(self, given: int | None) -> int:
        return self.sections().sampling.seed if given is None else given

    def kernel(self, grid: Grid) -> Kernel:
        with self.blamed(), quiet():
            return smoother_kernel(self.model, grid)

    def registration(self, grid: Grid) -> dict[str, Any]:
        """Keywords for `register`."""
        with self.blamed(), quiet():
            return register_keywords(self.model, grid)

    def noise(self, file: Path | None, geometry: Geometry) -> Noise | None:
        """The noise in `file`, which is a result or other settings, or else in these. None if they leave it open."""
        if file is not None and (file.is_dir() or "format" in read_json(file)):
            return load_noise(file, geometry)
        settings = self if file is None else self.read(file)
        section = settings.sections().noise
        with settings.blamed():
            return None if section.automatic else section.build(geometry.grid)

    def momentum(self, file: Path | None, geometry: Geometry) -> Any:
        """The momentum in `file`, or else the one that these settings name. None if there is neither."""
        if file is not None:
            return read_vectors(file, geometry)
        name = self.sections().momentum.file
        with self.blamed():
            if name is None:
                return None
            values = _array(name, "momentum", f"{ROOT}.momentum.file")
            return values[0] if values.ndim == len(geometry.shape) + 2 and len(values) == 1 else values

    def estimator(self) -> dict[str, Any]:
        """Keywords for `estimate`."""
        chosen = self.sections().estimation.model_dump(include={"method", "learn", "anisotropic", "phases"})
        measure = self.model.get("similarity_measure")
        loss = measure.get("type") if isinstance(measure, dict) else None
        loss = "ncc" if loss is not None and "ncc" in str(loss) else loss
        return {name: value for name, value in (chosen | {"loss": loss}).items() if value is not None}


def on_device(array: Any, device: str) -> torch.Tensor:
    try:
        return torch.as_tensor(array).to(device)
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
        raise InputError(f"--device {device} is not available: {str(error).splitlines()[0]}.") from error


def read_mask(path: Path | None, geometry: Geometry, covered: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """The user's mask on `geometry`, within what the images cover. None if that is everything."""
    if path is not None:
        scan = read_image(path) if path.suffix != ".npy" else _bare_mask(path, geometry)
        covered = covered & Placement.between(scan.geometry, geometry, scan.name).labels(scan.data != 0)
        if not covered.any():
            raise InputError(f"{path} is 0 wherever the images have data.")
    return None if covered.all() else covered


def _array(name: str, key: str, where: str) -> Any:
    try:
        return read_array(name, key, where)
    except MemoryError as error:
        raise InputError(f"{name} claims more values than fit in memory: {error}.") from error


def _bare_mask(path: Path, geometry: Geometry) -> Scan:
    values = np.squeeze(_array(str(path), "mask", "--mask"))
    if values.shape != geometry.shape:
        raise InputError(f"{path} has shape {values.shape}, but the images have {geometry.shape}.")
    return Scan(values, geometry, str(path))


def read_labels(path: Path, image: Scan) -> NDArray[np.int32]:
    """Labels on the grid of the `image` that they belong to."""
    scan = read_image(path)
    if (scan.data != scan.data.round()).any() or abs(scan.data).max() >= 2**24:
        raise InputError(f"{path} is not a label image: its values must be whole numbers below {2**24}.")
    return Placement.between(scan.geometry, image.geometry, scan.name).labels(scan.data.astype(np.int32))


def described(geometry: Geometry) -> str:
    sides, spacing = (" x ".join(f"{v:.4g}" for v in values[::-1]) for values in (geometry.shape, geometry.spacing))
    return f"{sides} voxels" + (f" of {spacing} mm" if geometry.unit == "mm" else "")
