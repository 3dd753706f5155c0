from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.registration import continuation
from mermaid_sepda.registration.barrier import Guard
from tests.registration_cases import (
    DEFORMATIONS,
    FLAT,
    SOLID,
    known,
    matched,
    read,
    rms,
    traced,
    voxels,
    whitened_stage,
)


def without_affine(match):
    """The map of the momentum alone."""
    dim = match.grid.dim
    undo = np.linalg.inv(match.affine)
    return np.tensordot(undo[:dim, :dim], match.map, 1) + undo[:dim, dim].reshape(-1, *[1] * dim)


@pytest.mark.parametrize(("shape", "spacing"), [(FLAT, None), ((24, 56), (2.5, 1.0)), (SOLID, None)])
@pytest.mark.parametrize("options", [{}, {"transform": "geodesic"}])
def test_recovers_a_known_map(shape, spacing, options):
    case, match = known(shape, spacing), matched(shape, spacing, **options)
    assert match.converged
    assert case.error(match.map) < (0.15 if len(shape) == 2 else 0.25) * case.error(case.grid.identity(torch.empty(0)))
    assert match.noise_sd == pytest.approx(0.02, rel=0.15)
    assert match.correlation_area < 1.2
    assert match.jacobian.min() > 0.2
    points = voxels(match.map, case.grid)
    within = ndimage.map_coordinates(np.ones(shape), points, order=0, mode="grid-constant")
    np.testing.assert_allclose(match.warped, read(case.source, points) * within, atol=1e-3)


@pytest.mark.parametrize("shape", [FLAT, SOLID])
def test_inverse_undoes_the_map(shape):
    case, match = known(shape), matched(shape)
    there = voxels(match.map, case.grid)
    back = np.array([read(x, there) for x in voxels(match.inverse_map, case.grid)])
    assert abs(back - np.indices(shape))[:, case.inside].max() < 0.02


@pytest.mark.parametrize("shape", [FLAT, SOLID])
def test_momentum_gives_the_map_in_simulate_and_in_the_independent_sampler(shape):
    case, match = known(shape), matched(shape, transform="geodesic")
    silent = sepda.GaussianNoise([[0.5] * len(shape)], 0.2, 0.0)
    for shot in (sepda.simulate(case.source, silent, match.momentum).maps[0], traced(match.momentum, case.grid)):
        assert rms(voxels(shot - without_affine(match), case.grid)[:, case.inside]) < 0.03


def test_a_stationary_flow_has_the_momentum_of_the_nearest_geodesic():
    case, match = known(), matched()
    moves = voxels(without_affine(match), case.grid) - np.indices(FLAT)
    gaps = voxels(traced(match.momentum, case.grid) - without_affine(match), case.grid)
    assert rms(gaps[:, case.inside]) < 0.1 * rms(moves[:, case.inside])


@pytest.mark.parametrize("gain", [1.0, 1e6, -1e-9])
def test_an_image_registered_to_itself_gives_the_identity(gain):
    source = known().source
    match = sepda.register(source, gain * (source + 2))
    assert match.converged
    assert abs(voxels(match.map, match.grid) - np.indices(FLAT)).max() < 1e-3
    assert (match.gain, match.offset) == pytest.approx((gain, 2 * gain), rel=1e-4)


def test_a_large_turn_and_shift_go_into_the_affine_part():
    source = np.pad(known().source, 12)
    match = sepda.register(source, ndimage.shift(ndimage.rotate(source, 33, reshape=False), (6, -5)))
    assert abs(np.degrees(np.arctan2(match.affine[1, 0], match.affine[0, 0]))) == pytest.approx(33, abs=0.5)
    assert match.history[-1] < 1e-3


def test_without_the_affine_part_the_start_stays():
    case, start = known(), np.array([[1, 0, 0.01], [0, 1, 0], [0, 0, 1]])
    match = sepda.register(case.source, case.target, affine=False, start=start)
    np.testing.assert_allclose(match.affine, start, atol=1e-7)
    assert case.error(match.map) < 0.1


def test_nothing_off_the_mask_counts():
    case, mask = known(), np.ones(FLAT, bool)
    mask[18:26, 14:22] = False
    one, other = (sepda.register(case.source, np.where(mask, case.target, x), mask=mask) for x in (0, 40))
    assert abs(voxels(one.map - other.map, case.grid)).max() < 0.02
    assert case.error(other.map) < 0.15


def test_a_large_noisy_image():
    case = known((240, 224), noise=0.1)
    match = sepda.register(case.source, case.target)
    assert match.noise_sd == pytest.approx(0.1, rel=0.05) and case.error(match.map) < 0.1


def test_a_large_image_is_fitted_on_a_sample(monkeypatch):
    monkeypatch.setattr(continuation, "MOST_POINTS", 18_000)
    case = known((240, 224), noise=0.05)
    match = sepda.register(case.source, case.target)
    assert match.stage.images.count < case.source.size / 2
    assert match.noise_sd == pytest.approx(0.05, rel=0.05)
    assert case.error(match.map) < 0.1


def test_a_mask_that_the_sample_misses_in_places_leaves_the_noise_right():
    rng, mask = np.random.default_rng(0), np.zeros((400, 360), bool)
    mask[20:380:2] = True
    source, points = ndimage.gaussian_filter(rng.normal(size=mask.shape), 4) * 14, np.indices(mask.shape)
    moved = points + 11 * np.sin(2 * np.pi * points[::-1] / 380)
    match = sepda.register(source, read(source, moved) + rng.normal(0, 0.03, mask.shape), mask=mask)
    assert match.noise_sd == pytest.approx(0.03, rel=0.1)


def test_a_looser_tolerance_takes_fewer_steps():
    quick = sepda.register(known().source, known().target, tolerance=0.1)
    assert quick.converged
    assert len(quick.history) < 0.7 * len(matched().history)
    assert known().error(quick.map) < 0.15


def test_shading_is_not_taken_for_deformation():
    case = known()
    shading = 1 + 0.25 * np.linspace(-1, 1, FLAT[0])[:, None]
    assert case.error(sepda.register(case.source, case.target * shading).map) < 0.2


def test_another_contrast_is_matched():
    case = known()
    folded = np.minimum(case.target, 1.2 - case.target) * 2
    assert case.error(sepda.register(case.source, folded).map) < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "gauss_newton"},
        {"kernel": sepda.SobolevKernel()},
        {"kernel": sepda.GaussianKernel([0.1])},
        {"alpha": 3e5, "noise_sd": 0.02},
    ],
)
def test_other_solvers_and_priors(options):
    case = known()
    match = sepda.register(case.source, case.target, **options)
    assert match.converged
    assert case.error(match.map) < 0.15
    if "alpha" in options:
        assert (match.alpha, match.exponent, match.noise_sd) == pytest.approx((3e5, 1, 0.02))


@pytest.mark.parametrize("transform", DEFORMATIONS)
def test_a_shape_that_cannot_be_matched_does_not_fold(transform):
    """With a low noise level declared, the fit presses on until the barrier stops it."""
    x, y = np.indices((48, 48)) - 24
    disc, ring = np.hypot(x, y) < 14, (abs(np.hypot(x, y) - 12) < 4) & ((x < 0) | (abs(y) > 4))
    match = sepda.register(disc, ring, affine=False, transform=transform, noise_sd=0.2)
    assert match.converged and 0.2 < match.jacobian.min() < 0.45
    assert np.square(match.warped - ring).mean() < 0.5 * (disc != ring).mean()
    usual = sepda.register(disc, ring, affine=False, transform=transform)
    assert usual.jacobian.min() > 0.2 and np.square(usual.warped - ring).mean() < 0.62 * (disc != ring).mean()


@pytest.mark.parametrize("options", [{}, {"affine": False, "noise_sd": 0.2}])
def test_masks_of_different_sizes_are_matched_by_their_outlines(options):
    x, y = np.indices((48, 48)) - 24
    small, large = np.hypot(x, 1.2 * y) < 11, np.hypot(x, y) < 14
    for source, target in ((small, large), (large, small)):
        match = sepda.register(source, target, **options)
        assert match.converged and match.overlap(source, target)["dice"] > 0.97


@pytest.mark.parametrize("transform", DEFORMATIONS)
def test_gradient_matches_finite_differences(transform):
    stage = whitened_stage(transform)
    guarded = replace(stage.deformation, guard=Guard(stage.deformation.guard.stiffness, 0.95))
    problem, point = replace(stage.state.problem, transform=guarded), 0.8 * stage.unknowns
    assert problem(point).warp.barrier.determinant.min() < 0.95
    for change in torch.randn(3, *point.shape, generator=torch.manual_seed(0)).double() * stage.sd:
        slope = (problem(point + 1e-7 * change).value - problem(point - 1e-7 * change).value) / 2e-7
        assert float((problem(point).gradient * change).sum()) == pytest.approx(float(slope), rel=1e-5)


def test_results_are_of_the_kind_given():
    case = known()
    match = sepda.register(torch.tensor(case.source, dtype=torch.float64, requires_grad=True), case.target)
    assert match.map.dtype == match.momentum.dtype == sepda.posterior(match).covariance.dtype == torch.float64
    assert matched().map.dtype == np.float32


def test_points_images_and_labels_follow_the_map():
    case, match = known(), matched()
    np.testing.assert_allclose(match.transform([[20, 17]])[0], case.truth[:, 20, 17], atol=0.15)
    np.testing.assert_allclose(match.warp(case.source), match.warped, atol=1e-6)
    labels = (case.source > 0.6) * np.uint32(2**31 + 1)
    share = ndimage.map_coordinates(np.float32(labels > 0), voxels(match.map, case.grid), order=1, mode="nearest")
    expected = (share > 0.5) * labels.max()
    np.testing.assert_array_equal(match.warp(labels, labels=True), expected)
    with pytest.raises(sepda.InputError, match="inside the image"):
        match.transform([[20, 170]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": np.ones((48, 41))}, "target has shape"),
        ({"target": np.ones(FLAT)}, "target is constant"),
        ({"source": np.full(FLAT, np.nan)}, "source contains NaN"),
        ({"mask": np.zeros(FLAT)}, "mask is empty"),
        ({"mask": np.eye(*FLAT)}, "mask keeps 40"),
        ({"spacing": (1, -1)}, "spacing"),
        ({"alpha": 0}, "alpha"),
        ({"noise_sd": "low"}, "noise_sd"),
        ({"solver": "adam"}, "gauss_newton"),
        ({"similarity": "cc"}, "similarity must be one of auto, ssd"),
        ({"similarity": "mi", "noise_sd": 1.0}, "noise_sd declares"),
        ({"transform": "rigid", "alpha": 1.0}, "alpha belongs to a geodesic"),
        ({"source_mask": np.zeros(FLAT)}, "source_mask is empty"),
        ({"spectrum": "matern"}, "spectrum must be"),
        ({"iterations": 0}, "iterations"),
        ({"tolerance": 0}, "tolerance"),
        ({"start": np.diag([-1.0, 1, 1])}, "positive determinant"),
        ({"momentum": np.zeros(FLAT)}, "momentum has shape"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(sepda.InputError, match=message):
        sepda.register(**{"source": known().source, "target": known().target} | change)


@pytest.mark.parametrize("transform", DEFORMATIONS)
def test_brain_pair(data, transform):
    case = np.load(data / "brain_pair/case.npz")
    match = sepda.register(case["template"], case["target"], transform=transform)
    warped = read(case["template"], voxels(match.map, match.grid))
    assert np.square(warped - case["target"]).sum() / 127**2 / 0.1**2 <= 0.65
    assert match.jacobian.min() > 0.2
    gaps = voxels(traced(match.momentum, match.grid) - without_affine(match), match.grid)
    assert transform == "stationary" or rms(gaps[:, warped > 0.1]) < 0.1


@pytest.mark.parametrize("spacing", [None, (25 / 128, 20 / 128)])
def test_hands(data, spacing):
    match = sepda.register(*[np.asarray(Image.open(data / f"fair/hands-{x}.jpg")) for x in "TR"], spacing)
    marks = np.loadtxt(data / "fair/hands_landmarks.csv", delimiter=",", skiprows=1)
    assert np.linalg.norm(match.transform(marks[:, 6:]) - marks[:, 4:6], axis=1).mean() <= 2.0
    assert match.jacobian.min() > 0.2


@pytest.mark.parametrize("seed", range(4))
def test_images_that_say_little_about_the_affine_part_never_give_a_mirrored_map(seed):
    """A ramp is as well matched by its mirror image."""
    rng, shape = np.random.default_rng(seed), (14, 20, 12)
    ramps = np.indices(shape)[0] + 8 * ndimage.gaussian_filter(rng.normal(size=(2, *shape)), (0, 5, 5, 5))
    try:
        match = sepda.register(*np.float32(ramps), (1, 3, 1))
    except sepda.ConvergenceError as error:
        assert "mirror" in str(error) or "overlap" in str(error)
    else:
        assert match.jacobian.min() > 0
