"""The figures of a fitted model. Each takes the `geometry` of the fit's grid, and a voxel to cut volumes `through`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..dynamics.exponential import exponential
from ..estimation.fit import FittedModel
from ..geometry.foreground import foreground
from ..geometry.pyramid import Level
from ..plugin.image_io import Geometry
from .figures import plot_maps
from .record import plain

SHOWN_MODES = {2: 3, 3: 2}
SHOWN_CELLS = {2: 400, 3: 96}
"""Along the longest side of the lattice on which a mode's flow is found."""

Through = Sequence[int] | None


@dataclass(frozen=True)
class Presentation:
    """`names` are those of the images, `examples` a few of them, and `yearly` says that time is in years."""

    geometry: Geometry
    names: Sequence[str]
    examples: Sequence[NDArray[Any]] = ()
    through: Through = None
    yearly: bool = False

    @property
    def short_names(self) -> list[str]:
        start = os.path.commonpath([os.path.abspath(os.path.dirname(name)) for name in self.names])
        return [os.path.relpath(name, start) for name in self.names]

    @property
    def unit_time(self) -> str:
        return "a year" if self.yearly else "a unit of time"

    @property
    def per_time(self) -> str:
        return "per year" if self.yearly else "per unit of time"


def geometry_for(fit: FittedModel, geometry: Geometry | None) -> Geometry:
    return geometry or getattr(fit, "geometry", None) or Geometry.of(fit.grid.shape, fit.grid.spacing)


def anatomy_of(fit: FittedModel) -> NDArray[np.bool_]:
    """The template's foreground, as far as any subject has data."""
    return foreground(plain(fit.template), plain(fit.subject_counts) > 0)


def plot_variability(
    fit: FittedModel, geometry: Geometry | None = None, through: Through = None, unit: str = ""
) -> Figure:
    """The standard deviation of the displacement between its 95% limits. Grey stands for not measured."""
    geometry, measured = geometry_for(fit, geometry), plain(fit.measured)
    low, high = np.moveaxis(plain(fit.displacement_sd_interval), -1, 0)
    maps = {"Lower limit": low, "Standard deviation": plain(fit.displacement_sd), "Upper limit": high}
    maps = {name: np.where(measured, values, np.nan) for name, values in maps.items()}
    return plot_maps(
        maps, geometry, f"SD ({unit or geometry.unit})", plain(fit.template), anatomy_of(fit), through=through
    )


def plot_modes(fit: FittedModel, geometry: Geometry | None = None, through: Through = None) -> Figure:
    """The template, deformed along the leading modes by minus and plus two standard deviations."""
    grid, template = fit.grid, torch.as_tensor(fit.template)
    level, source = Level.tiling(grid, SHOWN_CELLS[grid.dim]), Level.tiling(grid).sampled(template[None])
    weights, identity, images = torch.as_tensor(fit.mode_weights)[: SHOWN_MODES[grid.dim]], grid.identity(template), {}
    modes = fit.noise.synthesis(grid, level.axes, template)(weights)
    for sign, side in ((-2, "\u22122"), (2, "+2")):
        for i, shift in enumerate(exponential(-sign * modes, level.step).end):
            title = f"Mode {i + 1} ({float(fit.mode_shares[i]):.0%}), {side} SD"
            images[i, title] = plain(source((identity + level.at_voxels(shift))[None])[0])
    ordered = images.items() if grid.dim == 2 else sorted(images.items(), key=lambda item: item[0][0])
    maps = {title: image for (_, title), image in ordered}
    return plot_maps(maps, geometry_for(fit, geometry), "intensity", colours="gray", through=through, across=len(modes))
