"""`estimate` on cohorts from the independent sampler, against the amplitudes that those draws realise."""

import pickle
import weakref

import numpy as np
import pytest
import torch

from benchmarks.cases import corrupted, relative_error
from mermaid_sepda import BSplineNoise, GaussianNoise, InputError, SinusoidalNoise, estimate, moments, simulate
from mermaid_sepda.geometry.grid import Grid
from tests.phantoms import corners, independent_cohort, phantom, pooled, swirl, voxel_rms

GRID = Grid((56, 50))
IMAGE, MOMENTUM, NOISE = phantom(GRID.shape), swirl(GRID.shape, 0.15), corners(GRID)
LAYOUT, STILL = NOISE.with_amplitudes(None), 0 * MOMENTUM


@pytest.fixture(scope="module")
def cohort():
    images, realised = independent_cohort(IMAGE, NOISE, MOMENTUM, 80)
    return images, pooled(realised)


@pytest.fixture(scope="module")
def fit(cohort):
    return estimate(IMAGE, cohort[0], LAYOUT, MOMENTUM)


def test_amplitudes_errors_and_maps(cohort, fit):
    assert relative_error(fit.noise.amplitudes, cohort[1]) < 0.015
    assert fit.standard_errors / fit.noise.amplitudes == pytest.approx((4 * 79) ** -0.5, rel=0.15)
    low, high = fit.amplitude_intervals.T
    assert ((low < NOISE.amplitudes) & (high > NOISE.amplitudes)).all()
    expected = moments(IMAGE, NOISE.with_amplitudes(cohort[1]), MOMENTUM).displacement_covariance
    assert relative_error(fit.displacement_covariance, expected) < 0.03
    low, high = np.moveaxis(fit.displacement_sd_interval, -1, 0)
    assert ((low <= fit.displacement_sd) & (fit.displacement_sd <= high)).all()
    assert fit.explained_variance > 0.95


def test_the_objective_is_least_at_the_fit_and_the_fit_can_be_stored(fit):
    stored = pickle.loads(pickle.dumps(fit))
    best = torch.tensor(stored.noise.amplitudes)
    assert abs(stored.negative_log_likelihood(best)) < 1e-3
    one_error = best + torch.tensor(fit.standard_errors) * torch.eye(4)[0]
    assert float(stored.negative_log_likelihood(one_error)) == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize(
    "noise",
    [BSplineNoise(NOISE.centres, 0.22, 1.5 * NOISE.amplitudes), SinusoidalNoise(2, [0.012, -0.006, 0.004, 0.008])],
)
def test_other_families(noise):
    images, realised = independent_cohort(IMAGE, noise, MOMENTUM)
    assert relative_error(estimate(IMAGE, images, noise, MOMENTUM).noise.amplitudes, pooled(realised)) < 0.025


def test_3d_with_uneven_spacing():
    grid = Grid((24, 20, 22), (1.0, 1.3, 1.1))
    image, momentum, noise = phantom(grid.shape), swirl(grid.shape), corners(grid, 0.18, 0.015)
    images, realised = independent_cohort(image, noise, momentum, 24, spacing=grid.spacing)
    fit = estimate(image, images, noise, momentum, grid.spacing)
    assert relative_error(fit.noise.amplitudes, pooled(realised)) < 0.03
    assert fit.displacement_covariance.shape == (*grid.shape, 3, 3)


@pytest.mark.parametrize(("method", "loss"), [("mean", "ssd"), ("mean", "ncc"), ("variance", "ncc")])
def test_moment_matching(method, loss):
    images, _ = independent_cohort(IMAGE, NOISE, MOMENTUM, 400)
    fit = estimate(
        IMAGE,
        images * (1 if loss == "ssd" or method == "variance" else 1.1),
        LAYOUT,
        MOMENTUM,
        method=method,
        loss=loss,
    )
    assert relative_error(fit.noise.amplitudes, NOISE.amplitudes) < 0.12
    assert (abs(fit.noise.amplitudes - NOISE.amplitudes) < 3.5 * fit.standard_errors).all()


def test_intensity_differences_are_not_deformation(cohort):
    scales = np.geomspace(1, 1e4, len(cohort[0]), dtype=np.float32)[:, None, None]
    fit = estimate(IMAGE, corrupted(cohort[0], 0) * scales, LAYOUT, MOMENTUM)
    assert relative_error(fit.noise.amplitudes, cohort[1]) < 0.03
    still = estimate(IMAGE, corrupted(np.repeat(IMAGE[None], 40, 0), 0), LAYOUT, STILL)
    assert still.displacement_sd.max() < 0.05
    assert still.constrained.all()


def test_unknown_drift(cohort):
    fit = estimate(IMAGE, cohort[0], LAYOUT)
    assert relative_error(fit.noise.amplitudes, cohort[1]) < 0.02
    found, true = (
        simulate(IMAGE, NOISE.with_amplitudes(0.0), m).maps[0] * (IMAGE > 0.1) for m in (fit.momentum, MOMENTUM)
    )
    assert (
        voxel_rms(found - true, GRID)
        < 0.15
        < 0.5
        < voxel_rms(true - GRID.identity(torch.empty(0)).numpy() * (IMAGE > 0.1), GRID)
    )


def test_unknown_template(cohort):
    fit = estimate(None, cohort[0], LAYOUT, MOMENTUM)
    assert relative_error(fit.noise.amplitudes, cohort[1]) < 0.02
    assert relative_error(fit.template, IMAGE) < 0.03
    assert relative_error(estimate(None, cohort[0], LAYOUT).noise.amplitudes, cohort[1]) < 0.05


def test_no_drift_is_made_up_when_template_and_drift_are_unknown():
    assert not estimate(None, independent_cohort(IMAGE, NOISE)[0], LAYOUT).momentum.any()


def test_nothing_but_the_images():
    images, realised = independent_cohort(IMAGE, NOISE)
    expected = moments(IMAGE, NOISE.with_amplitudes(realised)).displacement_covariance.trace(axis1=-2, axis2=-1) / 2
    inside = IMAGE > 0.1
    assert relative_error(estimate(None, images).displacement_sd[inside], np.sqrt(expected)[inside]) < 0.1


def test_centres_and_widths_are_learned():
    truth = GaussianNoise([(0.38, 0.35), (0.66, 0.55)], 0.12, [0.012, 0.016])
    images, _ = independent_cohort(IMAGE, truth, MOMENTUM)
    found = estimate(IMAGE, images, LAYOUT, MOMENTUM, learn=("centres", "width")).noise
    assert found.centres[found.centres[:, 0].argsort()] == pytest.approx(truth.centres, abs=0.01)
    assert found.width == pytest.approx(0.12, rel=0.06)


def test_anisotropic_amplitudes():
    images, realised = independent_cohort(IMAGE, NOISE.with_amplitudes(NOISE.amplitudes[:, None] * [1.2, 0.4]))
    assert relative_error(estimate(IMAGE, images, LAYOUT, STILL, anisotropic=True).noise.amplitudes, realised) < 0.02


def test_strong_noise():
    images, realised = independent_cohort(IMAGE, corners(GRID, size=0.04))
    assert relative_error(estimate(IMAGE, images, LAYOUT, STILL).noise.amplitudes, pooled(realised)) < 0.04


def test_a_profile_over_background_is_reported_as_unconstrained():
    image = phantom(GRID.shape, radius=0.25)
    noise = GaussianNoise([(0.5, 0.45), (0.02, 0.02)], 0.08, 0.01)
    fit = estimate(image, independent_cohort(image, noise)[0], noise, STILL)
    assert fit.constrained.tolist() == [True, False]
    assert (fit.noise.amplitudes[1], fit.standard_errors[1], *fit.amplitude_intervals[1]) == (0, np.inf, 0, np.inf)
    assert np.isinf(fit.displacement_sd_interval[[1, 27], [1, 25], 1]).tolist() == [True, False]


def test_nothing_outside_the_mask_counts(cohort):
    mask = np.ones(GRID.shape, bool)
    mask[20:30, 15:25] = False
    spoilt = np.where(mask, cohort[0], np.random.default_rng(0).uniform(0, 50, cohort[0].shape).astype(np.float32))
    clean, dirty = (estimate(IMAGE, x, LAYOUT, MOMENTUM, mask=mask).noise.amplitudes for x in (cohort[0], spoilt))
    assert dirty == pytest.approx(clean, rel=1e-3)
    assert relative_error(dirty, cohort[1]) < 0.025


def test_odd_subjects_stand_out(cohort):
    images = cohort[0].copy()
    images[5] = simulate(IMAGE, NOISE, MOMENTUM, increments=np.full((1, 1, 8), 3.0)).images[0]
    images[9] = simulate(
        IMAGE, GaussianNoise([(0.5, 0.45)], 0.06, 0.03), MOMENTUM, increments=np.ones((1, 1, 2))
    ).images[0]
    atypicality = estimate(IMAGE, images, LAYOUT, MOMENTUM).atypicality
    assert set(atypicality.argsort()[-2:]) == {5, 9}
    assert 0.6 < np.median(atypicality) < 1.3


def test_a_stream_is_read_once_and_not_kept(cohort, fit, monkeypatch):
    monkeypatch.setattr("mermaid_sepda.estimation.stack.SPOOL_BYTES", 1000)
    alive = []

    def stream():
        for image in cohort[0]:
            assert sum(ref() is not None for ref in alive) <= 2
            image = torch.tensor(image)
            alive.append(weakref.ref(image))
            yield image

    assert estimate(IMAGE, stream(), LAYOUT, MOMENTUM).noise.amplitudes == pytest.approx(fit.noise.amplitudes, rel=1e-5)


def test_tensors_precision_spacing_and_progress(cohort, fit):
    done = []
    with torch.no_grad():
        other = estimate(torch.tensor(IMAGE).double(), cohort[0], NOISE, MOMENTUM, spacing=2.5, progress=done.append)
    assert other.noise.amplitudes.dtype == other.displacement_covariance.dtype == torch.float64
    assert other.noise.amplitudes.numpy() == pytest.approx(fit.noise.amplitudes, rel=2e-3)
    assert other.displacement_sd.numpy() == pytest.approx(2.5 * fit.displacement_sd, abs=0.01)
    assert done == sorted(done)
    assert done[-1] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [IMAGE] * 2}, "Too few images"),
        ({"images": []}, "no images"),
        ({"images": IMAGE}, r"\[n, 56, 50\]"),
        ({"images": "scans/"}, "iterable of images"),
        ({"images": [IMAGE, IMAGE, IMAGE.T]}, r"images\[2\] has shape \(50, 56\)"),
        ({"images": [IMAGE, IMAGE * np.nan, IMAGE]}, r"images\[1\] has no data"),
        ({"images": [IMAGE, IMAGE * 0, IMAGE]}, r"images\[1\] is constant"),
        ({"template": IMAGE * 0}, "template is constant"),
        ({"mask": IMAGE * 0}, "mask is empty"),
        ({"mask": IMAGE.T}, "mask has shape"),
        ({"momentum": MOMENTUM[0]}, "momentum has shape"),
        ({"noise": None}, "Too few images to learn"),
        ({"images": [IMAGE, IMAGE + np.inf, IMAGE]}, r"images\[1\] contains infinite"),
        ({"images": [IMAGE] * 6}, r"images\[1\] is a copy of images\[0\]"),
        ({"pose": "yes"}, "rigid, affine"),
        ({"noise": GaussianNoise([(0.5, 0.5)], 0.01)}, "too narrow"),
        ({"method": "em"}, "likelihood, mean, variance"),
        ({"learn": "centers"}, "centres, width"),
        ({"learn": "width", "noise": SinusoidalNoise(2)}, "learn needs"),
        ({"method": "mean", "template": None}, "needs one template"),
        ({"phases": 2}, "intervals of different lengths"),
        ({"template": [IMAGE] * 3, "intervals": [1, 0, 1]}, r"intervals\[1\]"),
        ({"template": [IMAGE] * 4, "intervals": [1, 1, 1]}, "4 baselines"),
    ],
)
def test_bad_input_is_named(cohort, change, message):
    with pytest.raises(InputError, match=message):
        estimate(**{"template": IMAGE, "images": cohort[0][:3], "noise": LAYOUT} | change)
