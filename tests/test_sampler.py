import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from benchmarks.baseline import particle_sampler
from benchmarks.cases import fields
from mermaid_sepda import ConvergenceError, GaussianKernel, GaussianNoise, InputError, SinusoidalNoise, simulate
from mermaid_sepda.dynamics.flow import Flow, Model, TracedFlow
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.jacobian import jacobian_determinant
from tests.phantoms import corners, phantom, swirl, voxel_rms

GRID = Grid((48, 40))
IMAGE, MOMENTUM, NOISE = phantom(GRID.shape), swirl(GRID.shape), corners(GRID)


def wiener(count, steps, width, seed=0, dtype=torch.float32):
    return torch.randn(count, steps, width, generator=torch.Generator().manual_seed(seed), dtype=dtype) / steps**0.5


@pytest.mark.parametrize(
    ("shape", "spacing", "width", "size"),
    [
        ((64, 51), (1, 1.3), 0.14, 0.012),
        ((24, 28, 20), (1, 0.8, 1.2), 0.16, 0.012),
        ((96, 96), 1, 0.03, 0.008),
        ((96, 96), 1, 0.1, 0.06),
    ],
    ids=["2d", "3d", "narrow", "strong"],
)
def test_maps_and_images_agree_with_the_independent_sampler(shape, spacing, width, size):
    grid = Grid(shape, spacing)
    image, momentum, noise = phantom(shape), swirl(shape), corners(grid, width, size)
    sigma = fields(noise, grid)
    increments = wiener(3, 8, len(sigma))
    drawn = simulate(image, noise, momentum, spacing, increments=increments.numpy())
    finer = increments.repeat_interleave(6, 1) / 6
    traced = particle_sampler.inverse_maps(torch.tensor(momentum), sigma, grid.step, finer)
    assert voxel_rms(traced - grid.identity(traced), grid) > 0.4
    assert voxel_rms(traced.numpy() - drawn.maps, grid) < 0.05
    read = map_coordinates(image, grid.to_index(torch.tensor(drawn.maps[1])).numpy(), order=3, mode="nearest")
    assert drawn.images[1] == pytest.approx(read, abs=1e-4)


@settings(max_examples=5)
@given(st.integers(0, 2**40), st.integers(0, 90), st.integers(1, 9))
def test_a_sample_depends_on_the_seed_and_its_index_alone(seed, first, count):
    whole = simulate(IMAGE, NOISE, MOMENTUM, count=100, seed=seed)
    part = simulate(IMAGE, NOISE, MOMENTUM, count=count, seed=seed, first=first)
    assert np.array_equal(part.images, whole.images[first : first + count])
    assert not np.allclose(simulate(IMAGE, NOISE, MOMENTUM, seed=seed + 1).maps[0], whole.maps[1], atol=1e-3)


def test_a_fresh_seed_is_reported():
    drawn = simulate(IMAGE, NOISE)
    assert np.array_equal(simulate(IMAGE, NOISE, seed=drawn.seed).maps, drawn.maps)
    assert simulate(IMAGE, NOISE).seed != drawn.seed


def slope(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


@pytest.mark.parametrize("kind", [Flow, TracedFlow])
def test_order_two_along_a_fixed_path(kind):
    momentum = torch.tensor(MOMENTUM).double()
    model = Model(GRID, GaussianKernel(), NOISE, momentum, momentum)
    scaled = model.scaled_increments(wiener(4, 2, 8, dtype=torch.float64))
    *maps, exact = (kind(model, (20, 16), substeps).at(scaled, GRID.axes) for substeps in (1, 2, 4, 8, 64))
    assert slope([1, 2, 4, 8], [voxel_rms(x - exact, GRID) for x in maps]) == pytest.approx(-2, abs=0.15)


def test_strong_order_one_half_towards_the_wiener_path():
    like = torch.empty(0, dtype=torch.float64)
    model = Model(GRID, GaussianKernel(), NOISE, None, like)
    scaled = model.scaled_increments(wiener(64, 512, 8, dtype=torch.float64))
    flow, counts = Flow(model, (16, 16)), [4, 8, 16, 32]
    exact = flow.displacements(scaled)
    errors = [voxel_rms(flow.displacements(scaled.unflatten(1, (n, -1)).sum(2)) - exact, GRID) for n in counts]
    assert slope(counts, errors) == pytest.approx(-0.5, abs=0.1)


def test_gradients_agree_with_finite_differences():
    image, momentum = (torch.tensor(x).double() for x in (IMAGE, MOMENTUM))
    weights = torch.randn(2, *GRID.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def score(amplitudes, width, drift, gain):
        noise = GaussianNoise(NOISE.centres, width, amplitudes)
        return (simulate(image * gain, noise, momentum * drift, count=2, seed=3).images * weights).sum()

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (NOISE.amplitudes, 0.14, 1.0, 1.0)]
    assert torch.autograd.gradcheck(score, inputs, eps=1e-7, atol=1e-4, rtol=1e-5)


def test_amplitudes_may_differ_by_axis_and_phase():
    noise = GaussianNoise([(0.5, 0.4)], 5.0, [[[0.02, 0.0]], [[0.0, 0.01]]])
    for time, expected in ((0.5, (0.02 * 0.5**0.5, 0)), (2.0, (0.02 * 0.5**0.5, 0.01 * 1.5**0.5))):
        maps = simulate(IMAGE, noise, count=1500, seed=0, time=time).maps[:, :, 24, 20]
        assert maps.std(0, dtype=float) == pytest.approx(expected, rel=0.06, abs=1e-6)


def test_results_are_of_the_kind_given():
    assert simulate(IMAGE.astype(float), NOISE).images.dtype == np.float64
    assert simulate((IMAGE * 255).astype(np.uint8), NOISE).maps.dtype == np.float32
    assert simulate(torch.tensor(IMAGE), NOISE, MOMENTUM, count=2).maps.shape == torch.Size([2, 2, 48, 40])


def test_no_map_folds_and_hopeless_noise_is_refused():
    maps = simulate(IMAGE, corners(GRID, size=0.06), count=8, seed=0).maps
    assert jacobian_determinant(torch.tensor(maps), GRID).min() > 0
    with pytest.raises(ConvergenceError, match="too strong"):
        simulate(IMAGE, corners(GRID, size=1.0), seed=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"template": np.ones((9, 9))}, "template is constant"),
        ({"template": IMAGE * np.nan}, "template contains NaN"),
        ({"momentum": MOMENTUM[:, :-1]}, r"momentum has shape \(2, 47, 40\)"),
        ({"noise": SinusoidalNoise(2)}, "no amplitudes"),
        ({"noise": SinusoidalNoise(2, [1, 2])}, "4 profiles"),
        ({"noise": GaussianNoise([(0.5,) * 3], 0.1, 0.01)}, "3D"),
        ({"noise": GaussianNoise([(0.5, 0.5)], 1e-4, 0.01)}, "too narrow"),
        ({"noise": "gaussian"}, "GaussianNoise"),
        ({"increments": np.zeros((1, 4, 4))}, r"\[count, steps, 8\]"),
        ({"count": 0}, "count"),
        ({"count": 10**9}, "in parts"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        simulate(**{"template": IMAGE, "noise": NOISE} | change)
