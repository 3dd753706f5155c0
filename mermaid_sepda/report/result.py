"""A command's results, read back from their folder."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..noise.base import Noise
from ..plugin.image_io import Geometry, read_covariance, read_image, read_map, read_vectors
from .record import RECORD, StoredGeometry, load_noise, read_record


@dataclass(frozen=True)
class Result:
    """`record` is `result.json`. Arrays are read when asked for, and have the functions' axis order and units."""

    folder: Path
    record: dict[str, Any]

    @property
    def geometry(self) -> Geometry:
        return StoredGeometry.model_validate(self.record["geometry"]).restored()

    @property
    def files(self) -> dict[str, Path]:
        """Each file by its name without a suffix, such as "template" or "images/sample_0000". Figures are left out."""
        names = map(str, self.record.get("files", []))
        return {
            name.removesuffix(".gz").rpartition(".")[0]: self.folder / name
            for name in names
            if not name.endswith(".png")
        }

    @property
    def noise(self) -> Noise:
        return load_noise(self.folder)

    @property
    def momentum(self) -> NDArray[np.float32] | None:
        """None if there is no drift."""
        return read_vectors(self.files["momentum"], self.geometry) if "momentum" in self.files else None

    @property
    def covariance(self) -> NDArray[Any]:
        """Of the displacement, `[*grid, d, d]`, in physical units."""
        first = self.file("covariance/covariance_" + 2 * "xyz"[self.geometry.world_axes[0]])
        return read_covariance(first.with_name("covariance" + "".join(first.suffixes)), self.geometry)

    def image(self, name: str) -> NDArray[np.float32]:
        return read_image(self.file(name)).data

    def map(self, name: str = "displacement") -> NDArray[Any]:
        """A displacement field on the result's grid, as a map in mermaid's units."""
        return read_map(self.file(name), self.geometry)

    def file(self, name: str) -> Path:
        if name not in self.files:
            raise InputError(f"{self.folder} holds the results of sepda {self.record.get('command')}, with no {name}.")
        return self.files[name]


def load_result(folder: str | PathLike[str]) -> Result:
    """The results that a `sepda` command wrote to `folder`."""
    if not Path(folder, RECORD).is_file():
        raise InputError(f"{folder} holds no finished results: it has no {RECORD}.")
    return Result(Path(folder), read_record(Path(folder, RECORD)))
