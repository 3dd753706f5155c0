import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from benchmarks.baseline.particle_sampler import multi_gaussian_symbol
from mermaid_sepda.errors import InputError
from mermaid_sepda.geometry import separable
from mermaid_sepda.geometry.arrays import as_tensor
from mermaid_sepda.geometry.band import Band
from mermaid_sepda.geometry.grid import Grid, mesh
from mermaid_sepda.geometry.inversion import preimages
from mermaid_sepda.geometry.jacobian import jacobian_determinant
from mermaid_sepda.geometry.kernel import GaussianKernel
from mermaid_sepda.geometry.spline import Spline

DOUBLE = torch.empty(0, dtype=torch.float64)
grids = st.integers(2, 3).flatmap(
    lambda d: st.builds(Grid, st.tuples(*[st.integers(7, 20)] * d), st.tuples(*[st.floats(0.3, 3)] * d))
)


@given(grids)
def test_the_longest_side_is_one_unit(grid):
    assert max(grid.extent) == pytest.approx(1)
    assert np.array(grid.step) * grid.scale == pytest.approx(grid.spacing)
    assert grid.to_index(grid.identity(DOUBLE)).numpy() == pytest.approx(np.indices(grid.shape))


@given(grids, st.integers(0, 99))
def test_spline_agrees_with_scipy_and_with_finite_differences(grid, seed):
    rng = np.random.default_rng(seed)
    image = rng.random(grid.shape)
    points = rng.uniform(-1.5, np.array(grid.shape)[:, None] + 0.5, (grid.dim, 40))
    value, gradient = Spline(torch.tensor(image)).value_and_gradient(torch.tensor(points)[None])

    def read(at):
        return map_coordinates(image, at, order=3, mode="nearest")

    assert value[0].numpy() == pytest.approx(read(points), abs=1e-9)
    for axis, nudge in enumerate(1e-6 * np.eye(grid.dim)[:, :, None]):
        assert gradient[0, axis].numpy() == pytest.approx(
            (read(points + nudge) - read(points - nudge)) / 2e-6, abs=1e-6
        )


@given(grids)
def test_compiled_and_traced_splines_agree_even_far_outside(grid):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, *grid.shape, dtype=torch.float64, generator=generator)
    points = 10 + 15 * torch.randn(2, grid.dim, 50, dtype=torch.float64, generator=generator)
    compiled = Spline(images, grid.dim).value_and_gradient(points)
    torch.testing.assert_close(Spline(images.requires_grad_(), grid.dim).value_and_gradient(points), compiled)


@given(grids, st.integers(6, 13))
def test_band_operators_are_exact_on_a_slow_wave(grid, nodes):
    band = Band(grid, [nodes] * grid.dim, GaussianKernel(), DOUBLE)
    k = 2 * np.pi * torch.tensor([2, 1, 1][: grid.dim]) / torch.tensor(grid.period, dtype=torch.float64)
    coarse, fine = (torch.tensordot(k, x, 1) + 0.4 for x in (mesh(band.axes, DOUBLE), grid.identity(DOUBLE)))
    torch.testing.assert_close(band.prolong(coarse.sin()), fine.sin(), atol=1e-5, rtol=0)
    torch.testing.assert_close(band.restrict(fine.sin()), coarse.sin(), atol=1e-5, rtol=0)
    for slope, wavenumber in zip(separable.partials(band.spectral, coarse.sin()), k, strict=True):
        torch.testing.assert_close(slope, wavenumber * coarse.cos(), atol=1e-4, rtol=1e-5)


@given(grids)
def test_default_kernel_is_the_independent_samplers(grid):
    field = torch.randn(grid.shape, generator=torch.Generator().manual_seed(0))
    expected = torch.fft.irfftn(torch.fft.rfftn(field) * multi_gaussian_symbol(grid.shape, grid.step), s=grid.shape)
    torch.testing.assert_close(Band(grid, grid.shape, GaussianKernel(), field).smooth(field), expected)


@given(grids, st.integers(0, 99))
def test_determinant_of_an_affine_map(grid, seed):
    matrix = torch.tensor(np.random.default_rng(seed).normal(size=(grid.dim, grid.dim)))
    found = jacobian_determinant(torch.tensordot(matrix, grid.identity(DOUBLE), 1), grid)
    torch.testing.assert_close(found, matrix.det().expand(grid.shape))


@pytest.mark.parametrize("dtype", [">i2", "<u2", ">f4", "f2", "?"])
def test_arrays_of_any_byte_order_and_stride_are_read(dtype):
    array = (np.arange(12).reshape(3, 4) % 2).astype(dtype)[::-1]
    array.flags.writeable = False
    assert as_tensor(array, "image").tolist() == array.astype(float).tolist()


@pytest.mark.parametrize(
    ("shape", "spacing", "message"),
    [
        ((9,), None, "X, Y"),
        ((9, 9, 1), None, "length 1"),
        ((9, 9), (1, 0), "spacing"),
        ((9, 9), (1, 1, 1), "spacing"),
        ((999,) * 3, 1, "limit"),
    ],
)
def test_bad_grids_are_refused(shape, spacing, message):
    with pytest.raises(InputError, match=message):
        Grid(shape, spacing)


@pytest.mark.parametrize("shape", [(300, 190), (140, 20, 150)])
def test_a_blur_in_blocks_equals_the_dense_one_and_so_does_its_adjoint(shape):
    field = torch.from_numpy(np.random.default_rng(0).normal(size=(2, *shape)))
    matrices = [separable.gaussian_blur(n, np.linspace(-9, n + 20, n - 7), 2.0) for n in shape]
    blocks, dense = separable.banded(matrices, field), separable.tensors(matrices, field)
    assert sum(x.numel() for _, x in blocks[0].blocks) < 0.7 * dense[0].numel()
    torch.testing.assert_close(there := separable.apply(blocks, field), separable.apply(dense, field))
    torch.testing.assert_close(*(separable.apply(separable.transposed(x), there) for x in (blocks, dense)))


def test_the_determinant_of_a_large_map_has_no_seams():
    grid = Grid((113, 70, 60))
    maps = grid.identity(torch.empty(0).double())
    maps += 0.03 * (9 * maps.roll(1, 0) + 5 * maps).sin()
    slopes = np.stack(np.gradient(maps.numpy(), *grid.step, axis=(1, 2, 3)), -1)
    np.testing.assert_allclose(jacobian_determinant(maps, grid), np.linalg.det(np.moveaxis(slopes, 0, -2)), atol=1e-10)


@pytest.mark.parametrize("count", [50, 9000])
def test_few_or_many_preimages_are_found_under_a_strong_squeeze(count):
    nodes = torch.from_numpy(np.indices((60, 50))).float()
    displacement = 3 * (nodes / 4 + nodes.flip(0) / 30).sin()
    points = torch.from_numpy(np.random.default_rng(0).uniform(5, 45, (2, count))).float()
    there = points + Spline(displacement, 2)(points.expand(2, -1, -1))
    back = preimages(displacement, there)
    assert (back + Spline(displacement, 2)(back.expand(2, -1, -1)) - there).abs().max() < 2e-3
    assert (back - points).abs().max() < 0.02


def test_no_blur_between_samples_takes_the_nearest():
    np.testing.assert_array_equal(
        separable.gaussian_blur(4, np.array([0.3, 1.5, 9.0]), 0.0) @ np.arange(4), [0, 1.5, 3]
    )
