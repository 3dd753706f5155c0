"""The commands, run as a user would on small cohorts of the shipped slice."""

import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.plugin.examples import example_names
from mermaid_sepda.plugin.settings import Settings
from tests.cli_cases import AMPLITUDES, GEOMETRY, NOISE, furnish, record, rows, sepda_command
from tests.mermaid_cases import register


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("é cohort"), 80)


def resampled(image_file, field_file, order=3):
    """Applies a displacement field as ITK does, from what nibabel finds in the two 2D files."""
    image, field = nibabel.load(image_file), nibabel.load(field_file)
    index = np.moveaxis(np.indices(field.shape[:2]), 0, -1)
    world = index @ field.affine[:2, :2].T + field.affine[:2, 3] - field.get_fdata().squeeze()  # LPS to RAS
    points = (world - image.affine[:2, 3]) @ np.linalg.inv(image.affine[:2, :2]).T
    return ndimage.map_coordinates(image.get_fdata(), np.moveaxis(points, -1, 0), order=order, mode="nearest").T


def test_demo_recovers_the_noise(tmp_path):
    printed = sepda_command("demo", "--out", tmp_path, "--count", 150)
    table = rows(tmp_path / "amplitudes.csv")
    true, fitted = (np.array([float(row[name]) for row in table]) for name in ("true_mm", "fitted_mm"))
    assert np.linalg.norm(fitted - true) / np.linalg.norm(true) < 0.08
    assert "true_mm" in printed and "Will read" not in printed and (tmp_path / "fields.png").stat().st_size > 10_000
    assert sepda.load_noise(tmp_path).amplitudes * 127 * 1.75 == pytest.approx(fitted, 1e-4)


def test_demo_from_two_files(tmp_path, data):
    sepda_command(
        "demo", *(data / f"brain_pair/{n}_slice.nrrd" for n in ("ws", "wt")), "--out", tmp_path, "--count", 150
    )
    assert record(tmp_path)["figures"]["relative_error"] < 0.08 and (tmp_path / "momentum.nrrd").exists()


def test_simulate_writes_what_the_function_draws(home):
    template = io.read_image(home / "template.nii.gz").data
    expected = sepda.simulate(template, sepda.GaussianNoise(**NOISE), seed=3, first=79).images[0]
    image, field, labels = (home / f"drawn/{kind}/sample_0079.nii.gz" for kind in ("images", "displacements", "labels"))
    assert io.read_image(image).data == pytest.approx(expected, abs=0.01)
    assert resampled(home / "template.nii.gz", field) == pytest.approx(expected, abs=0.05)
    assert (resampled(home / "labels.nii.gz", field, 0) == io.read_image(labels).data).mean() > 0.999


def test_estimate_recovers_what_simulate_drew_and_simulate_reads_it(home, tmp_path):
    files = home / "template.nii.gz", home / "drawn/images"
    sepda_command("estimate", *files, "--noise", home / "noise.json", "--out", tmp_path / "fit")
    fitted = [float(row["amplitude_mm"]) for row in rows(tmp_path / "fit/amplitudes.csv")]
    assert fitted == pytest.approx(AMPLITUDES * 63 * 3.5, rel=0.2)
    assert len(rows(tmp_path / "fit/subjects.csv")) == 80
    sd = io.read_image(tmp_path / "fit/displacement_sd.nii.gz")
    covariance = io.read_covariance(tmp_path / "fit/covariance/covariance.nii.gz", GEOMETRY)
    assert np.trace(covariance, axis1=2, axis2=3) / 2 == pytest.approx(sd.data**2, abs=1e-3)
    assert sd.geometry.steps == pytest.approx(GEOMETRY.steps, abs=1e-5)

    fit = sepda.load_result(tmp_path / "fit")
    assert fit.covariance == pytest.approx(covariance, abs=1e-4) and fit.image("displacement_sd") == pytest.approx(
        sd.data
    )
    observed = np.var(list(io.Cohort([home / "drawn/images"])), 0, ddof=1)
    for name, bound in (("variance_observed", 0.1), ("variance_predicted", 0.3)):
        assert np.linalg.norm(fit.image(name) - observed) < bound * np.linalg.norm(observed)
    page = (tmp_path / "fit/report.html").read_text()
    assert all(f'alt="{name}"' in page for name in ("variability", "amplitudes", "variance", "subjects", "convergence"))

    options = ["--labels", home / "labels.nii.gz", "--maps", "--format", "nrrd"]
    sepda_command("simulate", tmp_path / "fit", "--count", 2, *options, "--out", tmp_path / "new")
    new = sepda.load_result(tmp_path / "new")
    drawn = sepda.simulate(fit.image("template"), fit.noise, fit.momentum, count=2, seed=0)
    assert new.map("displacements/sample_0001") == pytest.approx(drawn.maps[1], abs=1e-4)
    assert (new.image("labels/sample_0001") == np.digitize(drawn.images[1], [40, 190]) * 7).mean() > 0.9
    assert record(tmp_path / "new")["noise"]["amplitudes"] == pytest.approx(fitted, 1e-4)
    assert len(io.Cohort([tmp_path / "new/images"])) == 2


def test_estimate_needs_nothing_but_a_folder(home, tmp_path):
    sepda_command("estimate", home / "drawn/images", "--out", tmp_path)
    fields = [io.read_vectors(file, GEOMETRY) for file in (home / "drawn/displacements").iterdir()]
    brain = io.read_image(home / "template.nii.gz").data > 40
    true, fitted = (
        np.sqrt(np.var(fields, 0).mean(0))[brain],
        io.read_image(tmp_path / "displacement_sd.nii.gz").data[brain],
    )
    assert np.linalg.norm(fitted - true) / np.linalg.norm(true) < 0.2


def test_estimate_from_visits_is_per_year(home, tmp_path):
    lines = [f"template.nii.gz,drawn/images/sample_{i:04}.nii.gz,48" for i in range(40)]
    (home / "pairs.csv").write_text("\n".join(["baseline,followup,months", *lines]))
    sepda_command("estimate", "--pairs", home / "pairs.csv", "--noise", home / "noise.json", "--out", tmp_path)
    assert sepda.load_noise(tmp_path).amplitudes == pytest.approx(AMPLITUDES / 2, rel=0.25)


def test_register_a_source_that_lies_on_another_grid(home, tmp_path):
    own = io.Geometry(
        (80, 76), GEOMETRY.to_world(np.array([31.5, 31.5])) - [-112, 118, 0], np.eye(3)[:, 1::-1] * [3, -3]
    )
    placement = io.Placement.between(GEOMETRY, own, "template")
    source, target = tmp_path / "source.nii", home / "drawn/images/sample_0001.nii.gz"
    io.write_image(source, 30 * placement.image(io.read_image(home / "template.nii.gz").data), own)
    points = np.array([[25.0, 30], [40, 24], [38, 38]])
    moves = io.read_vectors(home / "drawn/displacements/sample_0001.nii.gz", GEOMETRY)[:, *points.astype(int).T].T
    known = GEOMETRY.to_world(points + moves / 3.5)[:, :2]
    np.savetxt(tmp_path / "p.csv", np.hstack([points, known]), delimiter=",", header="row,col,source_x,source_y")
    out, extras = tmp_path / "out", ["--labels", home / "labels.nii.gz", "--landmarks", tmp_path / "p.csv"]
    sepda_command("uncertainty", source, target, *extras, "--out", out)

    warped, fixed = io.read_image(out / "warped.nii.gz").data, io.read_image(target).data
    assert resampled(source, out / "displacement.nii.gz") == pytest.approx(warped, abs=1e-3 * float(warped.max()))
    assert np.corrcoef(warped.ravel(), fixed.ravel())[0, 1] > 0.999
    back = resampled(target, out / "inverse_displacement.nii.gz")
    assert np.corrcoef(back.ravel(), io.read_image(source).data.ravel())[0, 1] > 0.999
    for row, place in zip(rows(out / "landmarks.csv"), known, strict=True):
        miss = np.hypot(float(row["source_x"]) - place[0], float(row["source_y"]) - place[1])
        assert miss == pytest.approx(float(row["error_mm"]), abs=1e-3) and miss < 0.7
    labels = io.read_image(home / "drawn/labels/sample_0001.nii.gz").data
    assert (io.read_image(out / "warped_labels.nii.gz").data == labels).mean() > 0.95
    chances = [io.read_image(out / f"label_probabilities/label_{value}.nii.gz").data for value in (0, 7, 14)]
    assert sum(chances) == pytest.approx(1, abs=1e-5) and (np.argmax(chances, 0) * 7 == labels).mean() > 0.95


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("estimate", "either a template and images, or --pairs"),
        ("estimate drawn/images drawn/labels", "images holds several images.*--no-template"),
        ("estimate drawn/images --device cuda:99", "--device cuda:99"),
        ("estimate drawn/images --settings drawn/result.json", "not a mermaid settings file"),
        ("estimate drawn/images --momentum labels.nii.gz", "labels.nii.gz is not a vector field"),
        ("simulate template.nii.gz", "needs amplitudes"),
        ("simulate drawn", "with no template"),
        ("simulate template.nii.gz --noise labels.nii.gz", "labels.nii.gz is not valid JSON"),
        ("register template.nii.gz labels.nii.gz --labels template.nii.gz", "template.nii.gz is not a label image"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(home, monkeypatch, arguments, cause):
    monkeypatch.chdir(home)
    with pytest.raises(sepda.InputError, match=cause):
        sepda_command(*arguments.split(), "--out", "failed")
    assert not (home / "failed").exists()


def test_the_starting_settings_comment_every_key_and_serve_the_commands_and_mermaid(home, tmp_path):
    sepda_command("settings", "--settings", home / "noise.json", "--seed", 3, "--out", tmp_path)
    file = tmp_path / "settings.json"
    model = json.loads(file.read_text())["model"]["registration_model"]
    for name, section in vars(Settings.parse(model)).items():
        assert all(key in model[name] and model[name][f"_{key}"] for key in type(section).model_fields)
    with pytest.raises(sepda.InputError, match="exists"):
        sepda_command("settings", "--out", file)

    template, first = home / "template.nii.gz", home / "drawn/images/sample_0000.nii.gz"
    sepda_command("simulate", template, "--settings", file, "--count", 1, "--out", tmp_path / "one")
    assert (tmp_path / "one/images/sample_0000.nii.gz").read_bytes() == first.read_bytes()
    sepda_command("register", template, first, "--settings", file, "--out", tmp_path / "match")
    match = sepda.load_result(tmp_path / "match")
    assert match.record["figures"]["correlation"] > 0.999 and "displacement_sd" not in match.files
    images = np.array(list(io.Cohort([home / "drawn/images"])))
    pair = register(io.read_image(template).data[None], images, np.full(2, 1 / 63), file)
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(AMPLITUDES, rel=0.2)


def test_example_settings_are_listed_and_shown():
    name = sepda_command("settings", "--examples").split()[0]
    assert name in example_names()
    assert json.loads(sepda_command("settings", name)) == json.loads(sepda.example_settings(name).read_text())


def test_an_error_is_one_line_and_help_loads_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "mermaid_sepda", "estimate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-template" in done.stdout and "numpy" not in done.stderr and "torch" not in done.stderr
    done = subprocess.run([sys.executable, "-m", "mermaid_sepda", "settings", "none"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("sepda: There are no") and done.stderr.count("\n") == 1
