"""`--settings`: a mermaid settings file, and what each command takes from it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..noise.base import Noise
from ..plugin.arrays import read_array
from ..plugin.image_io import Geometry, read_vectors
from ..plugin.laplace_settings import LaplaceSettings, register_keywords, smoother_kernel
from ..plugin.quiet import quiet
from ..plugin.sections import ROOT, Section, check_places, read_sections
from ..plugin.settings import Settings
from ..plugin.smoothers import check_smoother
from ..report.json_files import read_json
from ..report.record import RECORD, load_noise
from .unused import unused_settings


@dataclass(frozen=True)
class SettingsFile:
    """`model.registration_model` of a mermaid settings file; empty without one."""

    path: Path | None = None
    model: dict[str, Any] = field(default_factory=dict)
    whole: dict[str, Any] = field(default_factory=dict)  # the file, with mermaid's other sections

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """Every section is checked, whichever of them the command goes on to use."""
        if path is None:
            return cls()
        whole = read_json(path)
        with cls(path).blamed():
            check_places({} if "format" in whole else whole)  # a result has its noise at the top
        model = whole.get("model")
        if not (isinstance(model, dict) and isinstance(model.get("registration_model"), dict)):
            raise InputError(f"{path} is not a mermaid settings file: it has no model.registration_model.")
        settings = cls(path, model["registration_model"], whole)
        with settings.blamed():
            check_smoother({"smoother": whole.get("smoother") or model.get("smoother")} | settings.model)
        settings.all_sections()
        return settings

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

    def all_sections(self) -> dict[str, Section]:
        ours = vars(self.sections())
        with self.blamed():
            return ours | read_sections(self.model, {"laplace": LaplaceSettings})

    def unused(self, *read: str | None) -> list[str]:
        """What the file sets to no effect on a command that reads only these parts of it."""
        return unused_settings(self.whole, self.all_sections(), [name for name in read if name])

    def files(self, noise: Path | None = None, momentum: Path | None = None) -> list[Path | None]:
        """This file, and those that `self.noise` and `self.momentum` read."""
        named = self.sections().momentum.file
        noises = [x / RECORD if x.is_dir() else x for x in ([noise] if noise else self.sections().noise.paths)]
        return [self.path, *noises, momentum or (Path(named) if named else None)]

    def seed(self, given: int | None) -> int:
        return self.sections().sampling.seed if given is None else given

    def kernel(self, grid: Grid) -> Kernel:
        with self.blamed(), quiet():
            return smoother_kernel(self.model, grid)

    def registration(self, grid: Grid, overrides: dict[str, Any]) -> dict[str, Any]:
        """Keywords for `register`, with `overrides` in place of the file's."""
        with self.blamed(), quiet():
            return register_keywords(self.model, grid, overrides)

    def noise(self, file: Path | None, geometry: Geometry) -> Noise | None:
        """The noise in `file`, which is a result or other settings, or else in these. None if they leave it open."""
        if file is not None and (file.is_dir() or "format" in read_json(file)):
            return load_noise(file, geometry)
        settings = self if file is None else self.read(file)
        section = settings.sections().noise
        if file is not None and not settings.model.get("noise"):
            raise InputError(f"--noise {file} holds no noise: it has no {ROOT}.noise.")
        with settings.blamed():
            return None if section.automatic else section.build(geometry.grid, lambda x: load_noise(x, geometry))

    def momentum(self, file: Path | None, geometry: Geometry) -> Any:
        """The momentum in `file`, or else the one that these settings name. None if there is neither."""
        if file is not None:
            return read_vectors(file, geometry)
        name = self.sections().momentum.file
        with self.blamed():
            if name is None:
                return None
            values = read_array(name, "momentum", f"{ROOT}.momentum.file")
            return values[0] if values.ndim == len(geometry.shape) + 2 and len(values) == 1 else values

    def estimator(self) -> dict[str, Any]:
        """Keywords for `estimate`."""
        chosen = self.sections().estimation.model_dump(include={"method", "learn", "anisotropic", "phases"})
        measure = self.model.get("similarity_measure")
        loss = measure.get("type") if isinstance(measure, dict) else None
        loss = "ncc" if loss is not None and "ncc" in str(loss) else loss
        return {name: value for name, value in (chosen | {"loss": loss}).items() if value is not None}
