"""The estimator's parts against dense float64 algebra and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mermaid_sepda.estimation.basis import Basis
from mermaid_sepda.estimation.design import Design, Freedom
from mermaid_sepda.estimation.evidence import Evidence
from mermaid_sepda.estimation.intervals import root_interval
from mermaid_sepda.estimation.likelihood import Likelihood
from mermaid_sepda.estimation.marginal import LEAST_NOISE
from mermaid_sepda.estimation.residuals import Residuals
from mermaid_sepda.estimation.view import Reference, View
from mermaid_sepda.geometry.grid import Grid
from tests.phantoms import phantom


@given(st.integers(0, 99), st.booleans(), st.integers(1, 2))
def test_likelihood_and_its_derivatives_against_dense(seed, anisotropic, phases):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return torch.tensor(rng.normal(size=shape))

    groups = [Evidence([0, 1], t, normal(2, 7), normal(7, 9), normal(7).exp()) for t in (0.4, 1.0)]
    freedom = Freedom(2, anisotropic, phases)
    likelihood = Likelihood(groups, Design(freedom, [1.0], normal(1, 3, 2, 9)))
    point = normal(phases * 3 * 2**anisotropic + 2).exp()
    point[: seed % 4] = 0

    def covariance(parameters, group):
        variances = torch.tensordot(freedom.exposure(group.time, point), freedom.table(parameters[:-2]), 1)
        fields = group.projection @ likelihood.design.stacked[0].flatten(0, 1).T
        diagonal = LEAST_NOISE + parameters[-1] + parameters[-2] * group.time * group.strengths
        return torch.diag(diagonal) + fields * variances.expand(3, 2).flatten() @ fields.T

    def dense(parameters):
        laws = [torch.distributions.MultivariateNormal(0 * g.strengths, covariance(parameters, g)) for g in groups]
        return -sum(law.log_prob(g.readings).sum() for law, g in zip(laws, groups, strict=True))

    fisher = 0
    for group in groups:
        slopes = torch.func.jacrev(covariance)(point, group).permute(2, 0, 1)
        white = torch.linalg.solve(covariance(point, group), slopes)
        fisher = fisher + torch.einsum("aij,bji->ab", white, white)
    slope = likelihood.slope(point)
    assert float(likelihood(point)) == pytest.approx(float(dense(point)) - 14 * np.log(2 * np.pi))
    torch.testing.assert_close(slope.gradients.sum(0), torch.func.grad(dense)(point))
    torch.testing.assert_close(slope.information, fisher)


@pytest.mark.parametrize("shape", [(22, 18), (12, 10, 11)])
def test_misfit_gradient_and_hessian_against_finite_differences(shape):
    grid, image = Grid(shape, np.linspace(1, 1.4, len(shape))), torch.tensor(phantom(shape)).double()
    view = View(
        Basis(grid, [(1, n - 2) for n in shape], [4] * grid.dim, image), [2] * grid.dim, (image > 0.01).double()
    )
    reference, generator = Reference(view, image[None]), torch.Generator().manual_seed(0)
    noise = Residuals(0.1 + torch.rand(view.weight.shape, generator=generator).double(), 1.0, view.weight, 1.0)
    observed = reference.value + reference.floor
    point, direction = 0.05 * torch.randn(2, 1, view.size, generator=generator).double()

    def difference(at, part):
        ahead, behind = (
            reference.misfit(reference.compare(at + h * direction, observed), noise)[part] for h in (1e-5, -1e-5)
        )
        return (ahead - behind) / 2e-5

    torch.testing.assert_close(
        difference(point, 0), (reference.misfit(reference.compare(point, observed), noise)[1] * direction).sum(1)
    )
    torch.testing.assert_close(
        difference(0 * point, 1), direction @ reference.information(noise)[0], rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("obscuring", [0.0, 3.0])
def test_intervals_cover_a_variance_seen_through_noise(obscuring):
    draws = 12
    totals = torch.tensor(np.random.default_rng(0).chisquare(draws, 20000)) * (1 + obscuring) / draws
    low, high = root_interval(totals - obscuring, totals * (2 / draws) ** 0.5, draws).T
    assert float(((low <= 1) & (high >= 1)).double().mean()) == pytest.approx(0.95, abs=0.005)
