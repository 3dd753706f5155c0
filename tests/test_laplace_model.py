import numpy as np
import pytest
import torch
from scipy.stats import chi2

import mermaid_sepda as sepda
from tests.mermaid_cases import network, register, settings
from tests.registration_cases import FLAT, SOLID, believed, known, rms, voxels


def run(model="epdiff_laplace", shape=FLAT, scale=1.0, sections=None, **options):
    case = known(shape)
    params = settings(model, **(sections or {})) if isinstance(model, str) else str(model)
    return register(case.source[None], case.target[None], scale * np.array(case.grid.step), params, **options)


def found(pair, index=0):
    return pair.get_map()[index].detach().numpy()


@pytest.mark.parametrize(
    "options", [{}, {"use_multi_scale": True}, {"map_low_res_factor": 0.5, "optimizer_name": "adam"}]
)
def test_the_model_gives_what_register_and_posterior_give(options):
    case, pair = known(), run(compute_inverse_map=True, **options)
    post = sepda.posterior(pair, spacing=1)
    direct = believed(transform="geodesic")
    assert rms(voxels(found(pair) - direct.map, case.grid)[:, case.inside]) < 0.01
    np.testing.assert_allclose(post.sd.numpy()[case.inside], direct.sd[case.inside], rtol=0.1)
    np.testing.assert_array_equal(pair.get_inverse_map()[0], post.match.inverse_map)
    assert np.std(pair.get_warped_image()[0, 0].numpy() - case.target) < 0.035


@pytest.mark.parametrize("name", ["epdiff_laplace", "epdiff_laplace_sobolev"])
def test_example_settings_run(name):
    assert known().error(found(run(sepda.example_settings(name)))) < 0.15


@pytest.mark.parametrize("similarity", ["auto", "mi"])
def test_another_contrast_is_matched_by_the_likelihood_named(similarity):
    case, params = known(), settings("epdiff_laplace", laplace={"similarity": similarity})
    folded = np.minimum(case.target, 1.2 - case.target) * 2
    pair = register(case.source[None], folded[None], np.array(case.grid.step), params)
    assert pair.opt.optimizer.model.matches[0].similarity == {"auto": "multimodal"}.get(similarity, similarity)
    assert case.error(found(pair)) < 0.3


def test_a_rigid_run_has_no_momentum():
    model = run(sections={"laplace": {"transform": "rigid"}}).opt.optimizer.model
    assert not model.m.any() and float(torch.linalg.det(model.affine.detach())) == pytest.approx(1, abs=1e-5)


def test_volumes():
    assert known(SOLID).error(found(run(shape=SOLID))) < 0.1


def test_parameters_give_the_map_in_mermaids_own_units():
    smoother = {"type": "gaussian", "gaussian_std": 0.3}
    pair = run(scale=3.0, sections={"forward_model": {"smoother": smoother}})
    case, model = known(), pair.opt.optimizer.model
    assert case.error(found(pair) / 3) < 0.15
    shot = model(pair.opt.optimizer.initialMap, pair.ISource)
    assert rms(voxels((shot[0].detach().numpy() - found(pair)) / 3, case.grid)) < 0.02
    shot.square().sum().backward()
    assert model.m.grad.abs().max() > 0 < model.affine.grad.abs().max()


def test_each_pair_of_a_batch_has_a_posterior():
    cases = known(), known(seed=1)
    images = [np.stack([getattr(case, role) for case in cases]) for role in ("source", "target")]
    pair = register(*images, np.array(cases[0].grid.step), settings("epdiff_laplace"))
    assert cases[1].error(sepda.posterior(pair, index=1).map) < 0.15
    with pytest.raises(sepda.InputError, match="holds 2 pairs"):
        sepda.posterior(pair)


def test_an_unfinished_run_warns_and_has_no_posterior():
    with pytest.warns(UserWarning, match="has not converged"):
        pair = run(sections={"laplace": {"iterations": 3}})
    with pytest.raises(sepda.ConvergenceError):
        sepda.posterior(pair)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"laplace": {"alfa": 1}}, 'Did you mean "alpha"'),
        ({"laplace": {"transform": "stationary"}}, "laplace.transform"),
        ({"laplace": {"alpha": -1}}, "laplace.alpha"),
        ({"laplace": {"solver": "adam"}}, "gauss_newton"),
        ({"laplace": {"prior": "sobolev", "operator": [0, 1, 1]}}, "laplace.operator"),
        ({"similarity_measure": {"type": "omt"}}, "similarity_measure.type"),
    ],
)
def test_bad_settings_are_named(sections, message):
    with pytest.raises(sepda.InputError, match=message):
        network(settings("epdiff_laplace", **sections), FLAT, np.array(known().grid.step))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("lddmm_shooting_map", {"map_low_res_factor": 0.5}),
        ("lddmm_shooting_image", {}),
        ("lddmm_shooting_scalar_momentum_map", {}),
    ],
)
def test_mermaids_own_shooting_gains_error_bars(model, options):
    quick = {"forward_model": {"number_of_time_steps": 4, "adjoin_on": False}}
    case, pair = known(), run(model, sections=quick, nr_of_iterations=8, **options)
    post = sepda.posterior(pair, spacing=1)
    if model.endswith("map"):
        np.testing.assert_allclose(post.map, found(pair), atol=1e-6)
    errors = (voxels(post.map, case.grid) - case.truth)[:, case.inside].T
    distances = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(post.covariance.numpy()[case.inside]), errors)
    assert (distances < chi2.ppf(0.95, 2)).mean() > 0.9
    assert np.median(post.sd.numpy()[case.inside]) < case.error(post.map)


def test_an_affine_initial_map_is_part_of_the_result():
    from mermaid.simple_interface import RegisterImagePair

    case, pair = known(), RegisterImagePair()
    images = [x[None, None] for x in (case.source, case.target)]
    identity = case.grid.identity(torch.empty(0))[None]
    params = settings("epdiff_laplace", laplace={"affine": False})
    pair.set_initial_map(identity + 0.01)
    pair.register_images(*images, np.array(case.grid.step), params=params, visualize_step=None)
    assert sepda.posterior(pair).match.affine[0, 2] == pytest.approx(0.01, abs=1e-5)
    assert case.error(found(pair)) < 0.15
    pair = RegisterImagePair()
    pair.set_initial_map(identity**2)
    with pytest.raises(sepda.InputError, match="not affine"):
        pair.register_images(*images, np.array(case.grid.step), params=params, visualize_step=None)


def test_other_runs_of_mermaid_have_no_posterior():
    from mermaid.simple_interface import RegisterImagePair

    with pytest.raises(sepda.InputError, match="finished mermaid registration"):
        sepda.posterior(RegisterImagePair())
    with pytest.raises(sepda.InputError, match='"affine_map" has no posterior'):
        sepda.posterior(run("affine_map", nr_of_iterations=1))
    with pytest.raises(sepda.ConvergenceError, match="has not converged"):
        sepda.posterior(run("lddmm_shooting_image", nr_of_iterations=1, optimizer_name="sgd", learning_rate=1e-6))
