import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mermaid_sepda as sepda
from mermaid_sepda.dynamics.characteristics import Characteristics
from mermaid_sepda.dynamics.shooting import Geodesic, shoot
from mermaid_sepda.geometry.band import Band
from mermaid_sepda.geometry.fields import is_small
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.separable import partials
from mermaid_sepda.geometry.spline_periodic import PeriodicSpline
from tests.registration_cases import bumps, rms, traced, voxels

LIKE = torch.empty(0, dtype=torch.float64)


def geodesic(shape=(64, 56), nodes=(32, 28)):
    band = Band(Grid(shape), nodes, sepda.GaussianKernel(), LIKE)
    momentum = torch.from_numpy(bumps(band.grid, 1, 0.05)).double()
    return band, band.restrict(momentum), momentum


@pytest.mark.parametrize(("shape", "nodes"), [((64, 56), (32, 28)), ((24, 22, 20), (16, 16, 14))])
def test_both_schemes_agree_with_the_independent_sampler(shape, nodes):
    band, coarse, momentum = geodesic(shape, nodes)
    truth = traced(momentum, band.grid) - band.grid.identity(LIKE).numpy()
    inner = (slice(None), *[slice(4, -4)] * len(shape))  # The sampler does not wrap round the border.
    for found in (shoot(band, 4, coarse), Characteristics(band, coarse).displacement(nodes)):
        assert rms(voxels(band.prolong(found).numpy() - truth, band.grid)[inner]) < 0.03 * rms(voxels(truth, band.grid))


def test_time_steps_have_order_four():
    band, coarse, _ = geodesic()
    exact = shoot(band, 64, coarse)
    errors = [float((shoot(band, steps, coarse) - exact).norm()) for steps in (2, 4, 8)]
    assert np.polyfit(np.log([2, 4, 8]), np.log(errors), 1)[0] == pytest.approx(-4, abs=0.3)


def test_constant_momentum_is_a_shift():
    band, _, _ = geodesic()
    momentum = torch.tensor([0.03, -0.02]).double().view(2, 1, 1).expand(2, *band.nodes)
    torch.testing.assert_close(shoot(band, 1, momentum), -momentum)


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("count", [1, 9], ids=["in NumPy", "in torch"])
@pytest.mark.parametrize(("shape", "nodes"), [((64, 56), (32, 28)), ((24, 22, 20), (10, 9, 8))])
def test_tangent_matches_finite_differences_and_its_adjoint(shape, nodes, count, mapped):
    band, coarse, _ = geodesic(shape, nodes)
    changes, forces = torch.randn(2, count, *coarse.shape, generator=torch.manual_seed(0)).double()
    assert is_small(changes) == (count == 1)
    path, ahead, behind = (Geodesic(band, 3, coarse + h * changes[-1], mapped) for h in (0, 1e-6, -1e-6))
    pushed = path.tangent(changes)
    torch.testing.assert_close(pushed[-1], (ahead.end - behind.end) / 2e-6, rtol=1e-5, atol=1e-8)
    assert float((path.adjoint(forces) * changes).sum()) == pytest.approx(float((forces * pushed).sum()), rel=1e-10)


def test_forward_paths_undo_backward_ones():
    band, coarse, _ = geodesic()
    paths, grid = Characteristics(band, coarse), band.grid
    there = grid.identity(LIKE) + paths.displacement(grid.shape)
    back = there + PeriodicSpline(paths.displacement(grid.shape, inverse=True), grid)(there)
    assert grid.to_index(back - grid.identity(LIKE)).abs().max() < 0.01


@given(st.floats(-3, 3), st.floats(-3, 3))
def test_periodic_spline_reads_a_wave_anywhere(x, y):
    grid = Grid((40, 30), (1.0, 2.0))

    def wave(points):
        return torch.sin(2 * np.pi * (points[0] / grid.period[0] + points[1] / grid.period[1]))[None]

    point = torch.tensor([[x], [y]], dtype=torch.float64)
    assert PeriodicSpline(wave(grid.identity(LIKE)), grid)(point) == pytest.approx(wave(point), abs=1e-4)


def test_sobolev_kernel_inverts_its_operator():
    band = Band(Grid((21, 15)), (21, 15), sepda.SobolevKernel(0.1, 2.0, 3.0), LIKE)
    momentum = torch.randn(21, 15, generator=torch.manual_seed(0)).double()
    derivatives = [d * max(band.grid.period) / (2 * np.pi) for d in band.spectral]

    def laplacian(field):
        return sum(partials([d @ d for d in derivatives], field))

    v = band.smooth(momentum)
    torch.testing.assert_close(0.1 * laplacian(laplacian(v)) - 2 * laplacian(v) + 3 * v, momentum)
    with pytest.raises(sepda.InputError, match="bending"):
        sepda.SobolevKernel(0)
