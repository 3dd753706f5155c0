"""`--align`: where each of several images lies on a reference's grid."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from .placement import Alignment, Placement
from .scan import Geometry, Scan

Align: TypeAlias = Literal["auto", "world", "centre", "rigid", "affine"]
Progress: TypeAlias = Callable[[Sequence[Any], str], Iterable[Any]]

CLEARLY = 0.05  # the gain in correlation for which pictures are scaled, since that hides any real difference in size


def aligned(
    names: Sequence[str],
    geometries: Sequence[Geometry],
    read: Callable[[int], Scan],
    reference: Scan,
    align: Align,
    progress: Progress = lambda items, _: items,
) -> tuple[Alignment | Literal["rigid", "affine"], list[Placement]]:
    """What `align` came to, and each image's place. `read` gives an image by its index, if its voxels are needed."""
    chosen = _best_alignment(geometries, read, reference) if align == "auto" else align
    start: Alignment = "centre" if chosen in ("rigid", "affine") else chosen
    by_geometry: dict[Geometry, Placement] = {}
    for name, own in zip(names, geometries, strict=True):
        if own not in by_geometry:
            by_geometry[own] = Placement.between(own, reference.geometry, name, start)
    placements = [by_geometry[own] for own in geometries]
    if align in ("rigid", "affine"):
        from .prealignment import prealigned

        for i in progress(range(len(names)), "Aligning"):
            placements[i] = prealigned(placements[i], read(i).data, reference.data, rigid=align == "rigid")
    return chosen, placements


def _best_alignment(geometries: Sequence[Geometry], read: Callable[[int], Scan], reference: Scan) -> Alignment:
    common = reference.geometry
    pictures = [i for i, own in enumerate(geometries) if not (own.placed and common.placed)]
    crops = [i for i, own in enumerate(geometries) if own.shape != common.shape]
    choices: list[Alignment] = ["world", "centre"]
    if pictures := [i for i in pictures if not _same_grid(geometries[i], common)]:
        crops, choices = pictures, ["centre", "corner"]
        if all(_same_proportions(geometries[i], common) for i in pictures):
            choices.append("frame")
    elif not all(_same_corner(geometries[i], common) for i in crops):
        return "world"

    def agreement(align: Alignment) -> float:
        correlations = [0.0]
        for index in crops[:: len(crops) // 16 + 1]:
            scan = read(index)
            placement = Placement.between(scan.geometry, common, scan.name, align)
            inside = placement.covered()
            with np.errstate(invalid="ignore"):
                correlations.append(np.corrcoef(placement.image(scan.data)[inside], reference.data[inside])[0, 1])
        mean = float(np.nan_to_num(correlations).sum()) / max(1, len(correlations) - 1)
        return abs(mean) - CLEARLY * (align == "frame") if pictures else mean  # stains may differ in sign

    return max(choices, key=agreement)


def _same_grid(own: Geometry, common: Geometry) -> bool:
    return own.shape == common.shape and (own.unit != common.unit or np.allclose(own.spacing, common.spacing, atol=0))


def _same_proportions(own: Geometry, common: Geometry) -> bool:
    """Whether one picture may be the other at another resolution, which their files do not declare."""
    if own.unit == common.unit == "mm" or len(own.shape) != len(common.shape):
        return False
    return bool(np.ptp(np.log(np.divide(own.shape, common.shape))) < 0.03)


def _same_corner(own: Geometry, common: Geometry) -> bool:
    same_axes = own.basis.shape == common.basis.shape and np.allclose(own.basis, common.basis, atol=1e-4)
    return same_axes and bool(abs(common.to_index(own.origin)).max() < 1.5)  # writers count from 0 or from 1
