"""Transforms in ITK's files: linear ones, and displacement fields. Each sends target points to source points."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from ...errors import InputError
from ...geometry.reading import inside
from ...geometry.spline import Spline
from ..quiet import quiet
from .opening import opened
from .placement import Placement, add_positions, transformed
from .scan import Floats, Geometry


def read_affine(path: Path, source: Geometry, target: Geometry) -> Placement:
    """How the `source` lies on the `target` under a linear transform of ITK or ANTs: `.mat`, `.tfm`, `.txt`, `.h5`."""
    import SimpleITK

    itk, dim = vars(SimpleITK), len(target.size)
    try:
        with quiet():
            transform = itk["ReadTransform"](str(path))
    except RuntimeError as error:
        raise InputError(f"{path} is not a transform file of ITK or ANTs.") from error
    if not transform.IsLinear():
        raise InputError(f"{path} holds a deformation, where a rigid or affine transform is needed.")
    if transform.GetDimension() != dim:
        raise InputError(f"{path} is a {transform.GetDimension()}D transform, but the target's file is {dim}D.")
    corners = target.to_world(np.eye(len(target.shape) + 1)[:, 1:])
    corners[:, :dim] = [transform.TransformPoint(point[:dim].tolist()) for point in corners]
    index = source.to_index(corners)
    placement = Placement(source, target, (index[1:] - index[0]).T, index[0])
    if not (np.isfinite(index).all() and np.linalg.det(placement.linear) > 1e-6):
        raise InputError(f"{path} holds a transform that mirrors or flattens the image.")
    if not placement.overlap():
        raise InputError(f"{path} sends the target outside the source. It must take target points to source points.")
    return placement


def write_affine(path: Path, placement: Placement) -> None:
    """As ANTs' `GenericAffine.mat`. A slice that lies in a volume keeps its thickness."""
    from scipy.io import savemat

    source, target, dim = placement.own, placement.common, len(placement.common.size)
    steps = [source.basis @ placement.matrix, target.basis]
    if len(target.shape) == 2:
        normals = [np.cross(*part.T) / np.linalg.norm(np.cross(*part.T)) for part in steps]
        normals[0] *= np.copysign(1, normals[0] @ normals[1])
        steps = [np.column_stack(parts) for parts in zip(steps, normals, strict=True)]
    linear = steps[0] @ np.linalg.inv(steps[1])
    shift = source.to_world(placement.offset) - linear @ target.origin
    parameters = np.concatenate([linear[:dim, :dim].ravel(), shift[:dim]])
    with open(path, "wb") as file:
        entries = {f"AffineTransform_double_{dim}_{dim}": parameters, "fixed": np.zeros(dim)}
        savemat(file, entries, format="4", oned_as="column")


@dataclass(frozen=True)
class Displacement:
    """A field on `geometry`. `vectors` `[components, *shape]` lie along the world's x, y and any z."""

    geometry: Geometry
    vectors: Floats

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = opened(path)
        geometry, values = stored.geometry, stored.values
        if values.shape[:2] != (1, len(geometry.size)) or not np.isfinite(values).all():
            raise InputError(f"{path} is not a displacement field: it needs {len(geometry.size)} numbers a voxel.")
        return cls(geometry, values.reshape(-1, *geometry.shape).astype(np.float32, copy=False))

    def onto(self, other: Geometry, index: Floats | None = None) -> Floats:
        """The voxels of `other` that positions `[d, ...]` in the field's voxels go to; by default all of its voxels.

        The field is read by cubic spline, and outside it the result is NaN.
        """
        to_index = np.linalg.pinv(other.basis)
        matrix, offset = to_index @ self.geometry.basis, other.to_index(self.geometry.origin)
        if index is None:
            return add_positions(transformed(to_index[:, : len(self.vectors)], self.vectors), matrix, offset)
        points = torch.from_numpy(np.ascontiguousarray(index, np.float32))
        finite = points.nan_to_num()[None]
        moves = np.stack([Spline(torch.from_numpy(component))(finite)[0].numpy() for component in self.vectors])
        found = transformed(matrix, index, offset)
        found += transformed(to_index[:, : len(moves)], moves)
        np.copyto(found, np.nan, where=~inside(self.geometry.shape, points).numpy())
        return found
