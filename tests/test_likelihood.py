"""The estimator's parts against dense float64 algebra and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mermaid_sepda.estimation.components import Components
from mermaid_sepda.estimation.design import Design, VarianceStructure
from mermaid_sepda.estimation.intervals import root_interval
from mermaid_sepda.estimation.marginal import LEAST_NOISE, Parameters
from mermaid_sepda.estimation.mixed import MixedModel, Scoring
from mermaid_sepda.estimation.observations import Observations
from mermaid_sepda.estimation.reference import Hessian, Reference
from mermaid_sepda.estimation.space import pyramid
from mermaid_sepda.geometry.basis import Basis
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.registration.cauchy import Cauchy
from mermaid_sepda.registration.prior import LowRankPrior
from tests.phantoms import phantom


def normals(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: torch.tensor(rng.normal(size=shape))


@given(st.integers(0, 99), st.booleans(), st.integers(1, 2))
def test_likelihood_and_its_derivatives_against_dense(seed, anisotropic, phases):
    normal = normals(seed)
    groups = [Observations([0, 1], t, normal(2, 7), normal(7, 9), normal(7).exp()) for t in (0.4, 1.0)]
    structure, owners = VarianceStructure(2, anisotropic, phases), torch.arange(6) // (1 if anisotropic else 2)
    model = MixedModel(groups, Design(structure, owners, [1.0], normal(1, 6, 9), normal(3, 9)))
    point = normal(phases * 3 * 2**anisotropic + 4).exp()
    point[: seed % 4] = 0

    def covariance(vector, group):
        parameters = Parameters.of(vector)
        variances = (structure.exposure(group.time, point) @ parameters.fields.view(phases, -1))[owners]
        fields, pose = group.projection @ model.design.stacked[0].T, group.projection @ model.design.pose.T
        diagonal = LEAST_NOISE + parameters.noise + parameters.remainder * group.time * group.eigenvalues
        return torch.diag(diagonal) + fields * variances @ fields.T + pose * parameters.pose[[0, 0, 1]] @ pose.T

    def dense(vector):
        laws = [torch.distributions.MultivariateNormal(0 * g.eigenvalues, covariance(vector, g)) for g in groups]
        return -sum(law.log_prob(g.values).sum() for law, g in zip(laws, groups, strict=True))

    fisher = 0
    for group in groups:
        slopes = torch.func.jacrev(covariance)(point, group).permute(2, 0, 1)
        white = torch.linalg.solve(covariance(point, group), slopes)
        fisher = fisher + torch.einsum("aij,bji->ab", white, white)
    scoring = Scoring(model, Parameters.of(point))
    assert float(model(Parameters.of(point))) == pytest.approx(float(dense(point)) - 14 * np.log(2 * np.pi))
    torch.testing.assert_close(scoring.gradient, torch.func.grad(dense)(point))
    torch.testing.assert_close(scoring.hessian, fisher)


@given(st.integers(0, 99))
def test_variance_components_are_recovered_from_their_expected_scatter(seed):
    normal = normals(seed)
    roots, truth = normal(4, 3, 5, 5), normal(3).exp() * torch.tensor([1, seed % 2, 1])
    kernels, counts = roots @ roots.mT, torch.full((4,), 1e4).double()
    scatter = 1e4 * torch.einsum("q,gqij->gij", truth, kernels)
    found = Components(kernels, 0 * scatter, scatter, counts, torch.ones(3).double()).fitted(torch.ones(3, dtype=bool))
    torch.testing.assert_close(found.variances, truth, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("flows", [False, True])
@pytest.mark.parametrize("shape", [(22, 18), (12, 10, 11)])
def test_gradient_and_hessian_of_a_registration_against_finite_differences(shape, flows):
    grid, image = Grid(shape, np.linspace(1, 1.4, len(shape))), torch.tensor(phantom(shape)).double()
    scale, normal = pyramid(Basis(grid, [(1, n - 2) for n in shape], [4] * grid.dim, image), flows)[-1], normals(0)
    reference, size = Reference(scale, image[None]), scale.transform.size
    weight, one = normal(1, *scale.level.shape).sigmoid(), torch.ones(1).double()
    prior = LowRankPrior(normal(size).exp(), normal(2, size))
    hessian = Hessian(reference, Cauchy(normal(*scale.level.shape).exp()), prior, weight, one)
    problem = hessian.problem(reference.spline(reference.positions) + reference.dark, weight, 0 * one, one)
    point, direction = 0.05 * normal(2, 1, scale.size)

    def difference(at, part):
        ahead, behind = (getattr(problem(at + h * direction), part) for h in (1e-6, -1e-6))
        return (ahead - behind) / 2e-6

    torch.testing.assert_close(
        difference(point, "value"), (problem(point).gradient * direction).sum(1), rtol=1e-5, atol=0
    )
    torch.testing.assert_close(hessian.factor.solve(difference(0 * point, "gradient")), direction, rtol=1e-4, atol=1e-5)
    warp, forces = scale.transform(point[:, :size]), normal(1, grid.dim, *scale.level.shape)
    pushed, pulled = (warp.jvp(direction[:, :size]) * forces).sum(), (warp.vjp(forces) * direction[:, :size]).sum()
    assert float(pushed) == pytest.approx(float(pulled), rel=1e-4)


@pytest.mark.parametrize("obscuring", [0.0, 3.0])
def test_intervals_cover_a_variance_seen_through_noise(obscuring):
    draws = 12
    totals = torch.tensor(np.random.default_rng(0).chisquare(draws, 20000)) * (1 + obscuring) / draws
    low, high = root_interval(totals - obscuring, totals * (2 / draws) ** 0.5, draws).T
    assert float(((low <= 1) & (high >= 1)).double().mean()) == pytest.approx(0.95, abs=0.005)
