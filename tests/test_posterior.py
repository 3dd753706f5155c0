import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2

import mermaid_sepda as sepda
from demos import hands
from mermaid_sepda.geometry import separable
from mermaid_sepda.geometry.jacobian import jacobian_determinant
from mermaid_sepda.report.uncertainty import plot_ellipses, plot_spectrum
from mermaid_sepda.solvers.eigensolver import eigenpairs
from mermaid_sepda.uncertainty.hessian import Hessian
from mermaid_sepda.uncertainty.unfolding import Unfolding
from tests.registration_cases import DEFORMATIONS, FLAT, SOLID, believed, known, matched, voxels, whitened_stage


def normals(*shape):
    return torch.randn(*shape, generator=torch.manual_seed(0), dtype=torch.float64)


def distances(post, truth, inside):
    """Squared Mahalanobis distances from the posterior to a map in voxels."""
    errors = ((voxels(post.map, post.grid) - truth)[:, inside].T) * post.grid.spacing
    return np.einsum("ni,nij,nj->n", errors, np.linalg.inv(post.covariance[inside]), errors)


@pytest.fixture(scope="module", params=DEFORMATIONS)
def hessian(request):
    return Hessian(whitened_stage(request.param))


def test_adjoint_identity_and_symmetry(hessian):
    x, y = normals(2, 1, hessian.size)
    (jx,), (jy,) = hessian.fields(x), hessian.fields(y)
    through_fields = float((jx * hessian.weigh(jy)).sum())
    assert float(x @ (hessian @ y).mT) == pytest.approx(through_fields, rel=1e-9)
    assert float(y @ (hessian @ x).mT) == pytest.approx(through_fields, rel=1e-9)


def test_hessian_is_the_curvature_of_the_whitened_residual(hessian):
    stage, x = hessian.stage, normals(1, hessian.size)
    ahead, behind = (stage.deformation(stage.unknowns + h * x * stage.sd).points[0] for h in (1e-6, -1e-6))
    moved, (fields,) = (ahead - behind) / 2e-6, hessian.fields(x)
    torch.testing.assert_close(separable.apply(hessian.to_points, fields[0]), moved, rtol=0, atol=1e-3 * moved.std())
    change = stage.state.misfit.whitening((stage.state.slopes[0] * moved).sum(0))
    assert float(x @ (hessian @ x).mT) == pytest.approx(float(change.square().sum()), rel=1e-3)


@given(st.integers(1, 200), st.floats(0.05, 2), st.sampled_from([0.0, 1.0, 1e8]), st.sampled_from([0.01, 0.3]))
def test_eigensolver_leaves_about_its_tolerance(size, decay, top, tolerance):
    rotation = torch.linalg.qr(normals(size, size)).Q
    matrix = rotation * (top * torch.exp(-decay * torch.arange(size))) @ rotation.mT
    values, vectors = eigenpairs(lambda x: x @ matrix, torch.ones(size).double(), tolerance, torch.manual_seed(1))
    assert torch.linalg.matrix_norm(matrix - vectors.mT * values @ vectors, 2) < 2 * tolerance
    torch.testing.assert_close(vectors @ vectors.mT, torch.eye(len(values)).double(), rtol=0, atol=1e-4)


def test_eigensolver_makes_up_nothing_where_rounding_leaves_the_operator_indefinite():
    spectrum = 1e3 * torch.exp(-0.02 * torch.arange(1200.0)).double() - 2e-3
    values, _ = eigenpairs(lambda x: x * spectrum, torch.ones(1200).double(), 0.3, torch.manual_seed(1))
    assert (values < spectrum[: len(values)] + 0.01).all()
    assert len(values) < 1.5 * (spectrum > 0.3).sum()


def test_rank_follows_the_tolerance():
    ranks = [len(sepda.posterior(matched(), tolerance=t).eigenvalues) for t in (10, 0.01)]
    assert ranks[0] < ranks[1] < believed().woodbury.hessian.size


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_low_rank_covariance_matches_a_dense_float64_one(dtype):
    case, options = known(), {"alpha": 1e5, "noise_sd": 0.02}
    post = sepda.posterior(sepda.register(case.source.astype(dtype), case.target, **options))
    exact = sepda.register(case.source.astype(float), case.target, **options)
    hessian = Hessian(exact.stage)
    eye = torch.eye(hessian.size).double()
    jacobian = separable.apply(hessian.to_points, torch.cat(list(hessian.fields(eye))))
    image = (jacobian * exact.stage.state.slopes).sum(1).flatten(1)
    matrix = image @ image.mT
    mixed = torch.linalg.solve(eye + matrix, jacobian.flatten(1)).view_as(jacobian)
    dense = (mixed * jacobian).sum(0).sqrt().numpy() * case.grid.scale
    ours = np.sqrt(np.diagonal(post.covariance, 0, -2, -1) - post.unresolved_sd[..., None] ** 2)
    assert abs(np.moveaxis(ours, -1, 0) / dense - 1)[:, case.inside].max() < 0.05
    np.testing.assert_allclose(post.eigenvalues[:30], torch.linalg.eigvalsh(matrix).flip(0)[:30], rtol=0.02)


def test_samples_have_the_covariance():
    case, match = known(), matched()
    post = sepda.posterior(match, around=match.map + np.float32(0.001))
    draws = (post.sample(1500, seed=0) - post.map)[..., case.inside] * case.grid.scale
    whitened = np.einsum("vij,njv->nvi", np.linalg.inv(np.linalg.cholesky(post.covariance[case.inside])), draws)
    assert abs(whitened.mean(0)).max() < 0.13
    assert abs(np.einsum("nvi,nvj->vij", whitened, whitened) / 1500 - np.eye(2)).max() < 0.16


def test_samples_follow_the_seed():
    post = believed()
    np.testing.assert_allclose(post.sample(5, seed=3)[:2], post.sample(2, seed=3), atol=1e-6)
    assert abs(post.sample(1, seed=3) - post.sample(1, seed=4)).max() > 1e-3


def test_draws_that_would_fold_are_mended():
    grid = known().grid
    centre, changes = grid.identity(normals(1)), torch.zeros(2, 2, *FLAT).double()
    changes[:, 0, 20:23, 20:23] = torch.tensor([0.005, 0.1]).view(2, 1, 1)
    mild, wild = Unfolding(centre, grid)(changes)
    assert jacobian_determinant(centre + changes[1], grid).min() < 0 < jacobian_determinant(wild, grid).min()
    torch.testing.assert_close(mild, centre + changes[0])


@pytest.mark.parametrize("degrees", [0, 90, 40])
def test_more_uncertainty_along_an_edge_than_across_it(degrees):
    normal = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    height = np.tensordot(normal, np.indices((40, 40)) - 19.5, 1)
    target = np.tanh((height - 1) / 2) + np.random.default_rng(0).normal(0, 0.03, (40, 40))
    found = sepda.posterior(sepda.register(np.tanh(height / 2), target)).ellipses([[20, 20]])
    assert found.radii[0, 0] > 5 * found.radii[0, 1]
    assert abs(found.axes[0, :, 1] @ normal) > 0.99


def test_ellipses_cover_known_deformations():
    covered = [
        distances(believed(seed=s), known(seed=s).truth, known(seed=s).inside) < chi2.ppf(0.95, 2) for s in range(5)
    ]
    assert 0.90 <= np.mean(covered) <= 0.985
    assert np.median(believed().sd[known().inside]) < 0.25


def test_ellipsoids_cover_a_known_deformation_in_3d():
    post, cases = believed(SOLID), [known(SOLID, seed=seed) for seed in range(4)]
    assert post.covariance.shape == (*SOLID, 3, 3)
    assert 1.5 < distances(believed(SOLID, transform="geodesic"), cases[0].truth, cases[0].inside).mean() < 4.5
    assert 2.2 < np.mean([distances(believed(SOLID, seed=i), x.truth, x.inside) for i, x in enumerate(cases)]) < 3.8
    assert post.sample(2, seed=0).shape == (2, 3, *SOLID)
    assert len(plot_ellipses(post).axes) == 3


def test_a_patch_that_does_not_correspond_is_less_certain():
    case, patch = known(), np.s_[10:24, 13:27]
    target = case.target.copy()
    target[patch] = known(seed=1).target[patch]
    sd = sepda.posterior(sepda.register(case.source, target)).sd
    assert sd[17, 20] > 3 * sd[35, 20]


def test_covariance_is_in_physical_units():
    case = known()
    scaled = sepda.posterior(sepda.register(case.source, case.target, spacing=4))
    np.testing.assert_allclose(scaled.sd, 4 * believed().sd, rtol=0.01)


def test_ellipses_match_the_covariance():
    post = believed()
    found = post.ellipses([[20, 17]], level=0.9, placement_sd=0.5)
    rebuilt = found.axes[0] * found.radii[0] ** 2 @ found.axes[0].T / chi2.ppf(0.9, 2)
    np.testing.assert_allclose(rebuilt, post.covariance[20, 17] + 0.25 * np.eye(2), atol=1e-5)
    np.testing.assert_allclose(found.centres[0], post.map[:, 20, 17] * post.grid.scale, rtol=1e-5)


def test_label_probabilities_count_the_samples():
    post, labels = believed(), np.where(known().source > 0.7, 7, 0)
    values, chances = post.label_probabilities(labels, count=40, seed=1)
    points = voxels(post.sample(40, seed=1), post.grid).round().astype(int).swapaxes(0, 1)
    drawn = np.pad(labels, 1)[tuple(np.clip(x + 1, 0, n + 1) for x, n in zip(points, FLAT, strict=True))]
    expected = np.array([(drawn == value).mean(0) for value in (0, 7)])
    assert values.tolist() == [0, 7]
    np.testing.assert_allclose(chances, expected, atol=1e-6)
    assert ((expected > 0) & (expected < 1)).any()


def test_an_unfinished_fit_says_so_and_has_no_posterior():
    match = sepda.register(known().source, known().target, iterations=4)
    assert not match.converged
    assert "raise iterations" in match.message
    with pytest.raises(sepda.ConvergenceError, match="no posterior"):
        sepda.posterior(match)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sepda.posterior(np.ones(3)), "result of register"),
        (lambda: sepda.posterior(matched(), tolerance=0), "tolerance"),
        (lambda: believed().sample(0), "count"),
        (lambda: believed().sample(10**9), "count"),
        (lambda: believed().sample(1, seed=-1), "seed"),
        (lambda: believed().ellipses([[1, 2]], level=95), "level"),
        (lambda: believed().ellipses([1, 2]), r"\[n, 2\]"),
        (lambda: believed().label_probabilities(known().target), "too many"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(sepda.InputError, match=message):
        call()


def test_plots_show_each_spectrum_and_true_ellipses():
    case = known()
    posts = [sepda.posterior(sepda.register(case.source, case.target, alpha=alpha)) for alpha in (1e5, 1e6)]
    first, second, _ = plot_spectrum(posts).axes[0].lines
    assert first.get_label().endswith("1e+05")
    assert first.get_ydata()[50] > second.get_ydata()[50]
    drawn = plot_ellipses(believed()).axes[0].collections[0]
    found = believed().ellipses(drawn.get_offsets()[:, ::-1].data)
    np.testing.assert_allclose(
        drawn.get_widths() / drawn.get_heights(), found.radii[:, 0] / found.radii[:, 1], rtol=1e-3
    )
    turned = np.stack([np.sin(np.radians(drawn.get_angles())), np.cos(np.radians(drawn.get_angles()))], 1)
    np.testing.assert_allclose(abs((turned * found.axes[:, :, 0]).sum(1)), 1, atol=1e-3)


def test_the_demo_draws_both_figures_of_the_paper(data, tmp_path):
    match, posteriors = hands.main(data / "fair", tmp_path)
    assert np.std(match.warped - match.target) < 0.35 * np.std(match.source - match.target)
    ranks = [int((post.eigenvalues > 1).sum()) for post in posteriors]
    assert ranks[0] > ranks[1] > ranks[2]
    assert all(file.stat().st_size > 50_000 for file in tmp_path.iterdir()) and len(list(tmp_path.iterdir())) == 2
