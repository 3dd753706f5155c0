import numpy as np
import pytest
import torch

from benchmarks.cases import relative_error
from mermaid_sepda import GaussianNoise, moments, simulate
from mermaid_sepda.dynamics.moments import image_moments
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.spline import Spline
from tests.phantoms import corners, independent_cohort, phantom, swirl


@pytest.mark.parametrize("shape", [(49, 49), (25, 25, 25)])
def test_constant_noise_gives_the_heat_equation(shape):
    grid, amplitude, width = Grid(shape), 0.04, 0.11
    r2 = ((grid.identity(torch.empty(0, dtype=torch.float64)).numpy() - 0.5) ** 2).sum(0)

    def heat(variance):
        """Spreads exp(-r^2 / (2 variance)) for unit time."""
        return (variance / (variance + amplitude**2)) ** (grid.dim / 2) * np.exp(-r2 / (2 * (variance + amplitude**2)))

    image, noise = np.exp(-r2 / (2 * width**2)), GaussianNoise([[0.5] * grid.dim], 1e3, amplitude)
    found = moments(image, noise)
    assert found.mean == pytest.approx(heat(width**2), abs=1e-3)
    assert found.variance == pytest.approx(heat(width**2 / 2) - heat(width**2) ** 2, abs=5e-4)
    expected = np.broadcast_to((amplitude * grid.scale) ** 2 * np.eye(grid.dim), (*shape, grid.dim, grid.dim))
    assert found.displacement_covariance == pytest.approx(expected, abs=1e-3)
    assert simulate(image, noise, count=400, seed=0).images.mean(0) == pytest.approx(heat(width**2), abs=0.04)


@pytest.mark.parametrize(("shape", "count"), [((40, 36), 2000), ((16, 18, 16), 500)])
def test_moments_agree_with_the_independent_sampler(shape, count):
    grid = Grid(shape)
    image, momentum, noise = phantom(shape), swirl(shape), corners(grid, size=0.02)
    images, _ = independent_cohort(image, noise, momentum, count)
    found, still = moments(image, noise, momentum), moments(image, noise.with_amplitudes(0.0), momentum)
    sampling = np.sqrt(images.var(0).sum() / count)
    assert np.linalg.norm(found.mean - images.mean(0)) < 2 * sampling < np.linalg.norm(still.mean - images.mean(0)) / 2
    assert relative_error(found.variance, images.var(0)) < 0.04 + 2.5 / count**0.5


def test_the_error_of_the_map_moments_is_of_fourth_order():
    """Against Gauss-Hermite quadrature over the one path endpoint that a single field has."""
    grid, sizes = Grid((33, 33)), np.array([0.02, 0.03, 0.045])
    points, weights = np.polynomial.hermite_e.hermegauss(9)
    increments = np.stack([points, 0 * points], 1)[:, None]
    errors = []
    for size in sizes:
        noise = GaussianNoise([(0.5, 0.5)], 0.2, [[size, 0]])
        image = phantom(grid.shape).astype(float)
        maps = simulate(image, noise, increments=increments, tolerance=3e-4).maps[:, 0]
        mean = np.average(maps, 0, weights)
        variance = np.average((maps - mean) ** 2, 0, weights) * grid.scale**2
        errors.append(abs(moments(image, noise).displacement_covariance[..., 0, 0] - variance)[16, 16])
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(4, abs=0.3)


def test_gradients_agree_with_finite_differences():
    grid = Grid((24, 20))
    image, momentum, noise = torch.tensor(phantom(grid.shape)).double(), torch.tensor(swirl(grid.shape)), corners(grid)
    weights = torch.randn(2, *grid.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def score(amplitudes, drift):
        found = moments(image, noise.with_amplitudes(amplitudes), momentum.double() * drift)
        return (found.mean * weights[0]).sum(), (found.variance * weights[1]).sum()

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (noise.amplitudes, 1.0)]
    assert torch.autograd.gradcheck(score, inputs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("shape", "spacing"), [((70, 60), (1, 1.3)), ((14, 12, 13), 1)])
def test_moments_without_a_gradient_agree_with_a_fine_rule(shape, spacing):
    """On a sharp disc over a ramp, for laws from nothing to several voxels wide that also reach past the border."""
    grid = Grid(shape, spacing)
    identity = grid.identity(torch.empty(0))
    image = Spline(100 + identity[0] + (20 * ((identity - 0.4).square().sum(0).sqrt() - 0.25)).sigmoid())
    shear = torch.eye(grid.dim) + 0.1 * torch.eye(grid.dim).flip(0)
    law = identity + 0.15 * identity[-1].square(), torch.tensordot(shear, (0.1 * identity[0]).square(), 0)
    fine = image_moments(image, grid, *law, order=60 if grid.dim == 2 else 20)
    mean, variance = image_moments(image, grid, *law)
    assert (mean - fine[0]).abs().max() < 5e-3 and relative_error(variance.numpy(), fine[1].numpy()) < 0.02
    assert torch.equal(image_moments(image, grid, *law, varied=False)[0], mean)
