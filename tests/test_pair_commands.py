"""`register`, `uncertainty` and `apply` on files: labels, ITK transforms, chains and tables of pairs."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.cli import many_pairs
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.plugin.image_io.transforms import read_affine, write_affine
from tests.cli_cases import GEOMETRY, contents, furnish, record, rows, sepda_command
from tests.registration_cases import SOLID, known

FIRST, SECOND = (f"drawn/images/sample_000{i}.nii.gz" for i in (0, 1))
FIRST_LABELS, SECOND_LABELS = (name.replace("images", "labels") for name in (FIRST, SECOND))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The template, 25 mm off and on a grid of its own, registered to two subjects."""
    home = furnish(tmp_path_factory.mktemp("pairs"), 2)
    own = replace(GEOMETRY, size=(64, 60), origin=GEOMETRY.origin + np.array([20, -15, 0]))
    for name in ("template", "labels"):
        image = io.read_image(home / f"{name}.nii.gz").data[:, 2:-2]
        io.write_image(home / f"far_{name}.nii.gz", image, own, labels=name == "labels")
    labels = ["--labels", home / "far_labels.nii.gz", "--target-labels", home / FIRST_LABELS]
    sepda_command("uncertainty", home / "far_template.nii.gz", home / FIRST, *labels, "--out", home / "first")
    sepda_command("register", home / "far_template.nii.gz", home / SECOND, "--out", home / "second")
    return home


@pytest.fixture
def home(files, monkeypatch):
    monkeypatch.chdir(files)
    return files


def image(path):
    return io.read_image(path).data


def correlation(one, other):
    return np.corrcoef(image(one).ravel(), image(other).ravel())[0, 1]


def test_labels_get_volumes_with_intervals_and_their_overlap(home):
    true, warped = image(FIRST_LABELS), image("first/warped_labels.nii.gz")
    volumes, overlap = rows("first/volumes.csv"), rows("first/overlap.csv")
    for label, size, agreement in zip((7, 14), volumes, overlap, strict=True):
        assert float(size["volume"]) == pytest.approx((warped == label).sum() * 3.5**2, 1e-5)
        assert float(size["source_volume"]) == pytest.approx((image("far_labels.nii.gz") == label).sum() * 3.5**2, 1e-5)
        assert float(size["low"]) < (true == label).sum() * 3.5**2 < float(size["high"]) < 1.1 * float(size["volume"])
        dice = 2 * ((true == label) & (warped == label)).sum() / ((true == label).sum() + (warped == label).sum())
        assert float(agreement["dice"]) == pytest.approx(dice, abs=1e-5) and dice > 0.9
    page = (home / "first/report.html").read_text()
    assert all(f'alt="{name}"' in page for name in ("overlay", "grid")) and "mean Dice" in page
    assert {"shared_edges", "median_model_sd", "likeness"} <= record(home / "first")["figures"].keys()


@pytest.mark.parametrize("shift", [60, 400])
def test_a_head_whose_header_lies_far_off_registers_whole(home, tmp_path, shift):
    io.write_image(
        tmp_path / "off.nii",
        image("template.nii.gz"),
        replace(GEOMETRY, origin=GEOMETRY.origin + np.array([shift, 0, 0])),
    )
    sepda_command("register", tmp_path / "off.nii", FIRST, "--out", tmp_path / "out")
    found, true = (
        io.read_vectors(x, GEOMETRY)
        for x in (tmp_path / "out/displacement.nii.gz", FIRST.replace("images", "displacements"))
    )
    misses = np.moveaxis(found - true, 0, -1) @ GEOMETRY.directions.T - [shift, 0, 0]
    assert np.linalg.norm(misses[image(FIRST) > 40], axis=1).mean() < 0.35


def test_a_source_mask_lies_on_the_sources_grid(home, tmp_path):
    source, mask = io.read_image("far_template.nii.gz"), np.ones((64, 60), int)
    mask[24:36, 20:32] = 0
    io.write_image(tmp_path / "mask.nii", mask, source.geometry, labels=True)
    sepda_command(
        "register",
        source.name,
        FIRST,
        "--source-mask",
        tmp_path / "mask.nii",
        "--similarity",
        "lncc",
        "--out",
        tmp_path / "out",
    )
    unmatched = image(tmp_path / "out/unmatched.nii.gz")
    assert unmatched[27:33, 25:31].min() == 1 and unmatched[42:50, 25:40].max() < 0.5
    assert record(tmp_path / "out")["figures"]["similarity"] == "lncc"


def test_the_affine_part_is_an_itk_transform_and_can_start_another_run(tmp_path):
    case, turn = known(SOLID), sitk.Euler3DTransform((10, 12, 14), 0.1, -0.05, 2.0, (30, -4, 2))
    source = sitk.GetImageFromArray(case.source)
    source.SetSpacing((1.5, 1.4, 1.3))
    target = sitk.Image(source)
    target.SetOrigin(turn.GetInverse().TransformPoint(source.GetOrigin()))
    target.SetDirection(turn.GetInverse().GetMatrix())
    files = tmp_path / "source.nii", tmp_path / "target.nii"
    sitk.WriteImage(source, files[0]), sitk.WriteImage(target, files[1])
    rough = sitk.Euler3DTransform((10, 12, 14), 0.15, -0.05, 1.95, (31, -4, 2))
    sitk.WriteTransform(rough, tmp_path / "rough.tfm")
    for start, out in ((tmp_path / "rough.tfm", tmp_path / "one"), (tmp_path / "one/affine.mat", tmp_path / "two")):
        sepda_command("register", *files, "--initial", start, "--transform", "rigid", "--out", out)
        found, point = sitk.ReadTransform(out / "affine.mat"), target.TransformIndexToPhysicalPoint((4, 12, 9))
        assert found.TransformPoint(point) == pytest.approx(turn.TransformPoint(point), abs=0.1)
        field = sitk.ReadImage(out / "displacement.nii.gz")
        assert np.add(point, field[4, 12, 9]) == pytest.approx(found.TransformPoint(point), abs=1e-3)


@pytest.mark.parametrize("size", [(20, 30), (1, 20, 30)])
def test_a_slices_affine_part_is_read_as_it_was_written(tmp_path, size):
    steps = np.array([[0, 0.6, 1.6], [0, -0.8, 1.2], [3, 0, 0]])[:, -len(size) :]
    geometry = io.Geometry(size, np.array([5.0, 6, 7 * (len(size) - 2)]), steps)
    placement = io.Placement(geometry, geometry, np.array([[0.9, 0.2], [-0.1, 1.1]]), np.array([2.0, -3]))
    write_affine(tmp_path / "affine.mat", placement)
    found = read_affine(tmp_path / "affine.mat", geometry, geometry)
    assert found.matrix == pytest.approx(placement.matrix) and found.offset == pytest.approx(placement.offset)


def test_apply_repeats_the_registration_and_undoes_it(home, tmp_path):
    sepda_command(
        "apply", "far_template.nii.gz", "--labels", "far_labels.nii.gz", "--through", "first", "--out", tmp_path / "a"
    )
    assert image(tmp_path / "a/far_template.nii.gz") == pytest.approx(image("first/warped.nii.gz"), abs=0.02)
    assert (image(tmp_path / "a/far_labels.nii.gz") == image("first/warped_labels.nii.gz")).mean() > 0.999
    sepda_command("apply", FIRST, "--through", "first", "--inverse", "--out", tmp_path / "b")
    assert correlation(tmp_path / "b/sample_0000.nii.gz", "far_template.nii.gz") > 0.998


def test_carried_images_whose_names_hold_a_point_are_told_apart(home, tmp_path):
    for name, file in (("scan.1", "far_template"), ("scan.2", "far_labels")):
        shutil.copyfile(f"{file}.nii.gz", tmp_path / f"{name}.nii.gz")
    sepda_command("apply", *tmp_path.glob("scan*"), "--through", "first", "--out", tmp_path / "out")
    result = sepda.load_result(tmp_path / "out")
    assert result.image("scan.1") == pytest.approx(image("first/warped.nii.gz"), abs=0.02)
    assert result.image("scan.2").max() < 20


@pytest.mark.parametrize(
    "way", ["--through inverse:first --through second", "--through inverse:second --through first --inverse"]
)
def test_apply_chains_images_and_points(home, tmp_path, way):
    (tmp_path / "points.csv").write_text("name,col,row\n=front,30,22\nback,36,41\nedge,0,30\n")
    sepda_command("apply", FIRST, "--points", tmp_path / "points.csv", *way.split(), "--out", tmp_path / "out")
    assert correlation(tmp_path / "out/sample_0000.nii.gz", SECOND) > 0.998 > correlation(FIRST, SECOND)
    *table, lost = rows(tmp_path / "out/points.csv")
    assert table[0]["name"] == "'=front" and lost["x"] == ""
    carried, origins = np.array([[float(row[x]) for x in ("row", "col")] for row in table]), []
    for name, points in ((FIRST, np.array([[22.0, 30], [41, 36]])), (SECOND, carried)):
        moves = io.read_vectors(name.replace("images", "displacements"), GEOMETRY) / 3.5
        origins.append(points + np.transpose([ndimage.map_coordinates(x, points.T) for x in moves]))
    assert origins[0] == pytest.approx(origins[1], abs=0.15)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("apply --through first", "nothing to carry"),
        ("apply template.nii.gz --through drawn", "with no displacement"),
        ("apply template.nii.gz --through nowhere", "nowhere holds no finished results"),
        (f"apply {FIRST} --labels {FIRST_LABELS} --through first", "Two inputs are named sample_0000"),
        ("register template.nii.gz", "Give SOURCE and TARGET"),
        (f"register template.nii.gz {FIRST} --pairs noise.json", "either SOURCE and TARGET"),
        (f"register template.nii.gz {FIRST} --scheduler cluster.json", "One pair runs on one machine"),
        (f"register template.nii.gz {FIRST} --initial noise.json", "noise.json is not a transform file"),
        (f"register template.nii.gz {FIRST} --target-labels labels.nii.gz", "give those too"),
        (f"register template.nii.gz {FIRST} --transform rigid --no-affine", "nothing to fit"),
        ("register --pairs noise.json", "needs a header line with the columns source and target"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(home, arguments, cause):
    with pytest.raises(sepda.InputError, match=cause):
        sepda_command(*arguments.split(), "--out", "failed")
    assert not (home / "failed").exists()


def test_a_table_of_pairs_resumes_and_puts_the_doubtful_first(home, tmp_path, monkeypatch):
    io.write_image("static.nii.gz", np.random.default_rng(0).normal(size=(64, 64)), GEOMETRY)
    shutil.copyfile("noise.json", "broken.nii")
    lines = [
        f"../good;template.nii.gz;{FIRST};{FIRST_LABELS}",
        "static;template.nii.gz;static.nii.gz;",
        f";broken.nii;{FIRST};",
    ]
    (home / "pairs.csv").write_text("\n".join(["ID;Moving image;Fixed image;Target labels", *lines]))
    command, solved, calls = (
        ["register", "--pairs", "pairs.csv", "--labels", "labels.nii.gz", "--out", tmp_path],
        many_pairs._solved,
        [],
    )

    def cut_off(*task):
        calls.append(task)
        if len(calls) == 2:
            raise OSError("The disk is full")
        return solved(*task)

    monkeypatch.setattr(many_pairs, "_solved", cut_off)
    with pytest.raises(OSError, match="disk is full"):
        sepda_command(*command)
    with pytest.raises(sepda.ConvergenceError, match="2 of 3 pairs"):
        sepda_command(*command, "--resume")
    static, broken, good = rows(tmp_path / "pairs.csv")
    assert len(calls) == 4
    assert "do not correspond" in static["message"] and "broken.nii cannot be read" in broken["message"]
    assert (good["name"], good["state"]) == ("_good", "converged") and float(good["mean_dice"]) > 0.9
    assert correlation(sepda.load_result(tmp_path / "pairs/_good").file("warped"), FIRST) > 0.999
    assert set(record(tmp_path)["files"]) == set(contents(tmp_path)) - {"result.json"}


def test_a_table_of_pairs_with_error_bars_can_be_run_again(home, tmp_path):
    (home / "one.csv").write_text(f"source,target\ntemplate.nii.gz,{FIRST}\n")
    for again in ([], ["--overwrite"]):
        sepda_command("uncertainty", "--pairs", "one.csv", "--out", tmp_path, *again)
    sd = sepda.load_result(tmp_path / "pairs/0001_template").image("displacement_sd")
    assert sd.min() < float(rows(tmp_path / "pairs.csv")[0]["median_sd"]) < np.median(sd)


def test_a_pair_that_matches_far_less_well_than_the_others_is_marked():
    table = [{"state": "converged", "likeness": x} for x in (0.8, 0.82, 0.78, 0.55, 0.85, 0.81, 0.76, 0.79)]
    ranked = many_pairs._ranked([*table, {"state": "not converged", "likeness": 0.9}])
    assert [row["state"] for row in ranked[:3]] == ["not converged", "unusual", "converged"]
    assert [row["likeness"] for row in ranked[1:4]] == [0.55, 0.76, 0.78]
