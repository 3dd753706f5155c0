import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mermaid_sepda.dynamics.exponential import Compiled, Portable


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 7), min_size=2, max_size=3), st.integers(0, 1000), st.sampled_from([1, 3]))
def test_the_compiled_loops_agree_with_torch_within_and_beyond_the_nodes(nodes, seed, count):
    rng = np.random.default_rng(seed)
    velocity, rows = (torch.from_numpy(rng.normal(0, 1.5, (n, len(nodes), *nodes))) for n in (count, 3))
    gaps = rng.uniform(0.3, 1, len(nodes)).tolist()
    compiled, portable = Compiled(velocity, gaps), Portable(velocity, gaps)
    assert compiled.end.numpy() == pytest.approx(portable.end.numpy(), abs=1e-12)
    assert compiled.tangent(rows).numpy() == pytest.approx(portable.tangent(rows).numpy(), abs=1e-11)
    assert compiled.adjoint(rows).numpy() == pytest.approx(portable.adjoint(rows).numpy(), abs=1e-11)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -1e30])
def test_a_velocity_that_is_no_number_reads_nothing_outside_the_nodes(fault):
    velocity = torch.zeros(2, 3, 4, 5, 6)
    velocity[0, :, 1, 2, 3] = fault
    flow = Compiled(velocity, [1.0] * 3)
    assert not flow.end[1].any()
    assert torch.equal(flow.adjoint(torch.ones_like(velocity))[1, :, 1:-1, 1:-1, 1:-1], torch.ones(3, 2, 3, 4))
