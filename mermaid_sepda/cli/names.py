"""Tells which row of a table, or which file of labels, belongs to an image, by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

from ..plugin.image_io.formats import stem_of

Key = TypeVar("Key")

DEEPEST = 5
"""The parts of a path that may name its subject, as in sub-01/ses-1/anat/T1/scan.nii."""


def candidates(images: Sequence[str], names: Mapping[Key, str], home: Path) -> list[list[Key]]:
    """For each image, the keys of the `names` that fit it best.

    A name fits if it is the image's path from `home`, or else if its words stand together in that path: the nearer
    the file's own name and the more of them, the better. So "sub-7" fits sub-07/anat/T1.nii, but not sub-17.nii.
    A path from another machine fits by its last folder and its file.
    """
    paths, runs, ends = defaultdict(list), defaultdict(list), defaultdict(list)
    for key, name in names.items():
        if path := Path(name.replace("\\", "/")).parts:
            paths[os.path.abspath(home.joinpath(*path))].append(key)
            runs[_words(path)].append(key)
            ends[_words(path[-2:])].append(key)
    places = [Path(image).absolute().parts for image in images]
    return [paths.get(os.path.abspath(Path(*x))) or _by_words(x, runs) or ends.get(_words(x[-2:]), []) for x in places]


def _by_words(parts: Sequence[str], runs: Mapping[tuple[str, ...], list[Key]]) -> list[Key]:
    for words in (_words(parts[-depth:]) for depth in range(1, DEEPEST + 1)):
        for length in range(len(words), 0, -1):
            inside = dict.fromkeys(words[i : i + length] for i in range(len(words) - length + 1))
            if found := [key for run in inside for key in runs.get(run, ())]:
                return found
    return []


def _words(parts: Sequence[str]) -> tuple[str, ...]:
    """Without the zeros that a spreadsheet drops from a number."""
    text = normalize("NFC", "/".join([*parts[:-1], stem_of(Path(parts[-1])) or parts[-1]])).casefold()
    return tuple(str(int(word)) if word.isdecimal() else word for word in re.findall(r"[^\W_]+", text))
