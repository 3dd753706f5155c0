"""A smooth object that is fixed in the world, and DICOM files that show it."""

import struct

import numpy as np
from pydicom import Dataset, uid
from scipy.ndimage import binary_erosion
from scipy.spatial.transform import Rotation

TURN = Rotation.from_euler("xyz", [10, -20, 35], degrees=True).as_matrix()
ROWS, COLUMNS, SPACING = 20, 24, (1.5, 1.25)  # between rows, and between columns


def tissue(points):
    """A ramp along each axis, so that any misplacement shows, and interpolation is exact."""
    return 1000 + points @ [7.0, -5, 11]


def positions(geometry):
    return geometry.to_world(np.moveaxis(np.indices(geometry.shape), 0, -1))


def error(scan):
    """The largest difference from `tissue`, away from where the data end."""
    measured = np.ones(scan.data.shape, bool) if scan.measured is None else scan.measured
    inner = binary_erosion(measured, np.ones((1,) * (measured.ndim - 2) + (7, 7)))
    return abs(scan.data - tissue(positions(scan.geometry)))[inner].max()


def seen_from(position, turn=TURN):
    rows, columns = np.indices((ROWS, COLUMNS))[..., None]
    return tissue(position + rows * SPACING[0] * turn[:, 1] + columns * SPACING[1] * turn[:, 0])


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def save_dicom(path, pixels, **tags):
    dataset = item(SOPClassUID=uid.MRImageStorage, Modality="MR", StudyInstanceUID="1.2", SeriesInstanceUID="1.2.3")
    dataset.set_pixel_data(np.round(pixels).astype("int16"), "MONOCHROME2", 16)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def plane(position, turn=TURN):
    orientation = decimals(turn[:, :2].T)
    return {
        "ImagePositionPatient": decimals(position),
        "ImageOrientationPatient": orientation,
        "PixelSpacing": [*SPACING],
    }


def save_series(folder, depths=(0, 2, 4, 6), along=TURN[:, 2], name="{}.dcm", gain=1, **tags):
    """A file for each of `depths`, in shuffled order. A tag's value may be a function of the depth."""
    for number, depth in zip(np.random.default_rng(0).permutation(len(depths)), depths, strict=True):
        own = {tag: value(depth) if callable(value) else value for tag, value in tags.items()}
        position = np.array([3.0, -4, 5]) + depth * np.asarray(along)
        stored = (gain * seen_from(position) - own.get("RescaleIntercept", 0)) / own.get("RescaleSlope", 1)
        save_dicom(folder / name.format(number), stored, **plane(position) | own)
    return folder


def csa_header(**tags):
    """Siemens' private header, in its second version."""
    block = b"SV10\4\3\2\1" + struct.pack("<2I", len(tags), 77)
    for name, (kind, values) in tags.items():
        block += struct.pack("<64si4s3i", name.encode(), len(values), kind.encode(), 0, len(values), 77)
        for text in (f"{value}\0".encode() for value in values):
            block += struct.pack("<4i", len(text), len(text), 77, len(text)) + text + bytes(-len(text) % 4)
    return block
