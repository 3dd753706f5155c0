"""DICOM series: every voxel must show the tissue at the place that its geometry gives."""

import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydicom import uid

from mermaid_sepda.errors import InputError
from mermaid_sepda.plugin import image_io as io
from tests import file_cases as cases
from tests.file_cases import TURN, error, item, plane, save_dicom, save_series, seen_from

ROUNDED = 0.6  # the files hold whole numbers; a tenth of a millimetre is worth more than this


@settings(max_examples=12)
@example(steps=[1.5, 2, 1.5], tilt=0)
@given(steps=st.lists(st.sampled_from([1.5, 2, 3, 6]), min_size=3, max_size=7), tilt=st.sampled_from([0, 0.3, 12, -28]))
def test_slices_lie_where_they_say_whatever_their_spacing_and_tilt(tmp_path_factory, steps, tilt):
    along = TURN @ [0, np.tan(np.radians(tilt)), 1]
    scan = io.read_image(save_series(tmp_path_factory.mktemp("series"), np.cumsum([0, *steps]), along))
    assert error(scan) < ROUNDED and scan.geometry.unit == "mm"
    assert scan.geometry.directions.T @ scan.geometry.directions == pytest.approx(np.eye(3), abs=0.01)
    assert scan.geometry.basis[:, 0] @ TURN[:, 2] * (len(scan.data) - 1) == pytest.approx(sum(steps), 1e-4)
    assert bool(scan.notes) == scan.resampled == (len(set(steps)) > 1 or abs(tilt) > 1)


def test_missing_slices_are_no_data_but_thicker_ones_are(tmp_path):
    gapped = save_series(tmp_path / "gapped", [0, 2, 4, 10, 12, 14], SliceThickness=2)
    scan = io.read_image(gapped)
    assert scan.measured.all((1, 2)).tolist() == [1, 1, 1, 0, 0, 1, 1, 1] and "missing slices" in scan.notes[0]
    whole = io.read_image(save_series(tmp_path / "whole", range(0, 16, 2)))
    assert (io.Cohort([gapped], whole).coverage() == scan.measured).all()

    mixed = save_series(tmp_path / "mixed", [0, 2, 4, 8, 14, 20], SliceThickness=lambda depth: 2 if depth < 5 else 6)
    (scan,) = io.read_images(mixed)
    assert scan.measured is None and len(scan.data) == 11 and error(scan) < ROUNDED


def test_each_slice_has_its_own_rescale(tmp_path):
    save_series(tmp_path, gain=100, RescaleSlope=lambda depth: 1 + 4.25 * depth, RescaleIntercept=lambda d: 1e5 - 9 * d)
    scan = io.read_image(tmp_path)
    assert scan.data == pytest.approx(100 * cases.tissue(cases.positions(scan.geometry)), abs=14)


def test_repeated_positions_are_frames_in_time_or_copies(tmp_path):
    for name, time in (("a{}", 2), ("b{}", 1)):
        save_series(tmp_path, name=name, gain=time, TemporalPositionIdentifier=time)
    shutil.copyfile(tmp_path / "a1", tmp_path / "a1 (copy)")
    first, second = io.read_images(tmp_path)
    assert error(first) < ROUNDED and second.data == pytest.approx(2 * first.data, abs=1.5)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"EchoTime": 80}, "repeated slice positions.*EchoTime"),
        ({}, "repeated slice positions.*no time"),
        ({"depths": [6, 8]}, "not every position repeats"),
        ({"depths": [8, 10], "along": TURN @ [0.5, 0, 1]}, "along one line"),
        ({"depths": [8, 10], "PixelSpacing": [2, 2]}, "2 stacks"),
        ({"depths": [8], "ImagePositionPatient": None}, "do not give their positions"),
    ],
)
def test_a_series_that_is_no_one_volume_is_refused(tmp_path, second, cause):
    save_series(tmp_path)
    save_series(tmp_path, name="b{}.dcm", gain=2, **second)
    with pytest.raises(InputError, match=cause):
        io.read_images(tmp_path)


def test_a_plan_of_the_slices_is_left_out_and_a_damaged_slice_named(tmp_path):
    save_dicom(save_series(tmp_path) / "plan.dcm", np.ones((8, 8)), **plane(np.zeros(3), np.eye(3)))
    scan = io.read_image(tmp_path)
    assert error(scan) < ROUNDED and "plan.dcm" in scan.notes[0]
    content = (tmp_path / "2.dcm").read_bytes()
    for length in (300, len(content) - 100):
        (tmp_path / "2.dcm").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"2\.dcm cannot be read.*cut short"):
            io.read_image(tmp_path)


def test_enhanced_frames_are_sorted_and_rescaled_by_their_own_groups(tmp_path):
    depths, slopes = [4, 0, 6, 2], [0.5, 1, 0.25, 0.125]
    places = [depth * TURN[:, 2] for depth in depths]
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=cases.decimals(place))],
            PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=0)],
        )
        for place, slope in zip(places, slopes, strict=True)
    ]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=cases.decimals(TURN[:, :2].T))],
        PixelMeasuresSequence=[item(PixelSpacing=[*cases.SPACING], SliceThickness=1)],
    )
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": [shared]}
    pixels = np.array([seen_from(place) / slope for place, slope in zip(places, slopes, strict=True)])
    save_dicom(tmp_path / "a.dcm", pixels, SOPClassUID=uid.EnhancedMRImageStorage, **groups)
    scan = io.read_image(tmp_path / "a.dcm")
    assert scan.data.shape == pixels.shape and error(scan) < ROUNDED


@pytest.mark.parametrize(
    ("tags", "count", "unit"), [({"SpacingBetweenSlices": 2}, 1, "mm"), ({}, 1, "px"), ({"FrameTime": 40}, 4, "mm")]
)
def test_frames_without_positions_follow_in_space_or_time(tmp_path, tags, count, unit):
    pixels = np.array([seen_from(2 * k * TURN[:, 2]) for k in range(4)])
    save_dicom(tmp_path / "a.dcm", pixels, **plane(np.zeros(3)), **tags)
    scans = io.read_images(tmp_path / "a.dcm")
    assert (len(scans), scans[0].geometry.unit) == (count, unit) and (unit == "px" or error(scans[0]) < ROUNDED)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_mosaic_is_its_volume(tmp_path, sign):
    normal, tiles = sign * TURN[:, 2], np.zeros((9, cases.ROWS, cases.COLUMNS))
    tiles[:7] = [seen_from(3 * k * normal) for k in range(7)]
    pixels = tiles.reshape(3, 3, *tiles.shape[1:]).swapaxes(1, 2).reshape(3 * cases.ROWS, -1)
    corner = -TURN[:, :2] @ [cases.COLUMNS * cases.SPACING[1], cases.ROWS * cases.SPACING[0]]  # of the whole sheet
    kind = ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]
    dataset = save_dicom(tmp_path / "a.ima", pixels, **plane(corner), ImageType=kind, SpacingBetweenSlices=3)
    with pytest.raises(InputError, match=r"a\.ima is a Siemens mosaic"):
        io.read_image(tmp_path / "a.ima")
    header = cases.csa_header(NumberOfImagesInMosaic=("US", [7]), SliceNormalVector=("FD", normal.tolist()))
    dataset.private_block(0x29, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", header)
    dataset.save_as(tmp_path / "a.ima", enforce_file_format=True)
    scan = io.read_image(tmp_path / "a.ima")
    assert scan.data.shape == (7, *tiles.shape[1:]) and error(scan) < ROUNDED


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_compressed_pixels_keep_their_sign(tmp_path, syntax, encode):
    pixels = np.random.default_rng(0).integers(-2000, 2000, (8, 9), "int16")
    dataset = save_dicom(tmp_path / "a.dcm", pixels, BitsStored=12, HighBit=11)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate([encode(pixels.view("uint16") & 0xFFF)])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert (io.read_image(tmp_path / "a.dcm").data == pixels).all()
