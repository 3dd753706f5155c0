"""Which subjects a folder, or a shell's list of its files, stands for."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
from pydicom import uid

from mermaid_sepda.errors import InputError
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.plugin.image_io.finding import Search
from tests.file_cases import item, save_series


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("content")


def found(*paths, suffix=None):
    search = Search(suffix)
    return [*map(str, search.images(search.named(paths)))], sorted(map(str, search.passed_over))


def test_a_pair_of_files_is_one_subject():
    for name in ("a", "b"):
        nibabel.Nifti1Pair(np.arange(64.0).reshape(4, 4, 4), np.eye(4)).to_filename(f"{name}.hdr")
    touch("a.json", "c.raw")
    Path("c.mhd").write_text("ElementDataFile = c.raw\n")
    assert found(".") == found(*sorted(os.listdir())) == (["a.hdr", "b.hdr", "c.mhd"], ["a.json"])
    assert io.Cohort(["a.img", "b.img", "b.hdr"]).names == ["a.hdr", "b.hdr"]


def test_nested_series_among_previews_reports_and_localizers():
    for person in ("p10", "p9"):
        save_series(Path(f"root/{person}/study/t1"), name="IM{}", PatientID=person, SeriesDescription="t1")
        save_series(Path(f"root/{person}/study/aa"), [0, 9], PatientID=person, SeriesDescription="AAHead_Scout")
    touch("root/overview.png", "root/p9/study/t1/preview.jpg")
    report = item(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="1.2")
    report.save_as("root/p9/study/t1/report", implicit_vr=True, enforce_file_format=True)
    cohort = io.Cohort(["root"])
    assert cohort.names == ["root/p9/study/t1", "root/p10/study/t1"] and cohort[0].ndim == 3
    passed_over = sorted(path.name for path in cohort.passed_over)
    assert passed_over == ["aa", "aa", "overview.png", "preview.jpg", "report"]
    assert any("preview.jpg" in note for note in io.read_image("root/p9").notes)

    save_series(Path("root/p9/study/t2"), PatientID="p9", SeriesDescription="t2")
    with pytest.raises(InputError, match=r"patient p9: t1, t2.*--suffix"):
        found("root")
    assert found("root", suffix="T1")[0] == cohort.names


def test_series_that_share_a_folder_or_are_named_file_by_file():
    for number in (1, 2):
        save_series(Path("flat"), name=f"{number}.{{}}", gain=number, SeriesInstanceUID=f"1.2.{number}")
    for cohort in (io.Cohort(["flat"]), io.Cohort(sorted(Path("flat").iterdir()))):
        assert len(cohort) == 2 and cohort.scan(1).data == pytest.approx(2 * cohort.scan(0).data, abs=1.5)
    with pytest.raises(InputError, match="2 images or DICOM series"):
        io.read_image("flat")


def test_a_series_under_a_dicomdir_may_span_folders():
    touch("disc/DICOMDIR")
    for folder, depths, person in (("A", [0, 2], "one"), ("B", [4, 6], "one"), ("C", [0, 2, 4, 6], "two")):
        save_series(Path("disc/DICOM", folder), depths, name="I{}", PatientID=person)
    for path in ("disc", "disc/DICOMDIR"):
        first, second = io.Cohort([path])
        assert len(first) == 4 and (first == second).all()


def test_a_bids_root_gives_one_image_of_each_person():
    first, second = "r/sub-2/anat/sub-2_T1w.nii.gz", "r/sub-10/ses-a/anat/sub-10_ses-a_T1w.nii"
    others = ["r/sub-10/ses-b/anat/sub-10_ses-b_T1w.nii", "r/sub-2/anat/sub-2_T2w.nii", "r/sub-2/func/sub-2_bold.nii"]
    touch(first, second, *others, "r/dataset_description.json", "r/derivatives/sub-2/anat/sub-2_T1w.nii", "r/logo.png")
    assert found("r") == ([first, second], ["r/derivatives", *others])
    assert found("r", suffix="T2w")[0] == [others[1]]
    touch("s/sub-1/anat/sub-1_T2w.nii", "s/sub-1/anat/sub-1_FLAIR.nii")
    with pytest.raises(InputError, match=r"FLAIR, T2w.*--suffix"):
        found("s")


def test_subfolders_are_subjects_only_if_each_has_one_image():
    touch("r/a/mri/brain.mgz", "r/a/mri/brain.png", "r/b/mri/brain.mgz", "r/fit/result.json", "r/fit/template.nii")
    Path("r/a/loop").symlink_to("..")
    assert found("r") == (["r/a/mri/brain.mgz", "r/b/mri/brain.mgz"], ["r/a/mri/brain.png", "r/fit"])
    touch("r/b/mri/aseg.mgz")
    with pytest.raises(InputError, match=r"aseg\.mgz and b/mri/brain\.mgz.*--suffix"):
        found("r")
    assert len(found("r", suffix="brain")[0]) == 2


def test_a_folders_own_images_come_before_its_subfolders():
    touch("r/1.png", "r/2.png", "r/masks/1.nii", "r/masks/2.nii")
    assert found("r") == (["r/1.png", "r/2.png"], ["r/masks"])
