"""The source's labels on the target: their image, volumes and probabilities, and their overlap with the target's."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..geometry.overlap import label_overlap
from ..geometry.reading import voted
from ..plugin.image_io import Placement, write_image
from ..registration.register import Registration
from ..uncertainty.posterior import Posterior
from .folder import Findings, ResultFolder
from .record import plain


def add_labels(
    folder: ResultFolder,
    match: Registration,
    post: Posterior | None,
    labels: NDArray[Any],
    true: NDArray[Any] | None,
    placement: Placement,
    seed: int,
) -> Findings:
    """`labels` lie on the source's own grid, and the `true` ones on the target's."""
    geometry, points = placement.common, placement.of_map(plain(match.map))
    warped = voted(torch.from_numpy(labels), torch.from_numpy(points)).numpy()
    write_image(folder.image("warped_labels"), warped, geometry, labels=True)
    values, counts = np.unique(labels[labels != 0], return_counts=True)
    found = np.bincount(np.searchsorted(values, warped[warped != 0]), minlength=len(values))
    table = {
        "label": values,
        "source_volume": counts * placement.own.spacing.prod(),
        "volume": found * geometry.spacing.prod(),
    }
    if post is not None:
        placed = placement.labels(labels)
        for value, chance in zip(*post.label_probabilities(placed, seed=seed), strict=True):
            write_image(folder.image(f"label_probabilities/label_{int(value)}"), plain(chance), geometry)
        bars, (sd, reach) = post.volumes(placed), np.full((2, len(values)), np.nan)
        rows = np.searchsorted(values, bars["label"])
        sd[rows], reach[rows] = bars["sd"], bars["high"] - bars["volume"]
        table |= {"sd": sd, "low": (table["volume"] - reach).clip(0), "high": table["volume"] + reach}
    folder.add_table("volumes.csv", table)
    if true is None:
        return {}, {}
    overlap = label_overlap(warped, true, geometry.grid.spacing)
    folder.add_table("overlap.csv", overlap)
    shared = np.isin(overlap["label"], values) & np.isin(overlap["label"], true)
    if not shared.any():
        return {"Labels": "the two label images have no label in common"}, {}
    dice, gaps = float(overlap["dice"][shared].mean()), overlap["mean_distance"][overlap["mean_distance"] >= 0]
    words = f"mean Dice {dice:.3f}" + (f", surfaces {gaps.mean():.3g} {geometry.unit} apart" if len(gaps) else "")
    return {"Labels": words}, {"mean_dice": dice}
