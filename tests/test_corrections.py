"""Each correction of a given layout's fit: it is needed, it is recorded when it acts, and else it stays out."""

import numpy as np
import pytest

import mermaid_sepda as sepda
from benchmarks.cases import relative_error
from mermaid_sepda.estimation import layout
from mermaid_sepda.geometry.grid import Grid
from tests.phantoms import corners, independent_cohort, phantom, pooled, swirl

GRID = Grid((56, 50))
IMAGE, STILL = phantom(GRID.shape), np.zeros((2, *GRID.shape), np.float32)


@pytest.fixture
def with_and_without(monkeypatch):
    def fits(correction, *arguments):
        corrected = sepda.estimate(*arguments)
        monkeypatch.setattr(layout, correction, lambda *_: None)
        return corrected, sepda.estimate(*arguments)

    return fits


def test_none_acts_on_mild_noise_of_the_right_layout():
    images = independent_cohort(IMAGE, corners(GRID))[0]
    assert not sepda.estimate(None, images, corners(GRID)).corrections


def test_a_hidden_drift_has_bent_the_layout(with_and_without):
    noise = corners(GRID, 0.12, 0.01)
    images, realised = independent_cohort(IMAGE, noise, swirl(GRID.shape, 0.2))
    corrected, plain = with_and_without("hidden_drift", None, images, noise)
    errors = [relative_error(fit.noise.amplitudes, pooled(realised)) for fit in (corrected, plain)]
    assert errors[0] < 0.02 < 0.04 < errors[1]
    assert corrected.corrections == {"hidden_drift": pytest.approx(np.sqrt(np.square(corrected.momentum).mean()))}
    assert "hidden_drift" not in plain.corrections


def test_the_bootstrap_takes_out_the_bias_of_strong_noise(with_and_without):
    noise = corners(GRID, 0.1, 0.035)
    images, realised = independent_cohort(IMAGE, noise, count=100)
    corrected, plain = with_and_without("bias_factors", IMAGE, images, noise, STILL)
    sizes = [np.linalg.norm(fit.noise.amplitudes) / np.linalg.norm(pooled(realised)) for fit in (corrected, plain)]
    assert abs(sizes[0] - 1) < 0.015 < 0.03 < abs(sizes[1] - 1)
    assert corrected.corrections == {"bootstrap": pytest.approx(sizes[0] / sizes[1], rel=1e-3)}
    assert not plain.corrections


def test_calibration_keeps_a_layout_that_is_too_wide_from_inflating_the_displacement(with_and_without):
    truth = sepda.GaussianNoise([(0.5, 0.45)], 0.09, 0.015)
    images, realised = independent_cohort(IMAGE, truth)
    expected = sepda.moments(IMAGE, truth.with_amplitudes(realised)).displacement_covariance.sum()
    wide = sepda.GaussianNoise(np.indices((3, 3)).reshape(2, -1).T * 0.15 + (0.35, 0.3), 0.14)
    corrected, plain = with_and_without("calibration", IMAGE, images, wide, STILL)
    sizes = [fit.displacement_covariance.sum() / expected for fit in (corrected, plain)]
    assert sizes[0] == pytest.approx(1, abs=0.2) and sizes[1] > 2
    assert corrected.corrections == {"calibration": pytest.approx((sizes[0] / sizes[1]) ** 0.5, rel=0.02)}
