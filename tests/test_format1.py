"""A result folder of format 1 opens whole, and gives the subjects that it gave then.

Version 0.1.0 wrote `format1/fit` by `sepda estimate`, with a rotated grid, a drift and a smoother of its own, and
`format1/drawn` from it by `sepda simulate --count 2 --seed 3 --maps`. The pictures and the page are not kept.
"""

from pathlib import Path

import nibabel
import numpy as np
import pytest

import mermaid_sepda as sepda
from benchmarks.cases import relative_error
from mermaid_sepda.plugin.image_io import read_image
from tests.cli_cases import record, rows, sepda_command

FIT, DRAWN = (Path(__file__).parent / "format1" / name for name in ("fit", "drawn"))
SIDE = 46.0
"""The longest, in mm."""


def drawn_then():
    return np.array([read_image(file).data for file in sorted(DRAWN.glob("images/*"))])


def test_it_opens_whole():
    fit, table, figures = sepda.load_fit(FIT), rows(FIT / "amplitudes.csv"), record(FIT)["figures"]
    found = np.column_stack([fit.noise.amplitudes, fit.standard_errors, fit.amplitude_intervals, fit.noise.width])
    names = "amplitude", "standard_error", "low", "high", "width"
    assert found * SIDE == pytest.approx(np.array([[float(row[f"{x}_mm"]) for x in names] for row in table]), rel=1e-4)
    low, high = np.moveaxis(fit.displacement_sd_interval, -1, 0)
    observed, predicted = fit.variance_images()
    images = {"template": fit.template, "displacement_sd_low": low, "displacement_sd_high": high}
    images |= {"variance_observed": observed}
    images["displacement_sd"] = np.sqrt(fit.displacement_covariance.trace(axis1=-2, axis2=-1) / 2)
    for name, image in images.items():
        assert image == pytest.approx(read_image(FIT / f"{name}.nii.gz").data, rel=1e-4, abs=1e-6), name
    assert relative_error(predicted, read_image(FIT / "variance_predicted.nii.gz").data) < 0.03
    assert fit.atypicality == pytest.approx([float(row["atypicality"]) for row in rows(FIT / "subjects.csv")])
    assert (fit.count, fit.explained_variance, list(fit.history)) == (
        12,
        figures["explained_variance"],
        figures["history"],
    )
    assert fit.constrained.all() and fit.momentum.any() and fit.mode_shares.sum() == pytest.approx(1, abs=1e-3)


def test_it_draws_the_same_subjects_and_can_be_saved_in_the_present_format(tmp_path):
    fit = sepda.load_fit(FIT)
    fit.save(tmp_path)
    assert record(tmp_path)["version"] == 2
    for each in (fit, sepda.load_fit(tmp_path)):
        assert each.sample(2, seed=3).images == pytest.approx(drawn_then(), abs=0.01)


def test_the_command_writes_the_same_files(tmp_path):
    sepda_command("simulate", FIT, "--count", 2, "--seed", 3, "--maps", "--out", tmp_path)
    files = sorted(DRAWN.glob("*/*"))
    assert len(files) == 4
    for file in files:
        then, now = nibabel.load(file), nibabel.load(tmp_path / file.relative_to(DRAWN))
        assert now.affine == pytest.approx(then.affine) and now.get_fdata() == pytest.approx(then.get_fdata(), abs=1e-3)


def test_it_says_that_it_holds_no_registrations():
    with pytest.raises(sepda.InputError, match="format 1"):
        sepda.load_fit(FIT).score(drawn_then())
