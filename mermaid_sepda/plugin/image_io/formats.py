"""What a file's name says of its format, and which files make up one image."""

import re
from pathlib import Path

NIFTI = (".nii", ".nii.gz")
PAIR_HEADERS, PAIR_DATA = (".hdr", ".hdr.gz"), (".img", ".img.gz")
MGH, MINC = (".mgz", ".mgh"), (".mnc", ".mnc.gz")
NRRD, META = (".nrrd", ".nhdr"), (".mha", ".mhd")
PICTURES, TIFF = (".png", ".jpg", ".jpeg", ".bmp"), (".tif", ".tiff")
DICOM = (".dcm", ".dicom", ".ima")
OTHERS = (".gipl", ".gipl.gz", ".vtk", ".mrc")
SUFFIXES = (*NIFTI, *PAIR_HEADERS, *MGH, *MINC, *NRRD, *META, *PICTURES, *TIFF, *DICOM, *OTHERS)
SIDECARS = (".json", ".txt", ".csv", ".tsv", ".xlsx", ".md", ".xml", ".html", ".pdf", ".log", ".mat", ".bval", ".bvec")

HEADER_BYTES = 2**16
DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile\s*=)[ \t]*(.*?)\r?$", re.MULTILINE)


def suffix_of(path: Path, among: tuple[str, ...] = SUFFIXES) -> str:
    """The image suffix in lower case, or nothing."""
    name = path.name.lower()
    return next((suffix for suffix in among if name.endswith(suffix)), "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path, SUFFIXES + PAIR_DATA))]


def beside(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The file of the same stem with one of `suffixes`, in small letters or in capitals."""
    names = (stem_of(path) + spelt for suffix in suffixes for spelt in (suffix, suffix.upper(), suffix.title()))
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def header_of(path: Path) -> Path:
    """The `.hdr` of an `.img` file. Any other file stands for itself."""
    return (suffix_of(path, PAIR_DATA) and beside(path, PAIR_HEADERS)) or path


def companions(path: Path) -> list[Path]:
    """The other files that the image in `path` is read from."""
    suffix = suffix_of(path)
    if suffix in PAIR_HEADERS:
        return [file for file in (beside(path, PAIR_DATA), beside(path, (".mat",))) if file]
    if suffix not in NRRD + META:
        return []
    with open(path, "rb") as file:
        start = file.read(HEADER_BYTES)
    if not (found := DATA_FILE.search(start)):
        return []
    name = found[1].decode(errors="surrogateescape").strip()
    if name.startswith("LIST"):  # one file for each slice, in the lines that follow
        files = [path.parent / line for line in start[found.end() :].decode(errors="surrogateescape").splitlines()]
    elif pattern := re.match(r"(\S*%\d*d\S*)\s", name):  # or numbered files
        numbered = path.parent / re.sub(r"%\d*d", "*", pattern[1])
        files = sorted(numbered.parent.glob(numbered.name))
    else:
        files = [path.parent / name]
    return [file for file in files if file.is_file()]
