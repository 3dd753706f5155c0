import csv
import json
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mermaid_sepda as sepda
from mermaid_sepda.noise.covariance import field_covariance
from mermaid_sepda.plugin.image_io import Geometry
from mermaid_sepda.report.charts import plot_atypicality
from mermaid_sepda.report.figures import planes
from mermaid_sepda.report.folder import ResultFolder
from mermaid_sepda.report.json_files import read_json
from mermaid_sepda.report.record import describe

SLICE = Geometry((1, 21, 31), np.array([10.0, -5, 3]), np.eye(3)[:, ::-1] * [5, 2, 1.5])
NOISES = [
    sepda.GaussianNoise([[0.2, 0.7], [0.6, 0.3]], [0.1, 0.2], [[0.01, 0.02], [0.03, 0.005]]),
    sepda.BSplineNoise([[0.2, 0.7]], 0.3, [[[0.01]], [[0.02]]], duration=2.0),
    sepda.SinusoidalNoise(2, [0.01, 0.02, 0.03, 0.04]),
]


def stored(folder, noise, /, **changes):
    (folder / "result.json").write_text(json.dumps(describe("estimate", SLICE, noise, {}) | changes))
    return folder


@pytest.mark.parametrize("noise", NOISES)
def test_noise_loads_back(tmp_path, noise):
    loaded = sepda.load_noise(stored(tmp_path, noise))
    assert type(loaded) is type(noise)
    for name, value in vars(noise).items():
        assert getattr(loaded, name) == pytest.approx(value)


def test_noise_is_stored_in_the_world_and_follows_the_anatomy_to_another_grid(tmp_path):
    record = json.loads((stored(tmp_path, NOISES[0]) / "result.json").read_text())
    assert record["noise"]["centres"][0] == pytest.approx([10 + 0.7 * 45, -5 + 0.2 * 45, 3])
    assert record["noise"]["amplitudes"][0] == pytest.approx([0.45, 0.9])

    # The same voxels, transposed and flipped, in a wider field of view.
    other = Geometry((1, 41, 21), SLICE.to_world(np.array([20.0, 0])), SLICE.steps[:, [0, 2, 1]] * [1, 1, -1])
    there = field_covariance(sepda.load_noise(tmp_path, other), other.grid).numpy()
    here = field_covariance(NOISES[0], SLICE.grid).numpy()
    assert there[:31, ::-1, ::-1, ::-1].transpose(1, 0, 2, 3) == pytest.approx(here, abs=1e-5)


def test_noise_that_does_not_fit_is_refused(tmp_path):
    far = Geometry(SLICE.size, SLICE.origin + 500, SLICE.steps)
    cases = [
        (NOISES[0], {"version": 3}, None, "version 3"),
        (NOISES[0], {"noise": {"type": "gaussian", "amplitudes": "0.1"}}, None, "amplitudes"),
        (NOISES[0], {}, Geometry.of((8, 8, 8)), "2D"),
        (NOISES[0], {}, far, "outside"),
        (NOISES[2], {}, far, "field of view"),
    ]
    for noise, changes, geometry, cause in cases:
        with pytest.raises(sepda.InputError, match=f"result.json.*{cause}"):
            sepda.load_noise(stored(tmp_path, noise, **changes), geometry)


def run(path, names, command="simulate", overwrite=False):
    with ResultFolder(path, command, overwrite) as folder:
        for name in names:
            folder.file(name).write_text("new")
        folder.finish(describe(command, SLICE, None, {}), "title", {})


def test_results_replace_only_their_own_kind_and_only_when_asked(tmp_path):
    run(tmp_path, ["images/0", "images/1"])
    (tmp_path / "images/mine").write_text("mine")
    with pytest.raises(sepda.InputError, match="--overwrite"):
        run(tmp_path, ["images/0"])
    with pytest.raises(sepda.InputError, match="results of sepda simulate"):
        run(tmp_path, [], "estimate", overwrite=True)
    run(tmp_path, ["images/0"], overwrite=True)
    assert sorted(file.name for file in (tmp_path / "images").iterdir()) == ["0", "mine"]


def test_a_file_that_no_run_wrote_is_not_replaced_and_the_work_is_kept(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(sepda.InputError, match=r"table\.csv has the name of a result"):
        run(tmp_path, ["image", "table.csv"], overwrite=True)
    assert (tmp_path / "table.csv").rename(tmp_path / "mine.csv").read_text() == "mine"
    with ResultFolder(tmp_path, "simulate", resume=True) as folder:
        assert folder.finished and (tmp_path / "table.csv").read_text() == "new"


@pytest.mark.parametrize("link", [False, True])
def test_an_earlier_result_that_is_now_an_input_stays(tmp_path, link):
    run(tmp_path / "out", ["image", "surplus"])
    (tmp_path / "link").symlink_to(tmp_path / "out/image")
    for names, outcome in ((["image"], pytest.raises(sepda.InputError, match="is an input")), ([], nullcontext())):
        with outcome, ResultFolder(tmp_path / "out", "simulate", True) as folder:
            folder.begin([tmp_path / ("link" if link else "out/image")])
            for name in names:
                folder.file(name).write_text("newer")
            folder.finish(describe("simulate", SLICE, None, {}), "title", {})
        assert (tmp_path / "out/image").read_text() == "new"
    assert not (tmp_path / "out/surplus").exists()


def test_a_record_cannot_name_files_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "mine").write_text("mine")
    stored(tmp_path / "out", None, files=["../mine", str(tmp_path / "mine")])
    run(tmp_path / "out", [], "estimate", overwrite=True)
    assert (tmp_path / "mine").exists()


def test_an_interrupted_run_leaves_things_as_they_were(tmp_path):
    run(tmp_path / "old", ["image"])
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt), ResultFolder(tmp_path / name, "simulate", True) as folder:
            folder.file("image").write_text("half")
            raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / "old/image").read_text() == "new"


def test_file_names_stay_text(tmp_path):
    names = ["=1+1.nii", "<script>$\\x$.nii", 'a,"b".nii']
    with ResultFolder(tmp_path, "estimate") as folder:
        folder.add_table("subjects.csv", {"image": names, "score": [-1.5, np.nan, 2e-7]})
        folder.add_figure("subjects.png", plot_atypicality(names, np.arange(3.0)), names[1])
        folder.finish({}, names[1], {"Most atypical": names[1]})
    with open(tmp_path / "subjects.csv", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'=1+1.nii", "-1.5"], [names[1], ""], [names[2], "2e-07"]]
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "data:image/png" in page


@given(order=st.permutations([0, 1, 2]), flips=st.lists(st.booleans(), min_size=3, max_size=3))
def test_planes_look_the_same_however_the_file_is_stored(order, flips):
    volume, upright = np.arange(5 * 7 * 9).reshape(5, 7, 9), Geometry.of((5, 7, 9), [3.0, 2, 1])
    other = Geometry(
        tuple(np.array(volume.shape)[order]), np.ones(3), (upright.steps * np.where(flips, -1, 1))[:, order]
    )
    views = planes(np.flip(volume, np.flatnonzero(flips).tolist()).transpose(order), other, np.array(other.shape) // 2)
    for (pixels, sides, _), expected, size in zip(
        views, [volume[2], volume[::-1, 3], volume[::-1, :, 4]], [[9, 14], [9, 15], [14, 15]], strict=True
    ):
        assert (pixels == expected).all() and sides.tolist() == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1,\n}', "Remove the comma"),
        ('{\n// fine\n"a": 1}', "line 2, at '// fine'. JSON has no comments"),
        ('{"width": 1, "width": 2}', '"width" is given twice'),
        ("```json\n{}\n```", "line 1, at '```json'"),
        (" ", "it is empty"),
    ],
)
def test_faults_in_json_are_named(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(sepda.InputError, match=cause):
        read_json(tmp_path / "a.json")
