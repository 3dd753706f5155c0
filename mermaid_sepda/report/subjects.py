"""Each registered subject's maps and warped image, as files that apply to the subject's own file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from ..analysis.subjects import Subjects
from ..geometry.reading import resampled
from ..plugin.image_io import Cohort, write_image, write_map
from ..plugin.image_io.finding import suffix_of
from ..plugin.image_io.writing import write_points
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
        warped = resampled(torch.from_numpy(scan.data), torch.from_numpy(placement.of_map(inverse)))
        write_image(folder.image(f"{home}/warped"), warped.numpy(), geometry)
        size = abs(np.linalg.det(placement.matrix)) * np.prod(own.spacing) / np.prod(geometry.spacing)
        write_image(folder.image(f"{home}/log_jacobian"), plain(one.log_jacobians[0]) + np.log(size), geometry)

        shifts = plain(grid.to_index(torch.as_tensor(one.maps[0]).cpu() - grid.identity(torch.empty(0))))
        back = placement.inverse.positions() + [placement.inverse.image(shift) for shift in shifts]
        write_points(folder.field(f"{home}/inverse_displacement", own), back, geometry, own)
