"""One person's forecast, as images, a table and a figure."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..analysis.subjects import Subjects, atlas_of
from ..dynamics.sampler import Draws
from ..errors import InputError
from ..estimation.fit import FittedModel
from ..geometry.foreground import foreground
from ..geometry.jacobian import jacobian_determinant
from ..geometry.reading import nearest
from ..plugin.image_io import write_image
from .figures import plot_maps, plot_volume_change
from .folder import ResultFolder
from .model_figures import Presentation
from .record import plain

LIMITS = (0.025, 0.975)


def add_forecast(
    folder: ResultFolder, fit: FittedModel, last: NDArray[Any], drawn: Draws, shown: Presentation, labels: Any
) -> dict[str, str]:
    """Change is that of the tissue which ends up at each voxel, since the `last` visit."""
    geometry, grid, maps = shown.geometry, fit.grid, torch.as_tensor(drawn.maps)
    logs = np.stack([-plain(jacobian_determinant(map[None], grid)[0].log()) for map in maps])
    expected, (low, high) = plain(drawn.images).mean(0), np.quantile(logs, LIMITS, 0)
    middle = np.median(logs, 0)
    images = {"expected": expected, "log_jacobian": middle, "log_jacobian_low": low, "log_jacobian_high": high}
    for name, image in images.items():
        write_image(folder.image(name), image, geometry)
    for i, image in enumerate(plain(drawn.images)):
        write_image(folder.image(f"images/sample_{i:04}"), image, geometry)
    scans = {"Last visit": last, "Expected": expected, "One draw": plain(drawn.images[0])}
    figure = plot_maps(scans, geometry, "intensity", colours="gray", through=shown.through)
    folder.add_figure("forecast.png", figure, "The last visit, the mean of all draws, and one of them.")
    figure = plot_volume_change(
        {"Median change": middle}, geometry, "", expected, foreground(expected), through=shown.through
    )
    folder.add_figure("change.png", figure, "The median change of volume since the last visit.")
    if labels is None:
        return {}
    if not np.any(labels):
        raise InputError("--labels is 0 all over the template.")
    own = Subjects(fit, atlas_of(fit).register(last[None])[0]).maps[0]
    now = nearest(torch.as_tensor(labels), grid.to_index(torch.as_tensor(own)))
    values, index = now.unique(return_inverse=True)
    counts = [nearest(index, grid.to_index(map)).flatten().bincount(minlength=len(values)) for map in maps]
    volumes, kept = plain(torch.stack(counts)) * np.prod(grid.spacing), plain(values) != 0
    columns = {"label": plain(values), "last": plain(index.flatten().bincount()) * np.prod(grid.spacing)}
    columns |= dict(zip(("expected", "low", "high"), (volumes.mean(0), *np.quantile(volumes, LIMITS, 0)), strict=True))
    folder.add_table("regions.csv", {name: column[kept] for name, column in columns.items()})
    return {"Regions": f"{kept.sum()} labels, in regions.csv"}
