import csv

import nibabel
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mermaid_sepda.errors import InputError
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.plugin.image_io import cohort

LPS = np.array([-1, -1, 1])
TURN = Rotation.from_euler("xyz", [10, -20, 35], degrees=True).as_matrix()
GEOMETRIES = {
    "oblique": io.Geometry((9, 11, 13), np.array([3.0, -4, 5]), TURN[:, ::-1] * [2.5, 1.5, -1]),
    "rotated 2D": io.Geometry((9, 11), np.array([3.0, -4, 0]), np.array([[-0.6, 1.6], [0.8, 1.2], [0, 0]])),
    "coronal slice": io.Geometry((9, 1, 13), np.array([3.0, -4, 5]), np.eye(3)[:, ::-1] * [2.5, 1.5, 1]),
}
geometries = pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)


def positions(geometry):
    return geometry.to_world(np.moveaxis(np.indices(geometry.shape), 0, -1))


def anatomy(geometry, centre=(9, 12, 10)):
    """A lopsided blob that is fixed in the world."""
    return np.exp(-(((positions(geometry) - centre) / (4, 6, 5)) ** 2).sum(-1)).astype("float32")


def saved(path, geometry, gain=1.0, offset=0.0, **options):
    io.write_image(path, anatomy(geometry, **options) * gain + offset, geometry)
    return path


def test_every_format_reads_as_other_readers_find_it(data):
    with open(data / "formats/EXPECTED.csv") as table:
        rows = list(csv.DictReader(table))
    assert len(rows) == 29
    for row in rows:
        scans = io.read_images(data / "formats" / row["file"])
        sides, geometry = [int(n) for n in row["shape_xyz"].split("x")], scans[0].geometry
        kept = [i for i, n in enumerate(sides[:3]) if n > 1]
        assert scans[0].data.shape == tuple(sides[i] for i in kept[::-1]), row["file"]
        assert len(scans) == ([*sides, 1, 1][3]), row["file"]
        spacing = "1 1 1" if row["file"] == "multipage.tif" else row["spacing"]  # ITK takes its 72 dpi for a size
        assert geometry.spacing[::-1] == pytest.approx(np.array(spacing.split(), float)[kept], 1e-4)
        values = np.stack([scan.data for scan in scans]).astype(float)
        if row["feature"] == "RGBA":  # the table averages over the channels
            colours = np.asarray(Image.open(data / "formats" / row["file"]))[..., :3]
            assert values[0] == pytest.approx(colours @ [0.2125, 0.7154, 0.0721], abs=1e-3)
        else:
            expected = [float(row[key]) for key in ("min", "max", "mean")]
            assert [values.min(), values.max(), values.mean()] == pytest.approx(expected, 1e-5), row["file"]
        if row["axcodes"] and len(kept) == 3 and "no qform" not in row["feature"]:
            affine = nibabel.load(data / "formats" / row["file"]).affine
            assert geometry.steps[:, ::-1] == pytest.approx(LPS[:, None] * affine[:3, :3], abs=1e-3), row["file"]
            assert geometry.origin == pytest.approx(LPS * affine[:3, 3], abs=1e-3), row["file"]


@geometries
@pytest.mark.parametrize("suffix", io.writing.FORMATS)
def test_images_and_fields_round_trip(tmp_path, geometry, suffix):
    random, dim = np.random.default_rng(0), len(geometry.shape)
    image, field = random.random(geometry.shape), random.random((dim, *geometry.shape))
    covariance = np.einsum("i...,j...->...ij", field, field)
    io.write_image(tmp_path / f"é image{suffix}", image, geometry)
    io.write_map(tmp_path / f"map{suffix}", field, geometry)
    io.write_vectors(tmp_path / f"field{suffix}", field, geometry)
    io.write_covariance(tmp_path / f"covariance{suffix}", covariance, geometry)

    scan = io.read_image(tmp_path / f"é image{suffix}")
    assert scan.data == pytest.approx(image, abs=1e-6)
    assert positions(scan.geometry) == pytest.approx(positions(geometry), abs=1e-4)
    assert io.read_map(tmp_path / f"map{suffix}", geometry) == pytest.approx(field, abs=1e-5)
    assert io.read_vectors(tmp_path / f"field{suffix}", geometry) == pytest.approx(field, abs=1e-5)
    assert io.read_covariance(tmp_path / f"covariance{suffix}", geometry) == pytest.approx(covariance, abs=1e-5)


def test_a_field_on_one_sagittal_slice_needs_another_format_than_nifti(tmp_path):
    geometry = io.Geometry((1, 9, 13), np.array([3.0, -4, 5]), np.eye(3)[:, [0, 2, 1]] * [2.5, -1.5, 1])
    field = np.random.default_rng(0).random((2, 9, 13))
    with pytest.raises(InputError, match="nrrd"):
        io.write_vectors(tmp_path / "field.nii.gz", field, geometry)
    io.write_vectors(tmp_path / "field.nrrd", field, geometry)
    assert io.read_vectors(tmp_path / "field.nrrd", geometry) == pytest.approx(field, abs=1e-6)


def test_another_reader_finds_displacements_and_covariances_in_world_millimetres(tmp_path):
    geometry = GEOMETRIES["oblique"]
    shifted = np.stack(np.meshgrid(*geometry.grid.axes, indexing="ij"))
    shifted[0] += geometry.grid.step[0]  # one voxel along the first array axis, which is the file's third
    io.write_map(tmp_path / "map.nrrd", shifted, geometry)
    vectors, header = nrrd.read(str(tmp_path / "map.nrrd"))
    assert vectors.shape == (3, 13, 11, 9)
    assert header["space directions"][1:] == pytest.approx((TURN * [-1, 1.5, 2.5]).T)
    assert vectors[:, 4, 5, 6] == pytest.approx(2.5 * TURN[:, 2], abs=1e-4)

    io.write_covariance(tmp_path / "c.nrrd", np.broadcast_to(np.diag([4.0, 0, 0]), (9, 11, 13, 3, 3)), geometry)
    assert nrrd.read(str(tmp_path / "c_xz.nrrd"))[0] == pytest.approx(4 * TURN[0, 2] * TURN[2, 2], abs=1e-5)


def test_a_map_applies_to_the_sources_own_file(tmp_path):
    common = io.Geometry.of((8, 8, 8))
    own = io.Geometry((8, 8, 8), np.array([100.0, 0, 0]), common.steps)
    identity = np.stack(np.meshgrid(*common.grid.axes, indexing="ij"))
    io.write_map(tmp_path / "map.nrrd", identity, io.Placement.between(own, common, "source", "centre"))
    assert nrrd.read(str(tmp_path / "map.nrrd"))[0][:, 1, 2, 3] == pytest.approx([100, 0, 0], abs=1e-4)


@given(order=st.permutations([0, 1, 2]), flips=st.lists(st.booleans(), min_size=3, max_size=3))
def test_any_storage_order_of_one_image_is_placed_exactly(order, flips):
    common = GEOMETRIES["oblique"]
    corner = common.to_world((np.array(common.size) - 1) * flips)
    own = io.Geometry(tuple(np.array(common.size)[order]), corner, (common.steps * np.where(flips, -1, 1))[:, order])
    image = np.random.default_rng(0).random(common.shape, "float32")
    stored = np.flip(image, np.flatnonzero(flips).tolist()).transpose(order)
    assert (io.Placement.between(own, common, "twin").image(stored) == image).all()


def test_a_cohort_is_brought_to_one_grid_and_scale(tmp_path):
    common = io.Geometry.of((22, 24, 20))
    oblique = io.Geometry((26, 26, 26), np.array([9, 12, 10]) - TURN @ np.full(3, 17.5), TURN[:, ::-1] * 1.4)
    reference = io.read_image(saved(tmp_path / "reference.nrrd", common))
    files = [saved(tmp_path / "a.nii.gz", oblique), saved(tmp_path / "b.mha", common, gain=900, offset=-1000)]
    images = io.Cohort(files[:1], reference)
    assert not images.rescaled and images[0] == pytest.approx(reference.data, abs=2e-3)
    images = io.Cohort(files[1:], reference)
    assert images.rescaled and images[0] == pytest.approx(reference.data, abs=1e-4)


def test_finer_scans_are_smoothed_before_they_are_thinned():
    stripes = np.tile(np.arange(64, dtype="float32") % 2, (64, 1))
    placement = io.Placement.between(io.Geometry.of((64, 64)), io.Geometry.of((16, 16), 4.0), "stripes")
    assert placement.image(stripes)[2:-2, 2:-2] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("align", ["world", "centre"])
def test_crops_with_one_origin_are_aligned_by_what_fits(tmp_path, align):
    for i, side in enumerate((20, 24, 28)):
        centre = (9, 12, 10) if align == "world" else [side / 2] * 3
        saved(tmp_path / f"{i}.nii", io.Geometry.of((side,) * 3), centre=centre)
    images = io.Cohort([tmp_path])
    covered = images.coverage()
    assert (images.align, images.geometry.shape, covered.sum()) == (align, (24, 24, 24), 20**3)
    assert np.ptp(np.stack(list(images))[:, covered], axis=0).max() < 1e-6


@pytest.mark.parametrize(("align", "stretch"), [("rigid", 1.0), ("affine", 1.15)])
def test_position_in_the_scanner_can_be_fitted(tmp_path, align, stretch):
    common = io.Geometry.of((28, 30, 26), [1.2, 1, 1])
    blobs = [(9, 12, 12), (16, 17, 13), (12, 18, 20)]
    turn = Rotation.from_euler("xyz", [8, -12, 20], degrees=True).as_matrix() * [stretch, 1, 1]
    truly = io.Geometry(common.size, np.array([15, 13, 17]) - turn @ [12.5, 14.5, 16.2], turn @ common.steps)
    scans = [
        sum(anatomy(geometry, centre) * gain for gain, centre in enumerate(blobs, 1)) for geometry in (common, truly)
    ]
    io.write_image(tmp_path / "moved.nii", scans[1], io.Geometry(common.size, np.full(3, 300.0), common.steps))
    placement = io.Cohort([tmp_path], io.Scan(scans[0], common, "reference"), align).placements[0]
    assert placement(common.to_index(np.array(blobs))) == pytest.approx(truly.to_index(np.array(blobs)), abs=0.1)
    if align == "rigid":
        moved = common.basis @ placement.matrix
        assert moved.T @ moved == pytest.approx(common.basis.T @ common.basis, abs=1e-3)


def test_folders_and_4d_files_are_read_lazily_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setattr(cohort, "KEPT_BYTES", 0)
    frames = np.random.default_rng(0).random((6, 5, 4, 3), "float32")
    nibabel.Nifti1Image(frames, np.eye(4)).to_filename(tmp_path / "s10.nii")
    nibabel.Nifti1Image(frames[..., 1], np.eye(4)).to_filename(tmp_path / "s9.nii")
    (tmp_path / "s9.nii").rename(tmp_path / "s9.Nii")
    for sidecar in ("._s9.nii", "s9.json", "notes.txt"):
        (tmp_path / sidecar).write_text("not an image")
    images = io.Cohort([tmp_path])
    assert [name.removeprefix(f"{tmp_path}/") for name in images.names][:3] == ["s9.Nii", "s10.nii[0]", "s10.nii[1]"]
    assert (np.stack(list(images)) == frames.T[[1, 0, 1, 2]]).all()


def test_a_dicom_folder_is_one_volume(tmp_path):
    import itk

    volume = np.arange(5 * 6 * 7, dtype="int16").reshape(5, 6, 7)
    for z, name in enumerate("caebd"):
        image, writer = itk.image_from_array(volume[z][None].copy()), itk.GDCMImageIO.New()
        image.SetOrigin([0, 0, 3.0 * z])
        for tag, value in {"0008|0060": "CT", "0020|000d": "1.2.3", "0020|000e": "1.2.3.4"}.items():
            image[tag] = value
        writer.KeepOriginalUIDOn()
        itk.imwrite(image, tmp_path / f"{name}.dcm", imageio=writer)
    assert io.find_images([tmp_path]) == [tmp_path]
    scan = io.read_image(tmp_path)
    assert (scan.data == volume).all() and scan.geometry.spacing == pytest.approx([3, 1, 1])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integer_types_that_itk_lacks(tmp_path, dtype):
    labels = np.arange(120, dtype=dtype).reshape(4, 5, 6)
    nibabel.Nifti1Image(labels, np.eye(4), dtype=dtype).to_filename(tmp_path / "labels.nii")
    assert (io.read_image(tmp_path / "labels.nii").data == labels.T).all()


@pytest.mark.parametrize("kind", ["Nifti1Image", "Nifti1Pair"])
@pytest.mark.parametrize(("qform", "sform"), [(0, 0), (1, 0), (0, 2), (1, 1)])
def test_nifti_is_read_as_itk_reads_it_unless_the_qform_is_stale(tmp_path, kind, qform, sform):
    import itk

    path = tmp_path / ("a.nii" if kind == "Nifti1Image" else "a.hdr")
    image = getattr(nibabel, kind)(np.random.default_rng(0).random((4, 5, 6)), np.diag([1, 2, 3, 1]))
    image.set_data_dtype("int16")  # with a slope and an intercept
    image.set_qform(nibabel.affines.from_matvec(np.diag([1, 2, 3]), [7, 8, 9]), qform)
    image.set_sform(nibabel.affines.from_matvec(TURN * [1, 2, 3], [-4, 5, 6]), sform)
    image.to_filename(path)
    ours, theirs = io.read_image(path), itk.imread(path)
    assert (ours.data == np.asarray(theirs)).all()
    assert positions(ours.geometry)[3, 2, 1] == pytest.approx(list(theirs.TransformIndexToPhysicalPoint([1, 2, 3])))


@pytest.mark.parametrize("sides", [(4, 5, 1, 1, 2), (4, 5, 6, 1, 3)])
def test_the_intent_of_a_nifti_field_counts(tmp_path, sides):
    path, dim = tmp_path / "field.nii", sides[-1]
    field = nibabel.Nifti1Image(np.ones(sides, "float32"), np.diag([*LPS, 1.0]))
    for intent, expected in ((1007, np.ones(dim)), (1006, LPS[:dim])):
        field.header["intent_code"] = intent
        field.to_filename(path)
        found = io.read_vectors(path, io.Geometry.of(sides[:dim][::-1]))
        assert (expected[::-1] == found.T).all()
    for intent in (0, 1005):
        field.header["intent_code"] = intent
        field.to_filename(path)
        with pytest.raises(InputError, match=r"field\.nii has"):
            io.read_image(path)


def test_nifti_data_start_after_the_header_whatever_it_says(tmp_path):
    path = saved(tmp_path / "a.nii", io.Geometry.of((22, 24, 20)))
    expected, content = io.read_image(path).data, path.read_bytes()
    path.write_bytes(content[:108] + bytes(4) + content[112:])  # vox_offset
    assert (io.read_image(path).data == expected).all()
    path.write_bytes(b"no image " * 100)
    with pytest.raises(InputError, match=r"a\.nii .*no NIfTI header"):
        io.read_image(path)


def test_a_compressed_write_leaves_one_file_and_names_it_on_failure(tmp_path):
    geometry = io.Geometry.of((22, 24))
    path = saved(tmp_path / "a.nii.gz", geometry)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(OSError, match=r"missing/a\.nii\.gz"):
        saved(tmp_path / "missing/a.nii.gz", geometry)


@pytest.mark.parametrize("suffix", [*io.writing.FORMATS, ".png", ".jpg", ".tif"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_a_truncated_file_is_named(tmp_path, capfd, suffix, share):
    path, image = tmp_path / f"cut{suffix}", np.random.default_rng(0).integers(0, 255, (64, 64), "uint8")
    if suffix in io.writing.FORMATS:
        io.write_image(path, image, io.Geometry.of(image.shape))
    else:
        Image.fromarray(image).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match=f"cut{suffix} .*(cut short|empty)"):
        io.read_image(path)
    assert capfd.readouterr() == ("", "")


def test_unusable_files_are_named(tmp_path):
    common, sheared = io.Geometry.of((22, 24, 20)), np.eye(4) + 30 * np.eye(4, k=1)
    reference = io.read_image(saved(tmp_path / "reference.nii", common))
    nibabel.Nifti1Image(np.full((5, 5, 5), np.nan), np.eye(4)).to_filename(tmp_path / "NaN.nii")
    nibabel.Nifti1Image(reference.data, sheared).to_filename(tmp_path / "sheared.nii")
    saved(tmp_path / "constant.nii", common, gain=0)
    saved(tmp_path / "2D.nii", io.Geometry.of((22, 24)))
    io.write_image(tmp_path / "overlaps.nii", reference.data, io.Geometry(common.size, np.full(3, 50), common.steps))
    io.write_vectors(tmp_path / "values.nii", np.ones((3, *common.shape)), common)
    header = "NRRD0004\ntype: float\ndimension: 3\nsizes: 5000 5000 5000\nendian: little\nencoding: raw\n\n0000"
    (tmp_path / "limit.nrrd").write_text(header)
    for name in ("NaN.nii", "sheared.nii", "constant.nii", "2D.nii", "overlaps.nii", "values.nii", "limit.nrrd"):
        with pytest.raises(InputError, match=f"{name} .*{name.split('.')[0]}"):
            io.Cohort([tmp_path / name], reference)


@pytest.mark.parametrize("align", ["corner", "centre", "frame"])
def test_pictures_of_different_sizes_are_placed_by_what_fits(tmp_path, align):
    scene = ndimage.gaussian_filter(np.random.default_rng(0).random((48, 48)), 2)
    scene = Image.fromarray(np.uint8(255 * (scene - scene.min()) / np.ptp(scene)))
    other = {
        "corner": scene.crop((0, 0, 40, 36)),
        "centre": scene.crop((4, 6, 44, 42)),
        "frame": scene.resize((96, 96)),
    }
    scene.save(tmp_path / "scene.png")
    other[align].save(tmp_path / "other.jpg", quality=100, dpi=(300, 300))
    reference = io.read_image(tmp_path / "scene.png")
    images = io.Cohort([tmp_path / "other.jpg"], reference)
    assert images.align == align and abs(images[0] - reference.data)[images.coverage()].mean() < 2
    with pytest.raises(InputError, match=r"other\.jpg has \d+ x \d+ pixels"):  # as a mask of another size is
        io.Cohort([tmp_path / "other.jpg"], reference, "world")


@pytest.mark.parametrize("suffix", io.writing.FORMATS)
@pytest.mark.parametrize("short", [1, 300, 20_000])
def test_a_write_that_runs_out_of_room_is_reported(tmp_path, suffix, short):
    resource = pytest.importorskip("resource")
    path, image = tmp_path / f"big{suffix}", np.random.default_rng(0).random((99, 99))
    io.write_image(path, image, io.Geometry.of((99, 99)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"big{suffix} could not be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - short, limits[1]))
        try:
            io.write_image(path, image, io.Geometry.of((99, 99)))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_real_cohorts(data):
    twins = io.Cohort(sorted((data / "formats").glob("avg152T1_*")))
    assert (twins[0] == twins[1]).all() and (twins.scan(0).data != twins.scan(1).data).any()

    crops = io.Cohort([data / "hippocampus3d/images"])
    means = np.mean(list(crops), (1, 2, 3))
    assert crops.align == "centre" and means.std() < 0.05 * means.mean()

    colin = io.Cohort([data / "colin27"], io.read_image(io.find_images([data / "mni152"])[0]))
    centres = [ndimage.center_of_mass(image > 20) for image in (colin[0], colin.reference.data)]
    assert centres[0] == pytest.approx(centres[1], abs=1.5)


@given(
    order=st.permutations([0, 1, 2]),
    steps=st.lists(st.sampled_from([1, -1, 0.6, -1.7]), min_size=3, max_size=3),
    offset=st.lists(st.integers(-4, 9), min_size=3, max_size=3),
)
def test_labels_along_parallel_axes_land_where_scipy_puts_them(order, steps, offset):
    labels, matrix = np.arange(1, 337, dtype=np.int32).reshape(6, 7, 8), np.diag(steps)[:, order]
    placement = io.Placement(io.Geometry.of((6, 7, 8)), io.Geometry.of((9, 5, 4)), matrix, np.add(offset, 0.23))
    expected = ndimage.affine_transform(labels, matrix, placement.offset, (9, 5, 4), order=0, mode="grid-constant")
    assert (placement.labels(labels) == expected).all()
