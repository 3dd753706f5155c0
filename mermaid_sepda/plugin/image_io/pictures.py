"""PNG, JPEG and BMP files, with Pillow. Their dots per inch are for printers, so they have no voxel size."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from .stored import ANY_CODEC, Stored, check_claim, check_size, plain_geometry

AS_STORED = ("1", "L", "P", "I", "I;16", "I;16B", "F", "RGB")


def read_picture(path: Path) -> Stored:
    try:
        picture = Image.open(path)
    except Image.DecompressionBombError as error:
        raise ValueError(f"its size is past the limit: {error}") from error
    with picture:
        check_size(path, picture.size)
        check_claim(path, picture.width * picture.height * len(picture.getbands()), path.stat().st_size, ANY_CODEC)
        deep = picture.format == "PNG" and picture.mode in ("RGB", "RGBA", "LA") and ";16" in str(picture.tile)
        picture.load()
        palette = np.reshape(picture.getpalette() or [], (-1, 3)) if picture.mode == "P" else None
        if deep:  # Pillow would keep 8 bits of each colour
            from imagecodecs import png_decode

            pixels = png_decode(path.read_bytes())
        else:
            pixels = np.asarray(picture if picture.mode in (*AS_STORED, "LA") else picture.convert("RGB"))
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    values = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    values = upright(values[: 3 if len(values) > 2 else 1], orientation)  # without alpha
    return Stored(values[None], plain_geometry(values.shape[1:]), "colour", palette)


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Pictures `[..., rows, columns]` as viewers show them, given the Orientation tag of EXIF and TIFF."""
    flipped = {2: (-1,), 3: (-2, -1), 4: (-2,), 6: (-2,), 7: (-2, -1), 8: (-1,)}.get(orientation, ())
    values = np.flip(values, flipped)
    return values.swapaxes(-2, -1) if 5 <= orientation <= 8 else values
