"""What the commands write, in the hands of SimpleITK; and what they make of files in other storage orders."""

import json

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import mermaid_sepda as sepda
from mermaid_sepda.plugin import image_io as io
from tests.cli_cases import furnish, sepda_command

sitk = pytest.importorskip("SimpleITK")


def applied(image, field, onto):
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
    return sitk.GetArrayFromImage(
        sitk.Resample(sitk.ReadImage(image), sitk.ReadImage(onto), transform, sitk.sitkBSpline)
    )


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
def test_simpleitk_applies_a_field_on_an_oblique_anisotropic_volume(tmp_path, suffix):
    volume = np.pad(np.random.default_rng(0).normal(size=(8, 12, 10)), 5)
    image = sitk.GetImageFromArray(np.float32(100 * ndimage.gaussian_filter(volume, 1.2)))
    image.SetSpacing([1.5, 1.0, 2.2])
    image.SetOrigin([-20, 7, 31])
    image.SetDirection((Rotation.from_rotvec([0.2, -0.3, 0.4]).as_matrix() * [1, -1, 1]).ravel())
    template, out = tmp_path / f"template.{suffix}", tmp_path / "out"
    sitk.WriteImage(image, template)
    noise = {"centres": [[0.5, 0.3, 0.4]], "width": 0.25, "amplitudes": 0.03}
    (tmp_path / "s.json").write_text(json.dumps({"model": {"registration_model": {"noise": noise}}}))
    options = ["--settings", tmp_path / "s.json", "--count", 1, "--maps", "--format", suffix]
    sepda_command("simulate", template, *options, "--out", out)

    ours = sitk.ReadImage(out / f"images/sample_0000.{suffix}")
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(ours, part)() == pytest.approx(getattr(image, part)(), abs=1e-4)
    ours = sitk.GetArrayFromImage(ours)
    theirs = applied(template, out / f"displacements/sample_0000.{suffix}", template)
    assert abs(theirs - ours).max() < 0.01 * abs(sitk.GetArrayFromImage(image) - ours).max()


def test_simpleitk_applies_a_registration_and_its_inverse_whichever_way_the_source_is_stored(tmp_path):
    furnish(tmp_path, 1)
    source, target = tmp_path / "template.nii.gz", tmp_path / "drawn/images/sample_0000.nii.gz"
    twin = tmp_path / "TWIN é.NRRD"
    sitk.WriteImage(sitk.Flip(sitk.PermuteAxes(sitk.ReadImage(source), [1, 0]), [True, False]), tmp_path / "twin.nrrd")
    (tmp_path / "twin.nrrd").rename(twin)
    for file, out in ((source, "one"), (twin, "other")):
        sepda_command("register", file, target, "--out", tmp_path / out)
    one, other = (sepda.load_result(tmp_path / out) for out in ("one", "other"))
    assert other.map() == pytest.approx(one.map(), abs=1e-5)
    inner = (slice(2, -2),) * 2
    warped = applied(source, other.file("displacement"), target)
    assert warped[inner] == pytest.approx(other.image("warped")[inner], abs=0.1)
    back, original = applied(target, one.file("inverse_displacement"), source), io.read_image(source).data
    assert np.linalg.norm(back - original) < 0.2 * np.linalg.norm(io.read_image(target).data - original)


def test_the_las_and_ras_twins_are_one_image(data):
    twins = io.Cohort([data / f"formats/avg152T1_{order}_nifti.nii.gz" for order in ("LR", "RL")])
    assert (twins.scan(0).data != twins.scan(1).data).any() and (twins[0] == twins[1]).all()
