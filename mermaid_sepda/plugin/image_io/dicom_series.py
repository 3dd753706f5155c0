"""Sorts DICOM files into series, by their headers."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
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
    groups: dict[tuple[str, str], list[tuple[Path, Any]]] = {}
    others = []
    with warnings.catch_warnings(action="ignore"):  # of values that break the standard
        for file in files:
            dataset = read_dataset(file)
            if has_image(dataset):
                key = str(dataset.get("PatientID")), dataset.get("SeriesInstanceUID") or str(file.parent)
                groups.setdefault(key, []).append((file, dataset))
            else:
                others.append(file)
        folders = [members[0][0].parent for members in groups.values()]
        return [_series(members, folders.count(members[0][0].parent) == 1) for members in groups.values()], others


def _series(members: list[tuple[Path, Any]], alone: bool) -> Series:
    files, datasets = zip(*members, strict=True)
    first = datasets[0]
    description = str(first.get("SeriesDescription") or first.get("ProtocolName") or first.get("Modality") or "")
    return Series(
        path=files[0].parent if alone and len(files) > 1 else files[0],
        files=files,
        places=len({str(dataset.get("ImagePositionPatient")) for dataset in datasets}),
        volume=len(files) > 1 or int(first.get("NumberOfFrames") or 1) > 1 or "MOSAIC" in str(first.get("ImageType")),
        scout=bool(SCOUT.search(description)) or all("LOCALIZER" in str(d.get("ImageType")) for d in datasets),
        session=(str(first.get("PatientID") or ""), str(first.get("StudyInstanceUID"))),
        description=description,
    )
