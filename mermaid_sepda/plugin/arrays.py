"""The array files that the settings name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import InputError


@contextmanager
def arrays_in(path: str | PathLike[str], key: str, where: str) -> Iterator[Mapping[str, Any]]:
    """Those of a `.npz` file, or that of a `.npy` file as `key`. `where` is the setting that names the file."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            yield {key: loaded} if isinstance(loaded, np.ndarray) else loaded
    except InputError as error:
        raise InputError(f"Setting {where}: {path}: {error}") from error
    except (OSError, ValueError, EOFError, KeyError, BadZipFile, MemoryError) as error:
        raise InputError(f'Setting {where}: {path} must be a .npy file, or .npz with "{key}": {error}') from error


def read_array(path: str, key: str, where: str) -> Any:
    """A `.npy` file, or the entry `key` of a `.npz` file."""
    with arrays_in(path, key, where) as arrays:
        return arrays[key]
