import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mermaid_sepda.geometry.squaring import read_linearly, squared, squared_adjoint


@given(st.lists(st.integers(2, 6), min_size=2, max_size=3), st.integers(0, 99))
def test_the_compiled_loop_agrees_with_torch_within_and_beyond_the_nodes(nodes, seed):
    moves, forces = torch.from_numpy(np.random.default_rng(seed).normal(0, 1.5, (2, 2, len(nodes), *nodes)))
    expected, pull = torch.autograd.functional.vjp(lambda u: u + read_linearly(u, u), moves, forces)
    assert squared(moves).numpy() == pytest.approx(expected.numpy(), abs=1e-12)
    assert squared_adjoint(moves, forces).numpy() == pytest.approx(pull.numpy(), abs=1e-12)
