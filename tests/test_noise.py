import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from benchmarks.cases import CASES, fields, true_noise
from mermaid_sepda import BSplineNoise, GaussianNoise, InputError, SinusoidalNoise, hexagonal_lattice, square_lattice
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.noise.base import phase_shares
from mermaid_sepda.noise.covariance import field_covariance, summed_norm


@pytest.mark.parametrize("case", CASES)
def test_fields_are_the_published_ones(case):
    pytest.importorskip("mermaid")
    from benchmarks.baseline import paper_method

    published = paper_method.noise_fields(*[torch.tensor(x).float() for x in paper_method.profiles(case)])
    torch.testing.assert_close(fields(true_noise(case), Grid((128, 128))), published, atol=1e-7, rtol=1e-4)


@given(st.floats(0.12, 0.22), st.integers(2, 3))
def test_lattices_have_their_pitch_and_number_of_neighbours(pitch, dim):
    for lattice, neighbours in ((square_lattice, 2 * dim), (hexagonal_lattice, 6 * (dim - 1))):
        centres = lattice(pitch, [1.0] * dim)
        tree = KDTree(centres)
        assert tree.query(centres, 2)[0][:, 1] == pytest.approx(pitch)
        assert tree.query_ball_point(centres, 1.001 * pitch, return_length=True).max() == neighbours + 1
        assert (abs(centres - 0.5) <= 0.5 - pitch / 2 + 1e-9).all()


def test_covariance_is_physical_and_blind_to_signs():
    grid = Grid((21, 21), 2.0)
    noise = BSplineNoise([(0.5, 0.5)] * 2, 0.2, [0.03, -0.03])
    assert field_covariance(noise, grid)[10, 10].numpy() == pytest.approx(2 * (0.02 * 40) ** 2 * np.eye(2), rel=1e-5)
    assert summed_norm(noise, grid).max() < 1e-8


def test_phases_divide_time_and_the_last_goes_on():
    assert phase_shares(2, 1.0, np.array([0, 0.25, 0.75, 3])).tolist() == [[1, 0], [0.5, 0.5], [0, 1]]


def test_noise_is_frozen_and_keeps_its_own_copy():
    amplitudes = np.ones(1)
    noise = GaussianNoise([(0.5, 0.5)], 0.1, amplitudes)
    amplitudes[0] = 2
    assert noise.amplitudes[0] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        noise.width = 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GaussianNoise([0.5, 0.5], 0.1), "centres"),
        (lambda: GaussianNoise([(0.5, 0.5)], 0), "width"),
        (lambda: GaussianNoise([(0.5, 0.5)], 0.1, [1, 2]), "1 profiles"),
        (lambda: BSplineNoise([(0.5, 0.5)], 0.1, [np.nan]), "amplitudes contains NaN"),
        (lambda: SinusoidalNoise(1.5), "order"),
        (lambda: SinusoidalNoise(100).count(2), "limit"),
        (lambda: hexagonal_lattice(1e-5), "limit"),
        (lambda: GaussianNoise([(64, 64)], 12).lengths(Grid((128, 128))), "longest side is 1"),
    ],
)
def test_bad_noise_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
