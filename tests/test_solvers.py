"""The solvers against dense answers in float64."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

from mermaid_sepda.solvers.bounded import newton, scipy_lbfgs
from mermaid_sepda.solvers.cholesky import INVERTED_ROWS, BlockCholesky
from mermaid_sepda.solvers.descent import Evaluation, minimise
from mermaid_sepda.solvers.krylov import NewtonKrylov
from mermaid_sepda.solvers.lbfgs import Lbfgs

SIZE = 12


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def positive(count=1, seed=0):
    """Matrices with eigenvalues from 1 to 100."""
    axes = torch.linalg.qr(normal(count, SIZE, SIZE, seed=seed)).Q
    return axes * torch.logspace(0, 2, SIZE).double() @ axes.mT


@dataclass(frozen=True)
class Curved(Evaluation):
    matrix: torch.Tensor

    def curvature(self, rows):
        return rows @ self.matrix[0]


def quadratic(matrices, minima):
    def evaluate(points):
        gradient = ((points - minima)[:, None] @ matrices)[:, 0]
        return Curved(points, ((points - minima) * gradient).sum(1) / 2, gradient, matrices)

    return evaluate


@pytest.mark.parametrize(("matrices", "rows"), [(1, 3), (1, INVERTED_ROWS + 1), (3, 6)])
def test_cholesky_solves_for_one_matrix_or_one_for_each_group_of_rows(matrices, rows):
    dense, right = positive(matrices), normal(rows, SIZE)
    expected = torch.linalg.solve(dense.repeat_interleave(rows // matrices, 0), right)
    torch.testing.assert_close(BlockCholesky(dense, right).solve(right), expected)


def test_cholesky_with_a_diagonal_rest_solves_and_draws():
    index, diagonal, eye = torch.arange(SIZE) * 2, 1 + normal(2 * SIZE).square(), torch.eye(2 * SIZE).double()
    whole = torch.diag(diagonal)
    whole[index[:, None], index] = positive()[0]
    factor = BlockCholesky(positive(), eye, index, diagonal)
    torch.testing.assert_close(factor.solve(eye), whole.inverse())
    torch.testing.assert_close(factor.draws(eye).T @ factor.draws(eye), whole.inverse())


def test_the_compact_lbfgs_step_is_that_of_the_dense_update():
    objective, guess, eye = quadratic(positive(), normal(1, SIZE)), positive(seed=1)[0].inverse(), torch.eye(SIZE)
    direction, path = Lbfgs(lambda rows: rows @ guess, memory=3), [objective(x) for x in normal(6, 1, SIZE, seed=2)]
    found = [direction(at) for at in path][-1]
    points, gradients = (torch.cat([getattr(at, name) for at in path]) for name in ("point", "gradient"))
    steps, changes = points.diff(dim=0)[-3:], gradients.diff(dim=0)[-3:]
    inverse = guess * (steps[-1] @ changes[-1]) / (changes[-1] @ guess @ changes[-1])
    for s, y in zip(steps, changes, strict=True):
        turn = eye - torch.outer(s, y) / (s @ y)
        inverse = turn @ inverse @ turn.T + torch.outer(s, s) / (s @ y)
    torch.testing.assert_close(found[0], -inverse @ gradients[-1])


@pytest.mark.parametrize(
    ("direction", "count"), [(lambda: Lbfgs(torch.clone, 8), 4), (lambda: NewtonKrylov(torch.clone), 1)]
)
def test_descent_reaches_the_minimum_of_each_problem_in_a_batch(direction, count):
    objective = quadratic(positive(count), minima := normal(count, SIZE))
    outcome = minimise(objective, objective(0 * minima), direction(), 1e-14, 300)
    assert outcome.converged
    torch.testing.assert_close(outcome.at.point, minima, atol=1e-5, rtol=0)
    assert not minimise(objective, objective(0 * minima), direction(), 1e-14, 1).converged


def test_a_rejected_trial_turns_the_step_from_the_point_before_it():
    objective, direction = quadratic(positive(2), normal(2, SIZE)), Lbfgs(torch.clone, memory=3, scale=None)
    first, trial = (objective(x) for x in normal(2, 2, SIZE, seed=2))
    direction(first)
    found = direction.redirect(trial, torch.tensor([True, False]))
    for i, origin in enumerate([trial, first]):
        s, y = trial.point[i] - first.point[i], trial.gradient[i] - first.gradient[i]
        turn = torch.eye(SIZE) - torch.outer(s, y) / (s @ y)
        torch.testing.assert_close(found[i], -(turn @ turn.T + torch.outer(s, s) / (s @ y)) @ origin.gradient[i])


@pytest.mark.parametrize("redirected", [False, True])
def test_the_line_search_backs_out_of_where_the_value_is_not_finite(redirected):
    def barrier(x):
        return Evaluation(x, (50 * x - x.log()).sum(1), 50 - 1 / x.relu())

    start, direction = barrier(torch.tensor([[1.0], [0.01]]).double()), Lbfgs(torch.clone, 4)
    outcome = minimise(barrier, start, direction, 1e-12, 100, redirect=direction.redirect if redirected else None)
    assert outcome.converged and outcome.at.point.numpy() == pytest.approx(0.02, rel=1e-4)


@dataclass(frozen=True)
class Squares:
    """|A x - b|^2 / 2."""

    point: torch.Tensor
    matrix = normal(30, SIZE, seed=3)
    wanted = normal(30, seed=4)

    value = property(lambda self: (self.matrix @ self.point - self.wanted).square().sum() / 2)
    gradient = property(lambda self: (self.matrix @ self.point - self.wanted) @ self.matrix)
    hessian = property(lambda self: self.matrix.T @ self.matrix)


@pytest.mark.parametrize("upper", [np.inf, 0.1])
def test_bounded_solvers_agree_with_bounded_least_squares(upper):
    expected = lsq_linear(Squares.matrix.numpy(), Squares.wanted.numpy(), (0, upper), "bvls").x
    assert (expected == 0).any() and (expected == upper).any() == (upper < np.inf)
    start = torch.full((SIZE,), 0.05).double()
    point, _, converged = newton(Squares, start, lambda _: 1e-12, upper=torch.full_like(start, upper))
    assert converged and point.numpy() == pytest.approx(expected, abs=1e-5)
    point = scipy_lbfgs(lambda x: Squares(x).value, start, 200, 1e-14, [(0, upper)] * SIZE)
    assert point.numpy() == pytest.approx(expected, abs=1e-4)


def test_newton_moves_only_the_free_entries():
    free, start = torch.arange(SIZE) % 2 == 0, torch.full((SIZE,), 0.05).double()
    rest = Squares.wanted - Squares.matrix[:, ~free] @ start[~free]
    expected = lsq_linear(Squares.matrix[:, free].numpy(), rest.numpy(), (0, np.inf), "bvls").x
    point = newton(Squares, start, lambda _: 1e-12, free)[0]
    assert point[free].numpy() == pytest.approx(expected, abs=1e-5) and torch.equal(point[~free], start[~free])


def test_descent_gives_up_on_a_direction_that_is_not_finite():
    def bowl(x):
        return Evaluation(x, x.square().sum(1), 2 * x)

    outcome = minimise(bowl, bowl(torch.ones(1, 2)), lambda at: at.gradient * torch.nan, 1e-3, 10)
    assert not outcome.converged and outcome.at.point.tolist() == [[1, 1]]
