"""The geometry, units and values that each format's own statement gives."""

import gzip
import shutil
import struct
import tracemalloc

import h5py
import imagecodecs
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mermaid_sepda.errors import InputError
from mermaid_sepda.plugin import image_io as io
from tests.file_cases import TURN, error, positions, tissue

RAS = np.array([-1, -1, 1])
AFFINE = nibabel.affines.from_matvec(TURN * [1, 2, 1.5], [-4, 5, 6])
PIXELS = np.random.default_rng(0).integers(0, 250, (5, 6, 7), "uint8")


def seen(affine, sides=(16, 18, 14)):
    """The tissue on the grid of one of nibabel's affines."""
    index = np.moveaxis(np.indices(sides), 0, -1)
    return np.float32(tissue(nibabel.affines.apply_affine(affine, index) * RAS))


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("stale", [0, 3])
def test_the_sform_wins_and_a_stale_qform_is_remarked(tmp_path, kind, stale):
    image = kind(seen(AFFINE), AFFINE)
    image.set_qform(AFFINE + stale * np.eye(4, k=3), "scanner", update_affine=False)
    image.to_filename(tmp_path / "a.nii")
    scan = io.read_image(tmp_path / "a.nii")
    assert error(scan) < 1e-3 and ["qform" in note for note in scan.notes] == [True] * bool(stale)


@given(shear=st.lists(st.sampled_from([0, 0.002, 0.15, -0.3]), min_size=3, max_size=3))
def test_shear_from_rounding_is_read_and_real_shear_resampled(tmp_path_factory, shear):
    path, skew = tmp_path_factory.getbasetemp() / "sheared.nii", np.eye(4)
    skew[np.triu_indices(3, 1)] = shear
    affine = (AFFINE @ skew).round(3)
    nibabel.Nifti1Image(seen(affine), affine).to_filename(path)
    scan = io.read_image(path)
    assert error(scan) < 0.2 and scan.resampled == (max(map(abs, shear)) > 0.01)
    assert (16 * 18 * 14 if scan.measured is None else scan.measured.sum()) == pytest.approx(16 * 18 * 14, 0.03)

    numbers = np.where(seen(affine) > (middle := seen(affine).mean()), 70, 7).astype("uint8")
    nibabel.Nifti1Image(numbers, affine).to_filename(path)
    labels = io.read_labels(path)
    assert set(np.unique(labels.data)) - {0} == {7, 70} and ((labels.data == 70) == (scan.data > middle)).mean() > 0.95
    io.write_image(path, scan.data, scan.geometry)
    assert positions(io.read_image(path).geometry) == pytest.approx(positions(scan.geometry), abs=1e-3)


def test_a_2d_nifti_may_be_a_coronal_slice_in_microns(tmp_path):
    affine = np.array([[2.0, 0, 0, 1], [0, 0, 1, 7], [0, 3, 0, -2], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(seen(affine, (9, 8, 1))[..., 0], np.diag([1e3, 1e3, 1e3, 1]) @ affine)
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii")
    assert error(io.read_image(tmp_path / "a.nii")) < 1e-3


@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_spms_scale_and_origin_count(tmp_path, name):
    header = nibabel.Spm2AnalyzeHeader()
    header.set_data_dtype("int16")
    header.set_data_shape((16, 18, 14))
    header.set_zooms((1, 2, 3))
    header["origin"][:3], header["scl_slope"] = (4, 9, 2), 0.125
    affine = nibabel.affines.from_matvec(np.diag([-1, 2, 3]), [3, -16, -3])  # SPM counts from 1, and flips x
    (tmp_path / "a.hdr").write_bytes(header.binaryblock)
    (tmp_path / "a.img").write_bytes(np.int16(seen(affine) * 8).tobytes("F"))
    assert error(io.read_image(tmp_path / name)) < 1e-3
    nibabel.Spm2AnalyzeImage(seen(AFFINE), AFFINE).to_filename(tmp_path / "a.hdr")  # with a .mat file
    assert error(io.read_image(tmp_path / name)) < 1e-3


def test_freesurfer_and_minc_are_in_ras(tmp_path):
    nibabel.MGHImage(seen(AFFINE), AFFINE).to_filename(tmp_path / "a.mgz")
    with h5py.File(tmp_path / "a.mnc", "w") as file:
        for axis, name in enumerate(("xspace", "yspace", "zspace")):
            place = {"step": np.linalg.norm(AFFINE[:3, axis]), "start": AFFINE[:3, 3] @ TURN[:, axis]}
            place |= {"direction_cosines": TURN[:, axis], "spacing": np.bytes_("regular__")}
            file.create_dataset(f"minc-2.0/dimensions/{name}", data=0).attrs.update(place)
        group = file.create_group("minc-2.0/image/0")
        group.create_dataset("image", data=seen(AFFINE).T).attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")
        group["image-min"], group["image-max"] = 0.0, 1.0
    for name in ("a.mgz", "a.mnc"):
        scan = io.read_image(tmp_path / name)
        assert scan.data.shape == (14, 18, 16) and error(scan) < 1e-2


@pytest.mark.parametrize("axis", [0, 3])
def test_a_nrrd_list_is_a_series_of_images(tmp_path, axis):
    frames = np.stack([seen(AFFINE), 2 * seen(AFFINE)], axis)
    header = {"space": "right-anterior-superior", "space origin": AFFINE[:3, 3], "kinds": ["domain"] * 3}
    header["kinds"].insert(axis, "list")
    header["space directions"] = np.insert(AFFINE[:3, :3].T, axis, np.nan, 0)
    nrrd.write(str(tmp_path / "a.nrrd"), frames, header)
    first, second = io.read_images(tmp_path / "a.nrrd")
    assert error(first) < 1e-3 and (second.data == 2 * first.data).all()


@pytest.mark.parametrize("unit", ["um", "microns", "µm"])
@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
def test_a_nrrd_slice_in_3d_space_and_its_units(tmp_path, name, unit):
    header = {"space": "RAS", "space origin": 1e3 * AFFINE[:3, 3], "space directions": 1e3 * AFFINE[:3, :2].T}
    nrrd.write(str(tmp_path / name), seen(AFFINE)[..., 0], header | {"space units": ["UNIT"] * 3})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"UNIT", unit.encode()))
    scan = io.read_image(tmp_path / name)
    assert scan.data.shape == (18, 16) and error(scan) < 1e-3


def test_nrrd_declares_millimetres_or_nothing_and_may_list_its_files(tmp_path):
    for units, expected in (({}, "px"), ({"units": ["mm"] * 3}, "mm")):
        nrrd.write(str(tmp_path / "a.nrrd"), PIXELS.T, {"spacings": [1, 1, 1]} | units)
        assert io.read_image(tmp_path / "a.nrrd").geometry.unit == expected
    for k, page in enumerate(PIXELS):
        page.tofile(tmp_path / f"{k}.raw")
    for files in ("%d.raw 0 4 1", "LIST\n" + "\n".join(f"{k}.raw" for k in range(5))):
        header = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 7 6 5\nencoding: raw\ndata file: {files}\n"
        (tmp_path / "a.nhdr").write_text(header)
        assert (io.read_image(tmp_path / "a.nhdr").data == PIXELS).all()


IMAGEJ = {"imagej": True, "resolution": (2, 4)}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm", "axes": "ZYX"}


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        (IMAGEJ | {"metadata": {"axes": "ZYX", "unit": "micron", "spacing": 3}}, [3e-3, 25e-5, 5e-4]),
        (IMAGEJ | {"metadata": {"axes": "ZYX", "unit": "\\u00B5m", "zunit": "mm", "spacing": 3}}, [3, 25e-5, 5e-4]),
        ({"ome": True, "metadata": OME | {"PhysicalSizeZ": 3}, "compression": "lzw"}, [3e-3, 25e-5, 5e-4]),
        ({"ome": True, "metadata": OME}, None),
        (IMAGEJ | {"metadata": {"axes": "ZYX", "unit": "micron"}}, None),
        (IMAGEJ | {"metadata": {"axes": "ZYX", "unit": "pixel", "spacing": 3}}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch", "metadata": None}, None),
    ],
)
def test_tiff_units_are_the_declared_ones_or_none(tmp_path, options, spacing):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    scan = io.read_image(tmp_path / "a.tif")
    assert (scan.data == PIXELS).all() and scan.geometry.unit == ("mm" if spacing else "px")
    assert scan.geometry.spacing == pytest.approx(spacing or [1, 1, 1])


def test_calibrated_pictures_meet_at_their_true_scale(tmp_path):
    fine = np.float32(np.indices((16, 20)).sum(0))
    for name, pixels, per in (("fine", fine, 2), ("coarse", fine.reshape(8, 2, 10, 2).mean((1, 3)), 1)):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, imagej=True, resolution=(per, per), metadata={"unit": "um"})
    coarse = io.read_image(tmp_path / "coarse.tif")
    assert io.Cohort([tmp_path / "fine.tif"], coarse)[0][2:-2, 2:-2] == pytest.approx(coarse.data[2:-2, 2:-2], abs=0.01)


def test_tiff_channels_and_frames_are_not_slices(tmp_path):
    path, both = tmp_path / "a.tif", np.stack([PIXELS, PIXELS // 2], 1)
    for pixels, axes, expected in ((both, "ZCYX", [both.mean(1)]), (both[0], "CYX", [both[0].mean(0)])):
        tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": axes})
        assert np.array_equal([scan.data for scan in io.read_images(path)], expected)
    tifffile.imwrite(path, PIXELS, imagej=True, metadata={"axes": "TYX"})
    assert np.array_equal([scan.data for scan in io.read_images(path)], PIXELS)
    tifffile.imwrite(path, PIXELS, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match="5 channels"):
        io.read_image(path)


def test_a_float64_tiff_saved_page_by_page_is_a_stack_until_it_is_cut_short(tmp_path):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as file:
        for page in PIXELS:
            file.write(page / 4)
    assert (io.read_image(path).data == PIXELS / 4).all()
    for options in ({}, {"imagej": True, "metadata": {"axes": "ZYX"}}):
        if options:
            tifffile.imwrite(path, np.tile(PIXELS, (9, 9)), **options)
        content = path.read_bytes()
        for share in np.linspace(0.3, 0.9, 13):
            path.write_bytes(content[: int(len(content) * share)])
            with pytest.raises(InputError, match="cut short"):
                io.read_image(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_as_viewers_show_them(tmp_path, orientation):
    picture = Image.fromarray(PIXELS[0])
    exif = picture.getexif()
    exif[274] = orientation
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0], extratags=[(274, "H", 1, orientation)])
    assert (io.read_image(tmp_path / "a.tif").data == np.asarray(ImageOps.exif_transpose(picture))).all()
    picture.save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    scan = io.read_image(tmp_path / "a.jpg")
    assert (scan.data == np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))).all()
    assert scan.geometry.unit == "px"


def test_colours_become_luminance_however_they_are_stored(tmp_path):
    colours = np.moveaxis(PIXELS[:3], 0, -1)
    Image.fromarray(colours).convert("CMYK").save(tmp_path / "a.tif")
    nrrd.write(str(tmp_path / "a.nrrd"), colours.T, {"kinds": ["vector", "domain", "domain"], "encoding": "raw"})
    shutil.copyfile(tmp_path / "a.nrrd", tmp_path / "padded.nrrd")
    with open(tmp_path / "padded.nrrd", "ab") as file:
        file.write(bytes(8))
    header = "NDims = 2\nDimSize = 7 6\nElementNumberOfChannels = 3\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_bytes(header.encode() + colours.tobytes())
    for name in ("a.tif", "a.nrrd", "padded.nrrd", "a.mha"):
        assert io.read_image(tmp_path / name).data == pytest.approx(colours @ [0.2125, 0.7154, 0.0721], abs=1e-3)


def test_a_colour_png_keeps_16_bits(tmp_path):
    grey = PIXELS[0].astype("uint16") + 1000
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.stack([grey] * 3, -1)))
    assert io.read_image(tmp_path / "a.png").data == pytest.approx(grey, abs=0.01)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_a_palette_gives_colours_to_an_image_and_indices_to_labels(tmp_path, suffix):
    path, indices, colours = tmp_path / f"a.{suffix}", PIXELS[0] % 3, np.array([[0, 0, 0], [200, 0, 0], [0, 90, 9]])
    picture = Image.fromarray(indices)
    picture.putpalette(colours.ravel().tolist())
    picture.save(path)
    assert (io.read_labels(path).data == indices).all()
    assert io.read_image(path).data == pytest.approx(colours[indices] @ [0.2125, 0.7154, 0.0721], rel=0.005)
    picture.convert("RGB").save(path)
    with pytest.raises(InputError, match="has colours"):
        io.read_labels(path)


@pytest.mark.parametrize("suffix", io.writing.FORMATS)
@pytest.mark.parametrize("largest", [2**24 + 1, 2**32 - 1, 2**52 + 1, -(2**40) - 1])
def test_large_labels_come_through_exactly(tmp_path, suffix, largest):
    labels, geometry = np.array([0, largest, largest - 1])[PIXELS % 3], io.Geometry.of(PIXELS.shape)
    io.write_image(tmp_path / f"a{suffix}", labels, geometry, labels=True)
    scan = io.read_labels(tmp_path / f"a{suffix}")
    shifted = io.Geometry(geometry.size, np.array([1.0, 0, 0]), geometry.steps)
    moved = io.Placement.between(scan.geometry, shifted, "labels").labels(scan.data)
    assert (moved[..., :-1] == labels[..., 1:]).all() and not moved[..., -1].any()


def test_nan_is_returned_on_request_and_is_outside_a_mask(tmp_path):
    values = np.where(PIXELS < 50, np.nan, PIXELS)
    nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(tmp_path / "a.nii")
    assert np.array_equal(io.read_image(tmp_path / "a.nii", nan=True).data, values, equal_nan=True)
    assert (io.read_mask(tmp_path / "a.nii").data == (PIXELS >= 50)).all()


def test_a_small_file_that_claims_gigabytes_is_refused_before_they_are_allocated(tmp_path):
    def header(kind):
        fields = kind()
        fields.set_data_shape((512, 512, 512, 8))
        return fields.binaryblock

    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0] / 2, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(8000)
    files = {
        "a.nii.gz": gzip.compress(header(nibabel.Nifti1Header)),
        "a.nii": header(nibabel.Nifti1Header),
        "a.hdr": header(nibabel.AnalyzeHeader),
        "a.mgz": gzip.compress(header(nibabel.MGHImage.header_class)),
        "a.nrrd": b"NRRD0004\ntype: double\ndimension: 3\nsizes: 512 512 512\nendian: little\nencoding: gz\n\n",
        "a.mha": b"NDims = 3\nDimSize = 512 512 512\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n12",
        "a.bmp": b"BM" + struct.pack("<4I2i2H6I", 56, 0, 54, 40, 8000, 8000, 1, 24, *[0] * 6) + bytes(2),
        "a.tif": (tmp_path / "a.tif").read_bytes(),
    }
    (tmp_path / "a.img").write_bytes(bytes(56))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match="header claims"):
            io.read_image(tmp_path / name)
    tracemalloc.start()  # now that the readers are loaded
    for name in files:
        with pytest.raises(InputError):
            io.read_image(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
