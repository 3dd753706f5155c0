"""Catch the files that ITK would misread in silence, and recast the ones that it cannot open.

ITK fills a truncated JPEG or TIFF with whatever is at hand, multiplies grey by alpha, and does not know every suffix in
capitals.
"""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .finding import PICTURES, suffix_of
from .header import check_size


@contextlib.contextmanager
def screened(path: Path) -> Iterator[Path]:
    """A file or folder that ITK reads as `path` is meant: `path` itself, or a temporary copy."""
    suffix = suffix_of(path)
    if path.is_dir() or (path.name.endswith(suffix) and suffix not in PICTURES):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        readable = path if path.name.endswith(suffix) else _in_lower_case(path, suffix, Path(scratch))
        yield _picture(readable, path, Path(scratch)) if suffix in PICTURES else readable


def _in_lower_case(path: Path, suffix: str, scratch: Path) -> Path:
    stem = path.name[: -len(suffix)]
    for data in path.parent.glob(glob.escape(stem) + ".*"):  # a header may keep its data in a file beside it
        if data.is_file() and not suffix_of(data):
            shutil.copyfile(data, scratch / data.name)
    return Path(shutil.copyfile(path, scratch / (stem + suffix)))


def _picture(file: Path, path: Path, scratch: Path) -> Path:
    from PIL import Image, ImageSequence, UnidentifiedImageError

    try:
        picture = Image.open(file)
    except UnidentifiedImageError:
        if file.suffix.startswith(".tif"):  # ITK knows sample formats that Pillow does not
            return file
        raise
    with picture:
        check_size(path, picture.size)
        for page in ImageSequence.Iterator(picture):
            page.load()
        if picture.mode not in ("LA", "1"):
            return file
        picture.convert("L").save(scratch / "recast.png")
    return scratch / "recast.png"
