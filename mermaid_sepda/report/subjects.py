"""Each registered subject's maps and warped image, as files that apply to the subject's own file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..analysis.subjects import Subjects
from ..geometry.spline import Spline
from ..plugin.image_io import Cohort, write_image, write_map, write_vectors
from ..plugin.image_io.finding import suffix_of
from .folder import ResultFolder
from .record import plain


def subject_folders(names: Sequence[str]) -> list[str]:
    """Numbered in the order of the tables, since files in different folders may share a name."""
    stems = [Path(name).name.removesuffix(suffix_of(Path(name))).replace(".", "_") for name in names]
    return [f"subjects/{i:0{len(str(len(names) - 1))}}_{stem}" for i, stem in enumerate(stems)]


def add_subject_maps(folder: ResultFolder, subjects: Subjects, cohort: Cohort, chosen: Iterable[int]) -> None:
    geometry, grid, homes = cohort.geometry, cohort.geometry.grid, subject_folders(cohort.names)
    for i in chosen:
        one, home, placement, scan = subjects[i], homes[i], cohort.placements[i], cohort.scan(i)
        inverse, own = plain(one.inverse_maps[0]), placement.own
        write_map(folder.field(f"{home}/displacement", geometry), inverse, placement)
        index = np.moveaxis(placement(np.moveaxis(inverse, 0, -1) / grid.step), -1, 0).astype(np.float32)
        within = (abs(index.T + 0.5 - np.divide(own.shape, 2)) <= np.divide(own.shape, 2)).all(-1).T
        warped = Spline(torch.from_numpy(scan.data))(torch.from_numpy(index)[None])[0].numpy()
        write_image(folder.image(f"{home}/warped"), warped * within, geometry)
        size = abs(np.linalg.det(placement.matrix)) * np.prod(own.spacing) / np.prod(geometry.spacing)
        write_image(folder.image(f"{home}/log_jacobian"), plain(one.log_jacobians[0]) + np.log(size), geometry)

        shifts = plain(one.maps[0]) - plain(grid.identity(torch.empty(0)))
        voxels: Any = np.moveaxis(np.indices(own.shape, float), 0, -1)
        moved: Any = np.stack([placement.inverse.image(x) for x in shifts], -1) / grid.step + placement.inverse(voxels)
        back = (geometry.to_world(moved) - own.to_world(voxels)) @ own.directions
        write_vectors(folder.field(f"{home}/inverse_displacement", own), np.moveaxis(back, -1, 0), own)
