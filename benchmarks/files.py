"""Reading files and `sepda apply` beside SimpleITK, in CPU seconds on one thread.

    python -m benchmarks.files [PART ...]

The small image is a hippocampus crop, and the large one MNI152 at 1 mm. "Difference" is the largest between the two
results, over the image's range.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, encaps, uid

from mermaid_sepda.plugin import image_io

from .anatomy import DATA
from .measure import MALLOC, restart_with, row, table

PAIRS = {
    "small": ("hippocampus3d/images/hippocampus_001.nii.gz", "hippocampus3d/images/hippocampus_003.nii.gz"),
    "large": ("mni152/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz", "colin27/ch2.nii.gz"),
}
CODECS = {
    "plain": None,
    "lossless JPEG": (uid.JPEGLosslessSV1, lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=12)),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "JPEG 2000": (uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k")),
}
RESAMPLE = """
import sys, SimpleITK as sitk
image, field = sitk.ReadImage(sys.argv[1], sitk.sitkFloat32), sitk.ReadImage(sys.argv[2], sitk.sitkVectorFloat64)
grid = field.GetOrigin(), field.GetSpacing(), field.GetDirection()
size, transform = field.GetSize(), sitk.DisplacementFieldTransform(field)
sitk.WriteImage(sitk.Resample(image, size, transform, sitk.sitkBSpline, *grid), sys.argv[3])
"""


def cpu_seconds(work, runs=3):
    """The median, with that of any process that `work` waits for."""

    def used():
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(runs):
        start = used()
        work()
        times.append(used() - start)
    return statistics.median(times)


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def compared(name, ours, peer, results):
    difference = abs(results[0] - results[1]).max() / np.ptp(results[1])
    row(name, f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.2f}", f"{difference:.1g}")


def save_series(scan, folder, codec):
    """As 12-bit slices."""
    folder.mkdir()
    geometry, series = scan.geometry, uid.generate_uid()
    for k, pixels in enumerate((scan.data.clip(0) * (4095 / scan.data.max())).astype(np.uint16)):
        one = Dataset()
        one.set_pixel_data(pixels, "MONOCHROME2", 12)
        one.SOPClassUID, one.Modality, one.SeriesInstanceUID = uid.MRImageStorage, "MR", series
        one.ImagePositionPatient = [f"{x:.4f}" for x in geometry.to_world(np.array([k, 0, 0]))]
        one.ImageOrientationPatient = [f"{x:.6f}" for x in geometry.directions[:, :0:-1].T.ravel()]
        one.PixelSpacing, one.InstanceNumber = geometry.spacing[1:].tolist(), k + 1
        if codec:
            one.file_meta.TransferSyntaxUID, one.PixelData = codec[0], encaps.encapsulate([bytes(codec[1](pixels))])
            one["PixelData"].VR, one["PixelData"].is_undefined_length = "OB", True
        one.save_as(folder / f"{k}.dcm", enforce_file_format=True)
    return folder


def read_with_itk(path):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else str(path)
    return sitk.GetArrayFromImage(sitk.ReadImage(files, sitk.sitkFloat32))


def reading(scratch):
    table("Reading", "File", "Seconds", "SimpleITK", "Ratio", "Difference")
    for size, (name, _) in PAIRS.items():
        scan = image_io.read_image(DATA / name)
        paths = {".nii.gz": DATA / name, ".nii": scratch / f"{size}.nii"}
        image_io.write_image(paths[".nii"], scan.data, scan.geometry)
        paths |= {f"DICOM, {x}": save_series(scan, scratch / f"{size} {x}", codec) for x, codec in CODECS.items()}
        for kind, path in paths.items():
            readers = [lambda path=path: image_io.read_image(path).data, lambda path=path: read_with_itk(path)]
            results = [read() for read in readers]
            compared(f"{kind}, {size}", *map(cpu_seconds, readers), results)


def applying(scratch):
    table("sepda apply, start-up included", "Image", "Seconds", "SimpleITK", "Ratio", "Difference")
    for size, names in PAIRS.items():
        (source, target), match, out = (DATA / name for name in names), scratch / f"match {size}", scratch / size
        python("-m", "mermaid_sepda", "register", source, target, "--transform", "affine", "--out", match)
        lines = [
            ("-m", "mermaid_sepda", "apply", source, "--through", match, "--out", out, "--overwrite"),
            ("-c", RESAMPLE, source, match / "displacement.nii.gz", scratch / "peer.nii.gz"),
        ]
        times = [cpu_seconds(lambda line=line: python(*line), runs=1) for line in lines]
        results = [image_io.read_image(file).data for file in (out / source.name, scratch / "peer.nii.gz")]
        compared(size, *times, [x[4:-4, 4:-4, 4:-4] for x in results])  # ITK mirrors an image at its border


PARTS = {"reading": reading, "apply": applying}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    restart_with({"OMP_NUM_THREADS": "1", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"} | MALLOC)
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts or PARTS:
            PARTS[part](Path(folder))
