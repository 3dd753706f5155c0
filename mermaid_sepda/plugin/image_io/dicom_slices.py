"""The slices in one DICOM file, each with its own place and rescale: by pydicom, and by nibabel for a mosaic."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import pixels
from pydicom.tag import Tag

from ...errors import InputError
from . import dicom_codecs
from .dicom_series import has_image, read_dataset
from .scan import Floats
from .stored import ANY_CODEC, check_claim, check_size

CONTRASTS = ("EchoNumbers", "EchoTime", "EffectiveEchoTime", "ComplexImageComponent", "DiffusionBValue")
TIMES = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "TriggerTime", "NominalCardiacTriggerDelayTime"),
    *("FrameReferenceTime", "AcquisitionNumber", "AcquisitionTime"),
)
SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")


@dataclass(frozen=True, eq=False)
class Slice:
    file: Path
    values: NDArray[Any]  # [colours, rows, columns]
    position: Floats | None  # of the first pixel
    directions: Floats  # [3, 2], in which the column and the row number grow
    spacing: Floats | None  # [2], likewise
    thickness: float  # 0 if it is not given
    contrast: dict[str, str]
    times: dict[str, float]
    palette: NDArray[Any] | None = None


_tag = cache(Tag)  # pydicom is slow to find that a dataset lacks a keyword


class _Tags:
    """A frame's attributes: its own functional groups first, then the shared ones, then the file's."""

    def __init__(self, dataset: Any, frame: int) -> None:
        own, shared = (dataset.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))
        groups = [*own[frame : frame + 1], *shared[:1]]
        items = [
            part[0] for group in groups for part in group if part.VR == "SQ" and part.value and not part.is_private
        ]
        self._places = [*items, dataset, *(dataset.get("DetectorInformationSequence") or [])[:1]]

    def get(self, *names: str) -> Any:
        values = (place[tag].value for tag in map(_tag, names) for place in self._places if tag in place.keys())  # noqa: SIM118
        return next((value for value in values if value is not None and value != ""), None)

    def numbers(self, *names: str) -> Any:
        return None if (value := self.get(*names)) is None else np.array(value, float)


def read_slices(path: Path) -> list[Slice]:
    dataset = read_dataset(path)
    if not has_image(dataset):
        raise InputError(f"{path} is a DICOM file without an image, such as a report, a plan or contours.")
    count, colours = int(dataset.get("NumberOfFrames") or 1), int(dataset.get("SamplesPerPixel") or 1)
    check_size(path, (dataset.Columns, dataset.Rows, 1, count), colours)
    syntax = dataset.file_meta.TransferSyntaxUID
    claimed = dataset.Rows * dataset.Columns * count * dataset.BitsAllocated // 8
    check_claim(path, claimed, path.stat().st_size, ANY_CODEC if syntax.is_compressed or syntax.is_deflated else 1)
    dicom_codecs.register()
    try:
        frames = pixels.pixel_array(dataset).reshape(count, dataset.Rows, dataset.Columns, colours)
    except (ValueError, RuntimeError, AttributeError) as error:
        cause = str(error).splitlines()[-1].strip(" .")
        raise InputError(f"{path} cannot be read: its pixels are cut short or cannot be decoded ({cause}).") from error
    slices = [_slice(path, dataset, _Tags(dataset, i), frame) for i, frame in enumerate(frames)]
    if "MOSAIC" in str(dataset.get("ImageType")):
        return _tiles(dataset, slices[0])
    if count > 1 and all(np.array_equal(slices[0].position, other.position) for other in slices):  # type: ignore[arg-type]
        return _in_sequence(_Tags(dataset, 0), slices)
    return slices


def _slice(path: Path, dataset: Any, tags: _Tags, frame: NDArray[Any]) -> Slice:
    palette = None
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        palette = pixels.apply_color_lut(np.arange(2**dataset.BitsStored).astype(frame.dtype), dataset)[:, :3]
    elif "ModalityLUTSequence" in dataset:
        frame = pixels.apply_modality_lut(frame, dataset)
    else:
        if dataset.get("PhotometricInterpretation") == "MONOCHROME1":  # its lowest value is white
            frame = ~frame if dataset.PixelRepresentation else 2**dataset.BitsStored - 1 - frame
        slope, intercept = tags.get("RescaleSlope", "DoseGridScaling") or 1, tags.get("RescaleIntercept") or 0
        if (slope, intercept) != (1, 0):
            frame = (frame * np.float64(slope) + float(intercept)).astype(np.float32)
    orientation, position, spacing = (
        tags.numbers(*names) for names in (["ImageOrientationPatient"], ["ImagePositionPatient"], SPACINGS)
    )
    directions = np.eye(3)[:, :2] if orientation is None or not orientation.any() else orientation.reshape(2, 3).T
    if position is None and (location := tags.get("SliceLocation")) is not None:
        position = np.cross(*directions.T) * float(location)
    contrast = {name: str(tags.get(name)) for name in CONTRASTS}
    contrast["ImageType"] = str(list(tags.get("FrameType", "ImageType") or [])[2:4])
    times = {name: float(str(time).replace(":", "")) for name in TIMES if (time := tags.get(name)) is not None}
    spacing = np.broadcast_to(spacing, 2)[::-1] if spacing is not None and spacing.all() else None
    thickness = abs(float(tags.get("SpacingBetweenSlices", "SliceThickness") or 0))
    return Slice(path, np.moveaxis(frame, -1, 0), position, directions, spacing, thickness, contrast, times, palette)


def _in_sequence(tags: _Tags, slices: list[Slice]) -> list[Slice]:
    """Frames that have no positions of their own follow one another in space or in time, as their file says."""
    first, count = slices[0], len(slices)
    if any(other.times != first.times or other.contrast != first.contrast for other in slices):
        return slices
    if tags.get("FrameTime", "FrameTimeVector", "CineRate") is not None:
        return [replace(one, times={"frame": i}) for i, one in enumerate(slices)]
    offsets = tags.numbers("GridFrameOffsetVector", "SliceLocationVector")
    if offsets is None:
        step = float(tags.get("SpacingBetweenSlices", "SliceThickness") or 0)
        slices = slices if step else [replace(one, spacing=None) for one in slices]  # no depth, so no lengths at all
        offsets = np.arange(count) * (step or 1)
    start, normal = np.zeros(3) if first.position is None else first.position, np.cross(*first.directions.T)
    places = (start + normal * (offset - offsets[0]) for offset in offsets[:count])
    return [replace(one, position=place) for one, place in zip(slices, places, strict=True)]


def _tiles(dataset: Any, whole: Slice) -> list[Slice]:
    from nibabel.nicom import csareader, dicomwrappers

    try:
        mosaic: Any = dicomwrappers.MosaicWrapper(dataset)
        if csareader.get_slice_normal(mosaic.csa_header) is None:
            raise dicomwrappers.WrapperError
        mosaic.get_pixel_array = lambda: whole.values[0]  # rescaled
        tiles, affine = mosaic.get_unscaled_data(), mosaic.affine
    except (dicomwrappers.WrapperError, csareader.CSAError, csareader.CSAReadError, ValueError) as error:
        raise InputError(
            f"{whole.file} is a Siemens mosaic without a CSA header that gives the number and order of its slices."
        ) from error
    places = (affine[:3, 3] + k * affine[:3, 2] for k in range(tiles.shape[2]))
    return [replace(whole, values=tiles[None, :, :, k], position=place) for k, place in enumerate(places)]
