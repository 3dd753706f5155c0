import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.profiler import profile

import mermaid_sepda as sepda
from benchmarks.baseline.particle_sampler import multi_gaussian_symbol
from benchmarks.cases import fields, true_noise
from mermaid_sepda.dynamics.pixel_moments import PixelMoments, pixel_derivatives, pixel_moments
from mermaid_sepda.dynamics.transport import advection, coadjoint
from mermaid_sepda.geometry.grid import Grid
from tests.mermaid_cases import network, settings


def smoother(grid):
    symbol, axes = multi_gaussian_symbol(grid.shape, grid.step), tuple(range(-grid.dim, 0))
    return lambda m: torch.fft.irfftn(torch.fft.rfftn(m, dim=axes) * symbol.to(m), grid.shape, axes)


def state(grid, dtype=torch.float64):
    rough = np.random.default_rng(0).normal(size=(1, grid.dim + 1, *grid.shape))
    field = torch.from_numpy(gaussian_filter(rough, [0, 0, *[1.5] * grid.dim])).to(dtype)
    return field[:, 1:] / field.std() / 10, field[:, :1] / field.std()


@pytest.mark.parametrize("name", ["gaussian_hexagonal", "bspline_hexagonal", "sinusoidal"])
def test_the_model_agrees_with_the_published_method(name):
    from benchmarks.baseline import paper_method
    from mermaid_sepda.plugin.settings import NoiseSettings

    grid, noise = Grid((24, 24)), true_noise(name)
    momentum, image = state(grid, torch.float32)
    basis, amplitudes = (torch.tensor(x).float() for x in paper_method.profiles(name, 24))
    published = paper_method.Moments(paper_method.Equations(grid.shape, grid.step), basis, amplitudes)
    expected = published.endpoint((momentum, image))[1]
    described = NoiseSettings.describing(noise).model_dump(exclude_none=True)
    model = network(settings("sepda_moment_image", noise=described), grid.shape, np.array(grid.step))[0]
    model.set_registration_parameters({"m": momentum}, model.sz, model.spacing)
    mean = model(image)
    assert (mean - expected).abs().max() < 1e-4 < 0.1 * (mean - image).abs().max()

    (expected.square().sum() + mean.square().sum()).backward()
    ours, theirs = model.noise.grad * model.noise.detach(), published.amplitudes.grad * amplitudes
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(("shape", "spacing"), [((13, 10), (1.0, 1.7)), ((9, 8, 7), (2.0, 1.0, 1.3))])
def test_the_assembled_operator_is_the_sum_over_fields(shape, spacing):
    grid, rng = Grid(shape, spacing), np.random.default_rng(1)
    noise = sepda.GaussianNoise(rng.random((3, grid.dim)) * grid.extent, 0.3, rng.random((3, grid.dim)) / 10)
    momentum, image = state(grid)
    sigma, derivatives = fields(noise, grid).double(), pixel_derivatives(grid, image)
    found = PixelMoments(noise, grid, torch.zeros_like, image)(torch.zeros(()), (momentum, image))
    for rate, act, field in zip(found, (coadjoint, advection), (momentum, image), strict=True):
        expected = act(sigma, act(sigma, field, derivatives), derivatives).sum(0) / 2
        assert (rate[0] - expected).norm() < 1e-5 * expected.norm()


def test_a_time_step_does_the_same_work_for_any_number_of_fields():
    grid = Grid((16, 16))

    def work(order):
        equations = PixelMoments(sepda.SinusoidalNoise(order, 0.01), grid, smoother(grid), state(grid)[1])
        with profile(record_shapes=True) as record:
            equations(torch.zeros(()), state(grid))
        return [(event.name, event.input_shapes) for event in record.events() if event.name.startswith("aten")]

    assert work(1) == work(12) != []


def test_strong_constant_noise_takes_more_steps_and_solves_the_heat_equation():
    grid, amplitude = Grid((129, 5)), 0.08
    wave = torch.cos(6 * torch.pi * grid.identity(torch.empty(0).double())[0])[None, None]
    strength = torch.tensor([amplitude], dtype=torch.float64, requires_grad=True)
    noise = sepda.GaussianNoise([[0.5, 0.0]], 1e3, strength[:, None] * torch.tensor([1.0, 0.0]))
    mean = pixel_moments(wave, torch.zeros(1, 2, *grid.shape).double(), noise, grid, smoother(grid), steps=2)[1]
    exponent = (6 * np.pi * amplitude) ** 2 / 2
    middle = mean[0, 0, 64, 2]
    assert middle.item() == pytest.approx(-np.exp(-exponent), rel=0.02)
    slope = torch.autograd.grad(middle, strength)[0].item()
    assert slope == pytest.approx(2 * exponent / amplitude * np.exp(-exponent), rel=0.02)


def test_gradients_match_finite_differences():
    grid = Grid((10, 9, 8))
    momentum, image = state(grid)

    def energy(x):
        noise = sepda.GaussianNoise([[0.3] * 3, [0.6] * 3], 0.25, x[:2])
        return (pixel_moments(image, momentum * x[2], noise, grid, smoother(grid), 8)[1] * image).sum()

    point = torch.tensor([0.04, 0.06, 1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(energy, point, rtol=1e-4, atol=0)


def test_the_time_steps_are_of_fourth_order():
    grid = Grid((16, 16))
    momentum, image = state(grid)
    noise = sepda.SinusoidalNoise(2, 0.02)
    *coarse, fine = (pixel_moments(image, 3 * momentum, noise, grid, smoother(grid), n)[1] for n in (4, 8, 16, 64))
    slope = np.polyfit(np.log([4, 8, 16]), np.log([(x - fine).norm() for x in coarse]), 1)[0]
    assert slope == pytest.approx(-4, abs=0.3)


def test_a_momentum_past_the_step_limit_is_refused():
    grid = Grid((16, 16))
    momentum, image = state(grid)
    with pytest.raises(sepda.ConvergenceError, match="too strong"):
        pixel_moments(image, momentum * 1e6, sepda.SinusoidalNoise(1, 0.01), grid, smoother(grid))
