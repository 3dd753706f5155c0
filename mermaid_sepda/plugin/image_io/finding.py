"""Which files and series the user means by the names of files and folders."""

import re
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ...errors import InputError
from .bids import bids_images, is_bids
from .dicom_series import Series, is_dicom, sorted_into_series
from .formats import DICOM, PICTURES, SIDECARS, TIFF, companions, header_of, stem_of, suffix_of

Source: TypeAlias = Path | Series


class Search:
    """Finds images, and keeps in `passed_over` whatever it leaves out, with the reason.

    With a `suffix`, a file's name before its extension, or a series' description, must end in that.
    """

    def __init__(self, suffix: str | None = None) -> None:
        self.suffix = suffix
        self.passed_over: dict[Path, str] = {}
        self._skip: set[Path] = set()

    def skip(self, *paths: str | PathLike[str] | None) -> None:
        """Leave these files, series and subfolders out, unremarked."""
        self._skip |= {header_of(Path(path)).resolve() for path in paths if path is not None}

    def named(self, paths: Iterable[str | PathLike[str]]) -> list[Source]:
        """`paths`, with the files that make up one image joined, as after a shell has expanded `scans/*`."""
        given = [path if isinstance(path, Series) else Path(path) for path in paths]
        for path in given:
            if not Path(path).exists():
                raise InputError(f"{path} does not exist.")
        files = [path for path in given if isinstance(path, Path) and not path.is_dir()]
        stands_for: dict[Source, Source | None] = {file: header_of(file) for file in files}
        stands_for |= {file: file.parent for file in files if file.name.upper() == "DICOMDIR"}
        stands_for |= {data: None for file in set(files) for data in companions(file)}
        if len(given) > 1:
            sidecars = [file for file in files if suffix_of(file, SIDECARS) and stands_for[file]]
            stands_for |= dict.fromkeys(self._pass_over(sidecars, "not an image"))
        folders: dict[Path, list[Path]] = {}
        for file in filter(is_dicom, (file for file in dict.fromkeys(files) if stands_for[file] == file)):
            folders.setdefault(file.parent, []).append(file)
        for slices in folders.values():
            stands_for |= dict.fromkeys(slices)
            for series in self._series(slices):
                parts = [series] if series.places > 1 else [self._series([file])[0] for file in series.files]
                stands_for |= {part.files[0]: part for part in parts}
        return [source for path in given if (source := stands_for.get(path, path)) is not None]

    def images(self, sources: Iterable[Source]) -> list[Source]:
        """The named images, and those in the named folders in natural order."""
        found: list[Source] = []
        for source in sources:
            if isinstance(source, Series) or not source.is_dir():
                found += self._wanted([source])
            elif images := self._under(source):
                found += images
            else:
                kind = f'whose names end in "{self.suffix}"' if self.suffix else "(.nii, .nrrd, .mha, .dcm, .png, ...)"
                raise InputError(f"{source} holds no image files {kind}.")
        return found

    def _under(self, root: Path) -> list[Source]:
        if is_bids(root):
            images, others = bids_images(root, self.suffix)
            self.passed_over |= others
            return self._wanted(sorted(images, key=_natural))
        found = self._tree(root, frozenset())
        series = [source for source in found if isinstance(source, Series)]
        if not all(one.scout for one in series):
            found = self._without(found, [one for one in series if one.scout], "a localizer")
        if any(isinstance(source, Series) and source.volume for source in found):
            flat = [s for s in found if (not s.volume if isinstance(s, Series) else suffix_of(s) in PICTURES + TIFF)]
            found = self._without(found, flat, "a picture beside DICOM volumes")
        if self.suffix is None:
            _require_one_kind(root, found)
        return found

    def _tree(self, folder: Path, above: frozenset[Path]) -> list[Source]:
        """A folder's own images, or else those of its subfolders."""
        entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=_natural)
        if any(entry.name.upper() == "DICOMDIR" for entry in entries):  # a series may then span several folders
            files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name.upper() != "DICOMDIR")
            return self._among(sorted(files, key=_natural))
        above |= {folder.resolve()}
        folders = [entry for entry in entries if entry.is_dir() and entry.resolve() not in above | self._skip]
        own = self._among([entry for entry in entries if not entry.is_dir()])
        if not own or all(map(_is_flat, own)):
            inner = Search(self.suffix)
            inner.skip(*self._skip)
            results = inner._pass_over([entry for entry in folders if (entry / "result.json").exists()], "a result")
            below = [image for entry in folders if entry not in results for image in inner._tree(entry, above)]
            volumes = [image for image in below if not _is_flat(image)]
            if not own or len(volumes) > len(own) or any(isinstance(image, Series) for image in volumes):
                self.passed_over |= inner.passed_over
                self._pass_over(own, "a picture beside folders of scans")
                return below
        self._pass_over(folders, "a folder beside images")
        return own

    def _among(self, files: list[Path]) -> list[Source]:
        images = [file for file in files if suffix_of(file) not in ("", *DICOM)]
        taken = {*images, *(data for image in images for data in companions(image))}
        slices = [file for file in files if file not in taken and file.is_file() and is_dicom(file)]
        self._pass_over(sorted(set(files) - taken - set(slices)), "not an image")
        found = self._wanted([*images, *self._series(slices)])
        scans = [source for source in found if isinstance(source, Series) or suffix_of(source) not in PICTURES]
        if pictures := [source for source in found if isinstance(source, Path) and suffix_of(source) in PICTURES]:
            stems = {stem_of(Path(scan)) for scan in scans}
            previews = pictures if len(pictures) <= len(scans) else [one for one in pictures if stem_of(one) in stems]
            found = self._without(found, previews, "a picture beside scans")
        copies = [scan for scan in scans if isinstance(scan, Path)]
        if len(copies) <= sum(isinstance(scan, Series) and scan.volume for scan in scans):
            found = self._without(found, copies, "a file beside a DICOM series")
        return found

    def _series(self, files: list[Path]) -> list[Series]:
        series, others = sorted_into_series(files)
        self._pass_over(others, "a DICOM file without an image")
        return series

    def _wanted(self, sources: Sequence[Source]) -> list[Source]:
        kept = [source for source in sources if not self._skip or Path(source).resolve() not in self._skip]
        if self.suffix is None:
            return kept
        end = self.suffix.casefold()
        others = [source for source in kept if not any(name.casefold().endswith(end) for name in _names(source))]
        return self._without(kept, others, f'does not end in "{self.suffix}"')

    def _without(self, sources: list[Source], unwanted: Sequence[Source], reason: str) -> list[Source]:
        dropped = set(self._pass_over(unwanted, reason))
        return [source for source in sources if source not in dropped]

    def _pass_over(self, sources: Sequence[Source], reason: str) -> Sequence[Source]:
        self.passed_over |= {Path(source): reason for source in sources}
        return sources


def find_images(paths: Iterable[str | PathLike[str]], suffix: str | None = None) -> list[Source]:
    """The named images, and those in the named folders in natural order. `read_images` takes each of them."""
    search = Search(suffix)
    found = search.images(search.named(paths))
    return [Path(one) if isinstance(one, Series) and (one.path.is_dir() or not one.files[1:]) else one for one in found]


def files_of(source: str | PathLike[str]) -> list[Path]:
    """Every file that the images in `source` are read from."""
    if isinstance(source, Series):
        return list(source.files)
    if Path(source).is_dir() or Path(source).name.upper() == "DICOMDIR":
        search = Search()
        return [file for image in search.images(search.named([source])) for file in files_of(image)]
    header = header_of(Path(source))
    return [header, *companions(header)] if header.is_file() else []


def _require_one_kind(root: Path, found: list[Source]) -> None:
    """A person's several scans, or a folder of images and one of their labels, must not pass for as many subjects."""
    sessions: dict[tuple[str, str], set[str]] = {}
    for series in (source for source in found if isinstance(source, Series) and source.session[0]):
        sessions.setdefault(series.session, set()).add(series.description)
    for (patient, _), kinds in sessions.items():
        if len(kinds) > 1:
            raise InputError(
                f"{root} holds several kinds of DICOM series of patient {patient}: {', '.join(sorted(kinds))}. "
                "Name the folder of one, or choose with --suffix."
            )
    files = [source for source in found if isinstance(source, Path)]
    if len({file.parent for file in files}) > 1:
        fork = next(parent for parent in files[0].parents if all(file.is_relative_to(parent) for file in files))
        first: dict[str, Path] = {}
        for file in files:
            if (other := first.setdefault(file.relative_to(fork).parts[0], file)) != file:
                raise InputError(
                    f"{root} has subfolders with several images each, such as {other.relative_to(root)} and "
                    f"{file.relative_to(root)}. Name the folders to use, or choose with --suffix."
                )


def _is_flat(source: Source) -> bool:
    return not source.volume if isinstance(source, Series) else suffix_of(source) in PICTURES


def _names(source: Source) -> list[str]:
    return [Path(source).name, stem_of(Path(source)), *([source.description] if isinstance(source, Series) else [])]


def _natural(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.as_posix()))]
