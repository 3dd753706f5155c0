"""Scans that were held against a fit, as images, tables and figures."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..analysis.scores import Scores
from ..geometry.reading import inside, nearest
from ..plugin.image_io import Geometry, write_image
from .figures import peak_of, plot_maps
from .folder import Findings, ResultFolder
from .model_figures import Presentation, Through, anatomy_of, geometry_for
from .record import plain
from .studies import LEVEL
from .subjects import subject_folders

SHOWN_SCANS = 6
"""The most abnormal get a figure."""


def plot_score(
    scores: Scores, index: int = 0, image: Any = None, geometry: Geometry | None = None, through: Through = None
) -> Figure:
    """The z-map of one scan, and its places that are abnormal. With its `image`, it is shown on the scan itself."""
    fit, one = scores.fit, scores[index]
    z, anatomy, region = plain(one.z_maps[0]), plain(fit.template), anatomy_of(fit)
    if image is not None:
        points, anatomy = fit.grid.to_index(torch.as_tensor(one.maps[0]).cpu()), plain(image)
        z, region = (nearest(torch.from_numpy(x), points).numpy() for x in (z, region))
        region = region & inside(fit.grid.shape, points).numpy() & np.isfinite(anatomy)
    maps = {
        f"p = {float(one.p_values[0]):.2g}": z,
        f"where corrected p < {LEVEL}": np.where(abs(z) > scores.threshold, z, np.nan),
    }
    shown = geometry_for(fit, geometry), "z of a local change of size", anatomy, region
    return plot_maps(
        maps, *shown, "RdBu_r", through=through or peak_of(z, region), signed=scores.threshold, backdrop=True
    )


def add_scores(
    folder: ResultFolder, scores: Scores, shown: Presentation, labels: Any, image: Callable[[int], NDArray[Any]]
) -> Findings:
    geometry, names, homes = shown.geometry, shown.short_names, subject_folders(shown.names)
    described = np.array([i not in scores.problems for i in range(len(scores))])
    p_values, peaks = np.where(described, plain(scores.p_values), np.nan), np.full((len(scores), 4), np.nan)
    for i in np.flatnonzero(described).tolist():
        z, shift = plain((one := scores[i]).z_maps[0]), plain(one.shift_maps[0])
        write_image(folder.image(f"{homes[i]}/z_map"), z, geometry)
        write_image(folder.image(f"{homes[i]}/shift_map"), shift, geometry)
        peak = np.unravel_index(abs(z).argmax(), z.shape)
        peaks[i] = z[peak], *geometry.to_world(np.array(peak, float))
    columns: dict[str, Any] = {"image": names, "p_value": p_values, "peak_z": peaks[:, 0]}
    columns |= {f"peak_{'xyz'[i]}_{geometry.unit}": peaks[:, 1 + i] for i in geometry.world_axes}
    folder.add_table("scores.csv", columns | {"problem": [scores.problems.get(i, "") for i in range(len(scores))]})
    if labels is not None and described.any():
        table = scores[np.flatnonzero(described).tolist()].regions(labels).reset_index()
        table["scan"] = np.array(names)[described][table["scan"]]
        folder.add_table("regions.csv", table.to_dict("list"))
    order = np.argsort(p_values)[: described.sum()].tolist()
    for i in order[:SHOWN_SCANS]:
        caption = f"{names[i]}: red is larger than the rest of this anatomy predicts. Grey is the scan itself."
        folder.add_figure(f"{homes[i]}/score.png", plot_score(scores, i, image(i), geometry, shown.through), caption)
    found = [f"{names[i]} (p = {p_values[i]:.2g})" for i in order if p_values[i] < LEVEL]
    findings = {"Scans": f"{len(scores)}, of which {len(found)} are abnormal at a corrected p < {LEVEL}"}
    if found:
        findings["Most abnormal"] = "; ".join(found[:SHOWN_SCANS])
    if scores.problems:
        findings["Not described"] = "; ".join(f"{names[i]} ({reason})" for i, reason in scores.problems.items())
    return findings | {"Use": "for research, not for diagnosis"}, {
        "abnormal": len(found),
        "threshold": scores.threshold,
    }
