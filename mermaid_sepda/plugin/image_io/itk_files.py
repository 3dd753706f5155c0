"""MetaImage and ITK's other formats, through `mermaid.fileio`."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ..quiet import quiet
from .formats import companions, stem_of, suffix_of
from .scan import Geometry
from .stored import DEFLATE, Stored, check_claim, check_size, geometry_of

HEADER_ENDS = {".nrrd": b"\n\n", ".mha": b"ElementDataFile = LOCAL\n"}


def read_with_itk(path: Path) -> Stored:
    with quiet(), _in_lower_case(path) as readable:
        import itk

        found = itk.ImageIOFactory.CreateImageIO(str(readable), itk.CommonEnums.IOFileMode_ReadMode)
        if not found:
            raise InputError(f"{path} cannot be read: it is damaged, or not in an image format that ITK knows.")
        found.SetFileName(str(readable))
        found.ReadImageInformation()
        axes, components = range(found.GetNumberOfDimensions()), found.GetNumberOfComponents()
        sides = tuple(map(found.GetDimensions, axes))
        check_size(path, sides, components)
        present = sum(file.stat().st_size for file in (path, *companions(path)))
        check_claim(path, math.prod(sides) * components * found.GetComponentSize(), present, DEFLATE)

        from mermaid.fileio import ImageIO

        reader = ImageIO()
        reader.turn_nan_to_zero_conversion_off()
        reader.turn_datatype_conversion_off()
        values, *_ = reader.read(str(readable), normalize_spacing=False, silent_mode=True)
    space = axes[:3]
    steps = np.array([np.multiply(found.GetDirection(i)[: len(space)], found.GetSpacing(i)) for i in space]).T
    geometry = geometry_of(sides[:3], [found.GetOrigin(i) for i in space], steps)
    colour = found.GetPixelTypeAsString(found.GetPixelType()).startswith("rgb")
    values = values.astype(np.uint8) if components > 1 and found.GetComponentSize() == 1 else values
    values = values.reshape(components, -1, *geometry.size).swapaxes(0, 1)
    return Stored(values, geometry, "colour" if colour else "vector")


@contextlib.contextmanager
def _in_lower_case(path: Path) -> Iterator[Path]:
    """`path`, or a copy of it: ITK does not know every suffix in capitals."""
    if path.name.endswith(suffix := suffix_of(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        for data in companions(path):
            shutil.copyfile(data, Path(scratch, data.name))
        yield Path(shutil.copyfile(path, Path(scratch, stem_of(path) + suffix)))


def write_with_itk(path: Path, values: NDArray[Any], geometry: Geometry) -> None:
    """An image `[*size]` or a field `[components, *size]`, as NRRD or MetaImage."""
    if values.dtype.itemsize == 8:  # ITK's Python classes lack 64-bit integers
        if abs(values).max() >= 2**53:
            raise InputError(f"{path}: labels of 2^53 or more can be written only as NIfTI.")
        values = values.astype(np.float64)
    dim = len(geometry.size)
    steps = geometry.steps[:dim, ::-1]
    spacing = np.linalg.norm(steps, axis=0)
    header = {
        "dimension": dim,
        "sizes": geometry.size,
        "spacing": spacing if values.ndim > dim else spacing[::-1],  # mermaid reverses it for scalars only
        "space origin": geometry.origin[:dim],
        "space directions": np.ascontiguousarray(steps / spacing),
    }
    try:
        with quiet():
            from mermaid.fileio import ImageIO

            writer = ImageIO()
            writer.turn_datatype_conversion_off()
            writer.turn_scale_vectors_on_read_and_write_off()
            writer.write(str(path), values, header)
    except RuntimeError as error:
        raise OSError(f"{path} could not be written: {str(error).strip().splitlines()[-1]}.") from error
    # ITK does not look whether its last buffer reached the disk. If it did, the voxels are the file's last bytes.
    with open(path, "rb") as file:
        if not file.read(max(0, path.stat().st_size - values.nbytes)).endswith(HEADER_ENDS[path.suffix]):
            raise OSError(f"{path} could not be written in full. Is the disk full?")
