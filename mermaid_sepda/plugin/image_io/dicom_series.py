"""Sorts DICOM files into series, by their headers."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from .formats import DICOM, SIDECARS, suffix_of

SCOUT = re.compile(r"locali[sz]er|scout|survey|topogram", re.IGNORECASE)
PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@dataclass(frozen=True)
class Series:
    """The files of one DICOM series. As a path it is their folder if it has no other series, or else the first file."""

    path: Path
    files: tuple[Path, ...]
    places: int  # how many different positions its files give
    volume: bool  # whether it has more than one slice or frame
    scout: bool
    session: tuple[str, str]  # the patient and the study
    description: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def is_dicom(path: Path) -> bool:
    """Scanners give these files any suffix or none. Old ones lack the preamble, and start with a tag of group 8."""
    if known := suffix_of(path) or suffix_of(path, SIDECARS):
        return known in DICOM
    with open(path, "rb") as file:
        start = file.read(132)
    return start.endswith(b"DICM") or start.startswith((b"\x08\x00\x00\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00"))


def read_dataset(path: Path) -> Any:
    """Its pixels stay on disk until they are asked for."""
    import pydicom

    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    try:
        dataset = pydicom.dcmread(path, force=True, defer_size=2**12)
        int(dataset.get("NumberOfFrames") or 1)  # values are parsed only when they are asked for
    except Exception as error:  # whatever struct, zlib or pydicom makes of a damaged file
        raise InputError(f"{path} cannot be read: it is cut short or damaged ({error}).") from error
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if not has_image(dataset) and (not kind or "Image Storage" in kind.name):
        raise InputError(f"{path} cannot be read: it is cut short or damaged, and has no pixels.")
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    return dataset


def has_image(dataset: Any) -> bool:
    return "Rows" in dataset and any(name in dataset for name in PIXELS)


def sorted_into_series(files: Iterable[Path]) -> tuple[list[Series], list[Path]]:
    """The series in the order of their first files, and the files that hold no image, such as reports."""
    groups: dict[tuple[str, str], list[tuple[Series, str]]] = {}
    others = []
    with warnings.catch_warnings(action="ignore"):  # of values that break the standard
        for file in files:
            if has_image(dataset := read_dataset(file)):
                key = str(dataset.get("PatientID")), dataset.get("SeriesInstanceUID") or str(file.parent)
                groups.setdefault(key, []).append((_alone(file, dataset), str(dataset.get("ImagePositionPatient"))))
            else:
                others.append(file)
    sharing = Counter(members[0][0].path.parent for members in groups.values())
    return [_joined(members, sharing[members[0][0].path.parent] == 1) for members in groups.values()], others


def _alone(file: Path, dataset: Any) -> Series:
    description = str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or dataset.get("Modality") or "")
    return Series(
        path=file,
        files=(file,),
        places=1,
        volume=int(dataset.get("NumberOfFrames") or 1) > 1 or "MOSAIC" in str(dataset.get("ImageType")),
        scout=bool(SCOUT.search(description)) or "LOCALIZER" in str(dataset.get("ImageType")),
        session=(str(dataset.get("PatientID") or ""), str(dataset.get("StudyInstanceUID"))),
        description=description,
    )


def _joined(members: list[tuple[Series, str]], own_folder: bool) -> Series:
    """From each file as a series of its own, with its position."""
    parts, places = zip(*members, strict=True)
    first: Series = parts[0]
    if len(parts) == 1:
        return first
    path, files = first.path.parent if own_folder else first.path, tuple(part.path for part in parts)
    scout = all(part.scout for part in parts)
    return replace(first, path=path, files=files, places=len(set(places)), volume=True, scout=scout)
