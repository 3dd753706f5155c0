"""Which entries of a folder are images."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from ...errors import InputError
from ..quiet import quiet

NIFTI = (".nii", ".nii.gz", ".hdr")
PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
DICOM = (".dcm", ".dicom", ".ima")
SUFFIXES = (*NIFTI, *PICTURES, *DICOM, ".nrrd", ".nhdr", ".mha", ".mhd", ".mnc", ".gipl", ".gipl.gz", ".vtk", ".mrc")


def suffix_of(path: Path) -> str:
    """The image suffix in lower case, or nothing."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def dicom_series(folder: Path) -> list[list[str]]:
    """The files of each DICOM series that lies directly in `folder`."""
    with quiet():
        import itk

        names = itk.GDCMSeriesFileNames.New()
        names.SetUseSeriesDetails(True)
        names.SetDirectory(str(folder))
        return [list(names.GetFileNames(uid)) for uid in names.GetSeriesUIDs()]


def find_images(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    """The named files, and the images in the named folders in natural order. A DICOM series is one image."""
    found = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        images = _in_folder(path) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path} holds no image files ({', '.join(SUFFIXES[:2])}, .nrrd, .mha, .dcm, .png, ...).")
        found += images
    return found


def _in_folder(folder: Path) -> list[Path]:
    entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=_natural)
    files = [entry for entry in entries if suffix_of(entry) and not entry.is_dir()]
    if any(suffix_of(file) not in DICOM for file in files):
        return files
    series = dicom_series(folder)
    if any(len(slices) > 1 for slices in series):
        return [folder]
    subfolders = [entry for entry in entries if entry.is_dir() and dicom_series(entry)]
    return (files or sorted((Path(slices[0]) for slices in series), key=_natural)) + subfolders


def _natural(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]
