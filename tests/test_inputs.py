"""What the commands make of their inputs: none is lost, none is silently ignored, and the results agree."""

import json
import shutil

import numpy as np
import pytest

import mermaid_sepda as sepda
from mermaid_sepda.plugin import image_io as io
from tests.cli_cases import GEOMETRY, NOISE, contents, furnish, record, rows, sepda_command
from tests.file_cases import TURN, save_series
from tests.mermaid_cases import register

SAMPLE = "drawn/images/sample_0000.nii.gz"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("inputs"), 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        yield home


def settings(folder, whole=None, **model):
    (folder / "s.json").write_text(json.dumps({"model": {"registration_model": model}} | (whole or {})))
    return folder / "s.json"


def test_overwrite_spares_the_users_table(home, tmp_path):
    (tmp_path / "landmarks.csv").write_text("col,row\n30,22\n")
    shutil.copyfile(SAMPLE, tmp_path / "template.nii.gz")
    before, out = contents(tmp_path), ["--out", tmp_path, "--overwrite"]
    with pytest.raises(sepda.InputError, match=r"landmarks\.csv is an input"):
        sepda_command("register", "template.nii.gz", SAMPLE, "--landmarks", tmp_path / "landmarks.csv", *out)
    with pytest.raises(sepda.InputError, match=r"template\.nii\.gz has the name of a result"):
        sepda_command("estimate", "drawn/images", *out)
    with pytest.raises(sepda.InputError, match=r"noise\.json is the input"):
        sepda_command("settings", "--settings", "noise.json", "--out", "noise.json", "--overwrite")
    assert contents(tmp_path) == before


def test_a_fit_lists_what_it_left_out_and_settings_replace_its_noise(home, tmp_path):
    scans, fit = shutil.copytree("drawn/images", tmp_path / "scans"), tmp_path / "fit"
    shutil.copyfile("drawn/samples.png", scans / "sample_x.png")
    shutil.copyfile("labels.nii.gz", scans / "sample_seg.nii.gz")
    for file in list(scans.glob("sample_0*")):
        file.rename(scans / file.name.replace(".nii", "_T1.nii"))
    smoother = {"smoother": {"type": "gaussian", "gaussian_std": 0.1, "multi_gaussian_stds": [0.2]}}
    chosen = settings(
        tmp_path, {"optimizer": {"name": "sgd"}}, noise=NOISE, laplace={"alpha": 2}, forward_model=smoother
    )
    printed = sepda_command("estimate", "template.nii.gz", scans, "--suffix", "T1", "--settings", chosen, "--out", fit)
    assert "8 subjects" in printed and "sample_seg.nii.gz, sample_x.png" in printed and "laplace" in printed
    assert record(fit)["unused_settings"] == [
        "forward_model.smoother.multi_gaussian_stds",
        "laplace.alpha",
        "optimizer",
    ]

    chosen = settings(tmp_path, noise=NOISE | {"amplitudes": 0.002}, forward_model={"number_of_time_steps": 3})
    sepda_command("simulate", fit, "--settings", chosen, "--count", 1, "--out", tmp_path / "new")
    assert sepda.load_noise(tmp_path / "new").amplitudes == pytest.approx([0.002] * 3)
    assert record(tmp_path / "new")["settings"]["forward_model"] == smoother


@pytest.mark.parametrize(
    ("whole", "model", "cause"),
    [
        ({"noise": NOISE}, {}, 'Setting noise: "noise" belongs in model.registration_model'),
        ({"model": {"Noise": NOISE}}, {}, "model.Noise"),
        ({}, {"forward_model": {"noise": NOISE}}, 'forward_model.noise: "noise" belongs'),
        ({}, {"smoother": {"type": "gaussian"}}, "belongs in model.registration_model.forward_model"),
        ({"smoother": {"type": "gaussian"}}, {}, "belongs in model.registration_model.forward_model"),
        ({"forward_model": {"smoother": {"type": "gaussian"}}}, {}, '"forward_model" belongs in'),
        ({}, {"forward_model": {"smoother": {"type": "gaussian", "sigma": 0.1}}}, "valid keys are type, gaussian_std"),
        ({}, {"foward_model": {"smoother": {"type": "gaussian"}}}, 'Did you mean "forward_model"'),
        ({}, {"forward_model": {"smother": {"type": "gaussian"}}}, 'unknown key "smother"'),
        ({}, {"forward_model": {"smoother": "gaussian"}}, "smoother: must be an object"),
        ({}, {"forward_model": {"smoother": {"type": "multigaussian"}}}, 'Did you mean "multiGaussian"'),
        ({}, {"forward_model": {"smoother": {"multi_gaussian_std": [0.1]}}}, 'Did you mean "multi_gaussian_stds"'),
        ({}, {"forward_model": {"smoother": {"gaussian_std": 0.1}}}, 'does not read "gaussian_std"'),
        ({}, {"laplace": {"alpah": 1}}, 'Did you mean "alpha"'),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(home, tmp_path, whole, model, cause):
    file = settings(tmp_path, whole, **model)
    for command in (["settings"], ["simulate", "template.nii.gz", "--noise", "noise.json"]):
        with pytest.raises(sepda.InputError, match=f"s.json: .*{cause}"):
            sepda_command(*command, "--settings", file, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("estimate drawn/images --noise {}", "holds no noise"),
        ("estimate --pairs visits.csv --no-template", "--no-template does not go with --pairs"),
        ("uncertainty template.nii.gz template.nii.gz --placement-sd 1", "needs --landmarks"),
        ("settings --examples", "only lists"),
        *((f"demo --device {name}", f"^--device {name} is not available: [^\n]+$") for name in ("meta", "hpu", "gpu")),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(home, tmp_path, arguments, cause):
    with pytest.raises(sepda.InputError, match=cause):
        sepda_command(*arguments.format(settings(tmp_path)).split(), "--out", tmp_path / "out")


@pytest.mark.parametrize("align", ["world", "rigid", "affine"])
def test_results_agree_with_the_displacement_under_every_alignment(home, tmp_path, align):
    template, centre = io.read_image("template.nii.gz").data, GEOMETRY.to_world(np.full(2, 31.5))
    steps = GEOMETRY.steps @ [[1.2, 0.1], [-0.1, 1.15]]
    larger = io.Geometry(GEOMETRY.size, centre - steps @ np.full(2, 31.5), steps)
    source = io.Geometry((80, 80), centre - GEOMETRY.steps @ np.full(2, 39.5), GEOMETRY.steps)
    io.write_image(tmp_path / "source.nii", io.Placement.between(larger, source, "").image(template), source)
    known = larger.to_world(np.array([25.0, 30])) + np.array([3, 4, 0])
    (tmp_path / "p.csv").write_text(f"row,col,source_x,source_y\n25,30,{known[0]},{known[1]}")
    options = ["--align", align, "--landmarks", tmp_path / "p.csv", "--out", tmp_path / "out"]
    sepda_command("register", tmp_path / "source.nii", "template.nii.gz", *options)

    result, brain = sepda.load_result(tmp_path / "out"), template > 40
    slopes = np.array([np.gradient(component, *GEOMETRY.grid.step) for component in result.map()])
    assert result.image("jacobian")[brain] == pytest.approx(np.linalg.det(slopes.T).T[brain], abs=0.01)
    assert np.median(result.image("jacobian")[brain]) == pytest.approx(1.39, abs=0.02)
    (point,) = rows(tmp_path / "out/landmarks.csv")
    miss = np.hypot(float(point["source_x"]) - known[0], float(point["source_y"]) - known[1])
    assert float(point["error_mm"]) == pytest.approx(miss, abs=1e-3) and miss == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize("model", ["sepda_moment", "epdiff_laplace"])
def test_a_mermaid_script_is_told_of_a_misplaced_section(tmp_path, model):
    images = np.random.default_rng(0).random((1, 16, 16), "float32")
    with pytest.raises(sepda.InputError, match='"noise" belongs in'):
        register(images, images, np.full(2, 1 / 15), settings(tmp_path, {"noise": NOISE}, type=model))


def test_labels_are_exact_and_stay_within_what_the_source_shows(home, tmp_path):
    strip = io.Geometry((24, 64), GEOMETRY.to_world(np.array([20.0, 0])), GEOMETRY.steps)
    template = io.read_image("template.nii.gz").data
    labels = np.where(template > 40, 2**31 + 1, 0)
    io.write_image(tmp_path / "strip.nii", template[20:44], strip)
    io.write_image(tmp_path / "labels.nii", labels[20:44], strip, labels=True)
    options = ["--labels", tmp_path / "labels.nii", "--out", tmp_path / "out"]
    sepda_command("register", tmp_path / "strip.nii", "template.nii.gz", *options)
    labels[:20] = labels[44:] = 0
    assert (io.read_labels(tmp_path / "out/warped_labels.nii.gz").data == labels).all()


def test_voxel_numbers_are_refused_on_a_series_that_was_resampled(tmp_path):
    series = save_series(tmp_path / "tilted", along=TURN @ [0, 0.4, 1])
    (tmp_path / "p.csv").write_text("col,row,slice\n9,9,1\n")
    with pytest.raises(sepda.InputError, match=r"p\.csv counts voxels of .*tilted"):
        sepda_command("register", series, series, "--landmarks", tmp_path / "p.csv", "--out", tmp_path / "out")
