"""The three noise models, by hand and under each of mermaid's single- and multi-scale optimizers."""

import numpy as np
import pytest
import torch

import mermaid_sepda as sepda
from tests.mermaid_cases import FLAT, SOLID, case, mean_image, network, register, settings

MODELS = ("sepda_moment", "sepda_moment_image", "sepda_stochastic")
OPTIMIZERS = ("lbfgs_ls", "adam", "sgd")


def at_truth(model, c, strength=1, **sections):
    params = c.settings(model, frozen=False, **sections)
    params.ext["model"]["registration_model"]["noise"]["amplitudes"] = c.noise.amplitudes * strength
    net = network(params, c.grid.shape, c.spacing)[0]
    net.set_registration_parameters({"m": torch.from_numpy(c.momentum)}, net.sz, net.spacing)
    return net


@pytest.mark.parametrize("shape", [FLAT, SOLID])
@pytest.mark.parametrize("model", MODELS)
def test_zero_noise_gives_mermaids_shooting(model, shape):
    c, smoother = case(shape), {"forward_model": {"smoother": {"type": "gaussian", "gaussian_std": 0.1}}}
    x = c.grid.identity(torch.empty(0))
    image = torch.exp(-(x - 0.4).square().sum(0) / 0.15)[None, None]
    shooting = network(settings("lddmm_shooting_image", **smoother), shape, c.spacing)[0]
    shooting.m.data = torch.from_numpy(c.momentum)[None]
    with torch.no_grad():
        expected, found = shooting(image), at_truth(model, c, 0, sampling={"count": 1}, **smoother)(image)
    # The map models differ by the error of mermaid's central differences.
    assert (found - expected).norm() < (1e-4 if model == "sepda_moment_image" else 0.04) * (expected - image).norm()


def test_a_forward_call_draws_the_paths_of_simulate_and_is_differentiable():
    c = case()
    net, source = at_truth("sepda_stochastic", c, sampling={"count": 3, "seed": 5}), torch.from_numpy(c.template)
    drawn = net(source[None, None])
    assert np.allclose(
        drawn.detach()[:, 0], sepda.simulate(c.template, c.noise, c.momentum, count=3, seed=5).images, atol=1e-4
    )
    assert torch.equal(drawn, net(source[None, None]))
    drawn.square().sum().backward()
    assert net.noise.grad.all() and net.m.grad.any()
    net.reseed(6)
    assert not torch.allclose(drawn, net(source[None, None]), atol=0.01)


@pytest.mark.parametrize("multi_scale", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_cohort_gives_the_answer_of_estimate(optimizer, multi_scale):
    c = case()
    pair = c.run(c.settings("sepda_moment"), optimizer_name=optimizer, use_multi_scale=multi_scale)
    fit = sepda.estimate(c.template, c.images, c.noise, c.momentum)
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=5e-3)
    assert sepda.noise_fit(pair).standard_errors == pytest.approx(fit.standard_errors, rel=1e-2)
    assert c.error(pair) < 0.1
    assert torch.allclose(pair.get_model_parameters()["m"][0], torch.from_numpy(c.momentum))
    assert c.misfit(pair) < 0.15


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("method", ["likelihood", "mean"])
def test_mermaids_optimizers_get_there_from_a_cold_start(method, optimizer):
    c = case()
    cold = c.settings("sepda_moment", estimation={"method": method, "warm_start": False})
    cold.ext["model"]["registration_model"]["noise"]["amplitudes"] = 0.012
    pair = c.run(cold, optimizer_name=optimizer, nr_of_iterations=150)
    fit = sepda.estimate(c.template, c.images, c.noise, c.momentum, method=method, loss="ssd")
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.03)
    assert pair.get_history()["amplitudes"][0] != pytest.approx(fit.noise.amplitudes, rel=0.05)


def test_the_image_is_that_of_the_final_amplitudes():
    c = case()
    params = c.settings("sepda_moment", estimation={"warm_start": False})
    params.ext["model"]["registration_model"]["noise"]["amplitudes"] = (1.08 * c.noise.amplitudes).tolist()
    pair = c.run(params, nr_of_iterations=30)
    expected = sepda.moments(c.template, sepda.fitted_noise(pair), c.momentum).mean
    assert pair.get_warped_image()[0, 0].detach().numpy() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(("optimizer", "multi_scale"), [("lbfgs_ls", False), ("adam", True), ("sgd", False)])
@pytest.mark.parametrize("model", MODELS)
def test_one_mean_image_gives_the_amplitudes(model, optimizer, multi_scale):
    c = case()
    params = c.settings(model, sampling={"count": 8}, forward_model={"number_of_time_steps": 6})
    pair = c.run(params, mean_image(model, c, c.noise), optimizer_name=optimizer, use_multi_scale=multi_scale)
    assert c.error(pair) < 0.01


@pytest.mark.parametrize("model", MODELS)
def test_the_momentum_is_fitted_too_unless_frozen(model):
    c = case()
    params = c.settings(model, frozen=False, sampling={"count": 8}, forward_model={"number_of_time_steps": 6})
    pair = c.run(params, mean_image(model, c, c.noise), known=False)
    smooth, true = pair.get_opt().get_optimizer().model.smoother.smooth, torch.from_numpy(c.momentum)[None]
    assert c.error(pair) < 0.05
    assert smooth(pair.get_model_parameters()["m"].detach() - true).norm() < 0.1 * smooth(true).norm()


@pytest.mark.parametrize("model", MODELS)
def test_volumes(model):
    c = case(SOLID)
    params = c.settings(model, sampling={"count": 2}, forward_model={"number_of_time_steps": 4})
    params.ext["optimizer"] = {"multi_scale": {"scale_factors": [1.0, 0.5], "scale_iterations": [3, 3]}}
    is_cohort = model == "sepda_moment"
    pair = c.run(params, None if is_cohort else mean_image(model, c, c.noise), use_multi_scale=True)
    assert c.error(pair) < (0.12 if is_cohort else 0.02)


def test_scales_hand_on_their_parameters_without_a_warm_start():
    c = case()
    params = c.settings("sepda_moment", frozen=False, estimation={"warm_start": False})
    params.ext["optimizer"] = {"multi_scale": {"scale_factors": [1.0, 0.5], "scale_iterations": [1, 10]}}
    pair = c.run(params, c.mean, known=False, use_multi_scale=True, optimizer_name="lbfgs_ls")
    assert c.misfit(pair) < 0.2


@pytest.mark.parametrize("measure", ["ssd", "ncc", "lncc"])
def test_the_named_similarity_measure_is_the_one_matched(measure):
    from mermaid.similarity_measure_factory import SimilarityMeasureFactory

    c = case()
    target = mean_image("sepda_moment", c, c.noise) * 1.2 + 0.1
    params = c.settings("sepda_moment", similarity_measure={"type": measure})

    pair = c.run(params, target)
    named = SimilarityMeasureFactory(c.spacing).create_similarity_measure(params["model"]["registration_model"])
    value = named.compute_similarity_multiNC(pair.get_warped_image().double(), torch.from_numpy(target)[None].double())
    assert pair.get_energy()[1] == pytest.approx(value.item(), rel=1e-3, abs=1e-4)
    assert (c.error(pair) < 0.01) == (measure != "ssd")


def test_a_local_correlation_is_not_lost_in_rounding():
    c = case()
    target = mean_image("sepda_moment", c, c.noise) * 1.2 + 0.1
    for gain in np.float32(1 + 2e-7 * np.arange(1, 8)):
        assert c.error(c.run(c.settings("sepda_moment", similarity_measure={"type": "lncc"}), gain * target)) < 0.003


def test_spacing_need_not_be_normalised():
    c, scale = case(), 70.0
    smoother = {"multi_gaussian_stds": [scale * s for s in (0.05, 0.1, 0.15, 0.2, 0.25)]}
    params = c.settings("sepda_moment", forward_model={"smoother": smoother})
    pair = register(c.template[None], c.images, c.spacing * scale, params, c.momentum * scale)
    fit = sepda.estimate(c.template, c.images, c.noise, c.momentum, c.spacing * scale)
    assert sepda.noise_fit(pair).displacement_sd == pytest.approx(fit.displacement_sd, rel=0.01, abs=1e-3)
    assert c.misfit(pair) < 0.15


def test_a_target_that_noise_cannot_explain_stops_at_a_bound_with_a_warning():
    c = case()
    with pytest.warns(UserWarning, match="upper bound"):
        pair = c.run(c.settings("sepda_moment"), c.template[None, ::-1].copy())
    assert sepda.fitted_noise(pair).amplitudes.max() == pytest.approx(0.35 * c.noise.width, rel=0.01)


def test_divergence_raises_and_leaves_no_result():
    from mermaid.simple_interface import RegisterImagePair

    c, pair = case(), RegisterImagePair()
    params = c.settings("sepda_moment_image", frozen=False, estimation={"warm_start": False})
    options = {"optimizer_name": "sgd", "learning_rate": 1e38, "visualize_step": None}
    with pytest.raises(sepda.ConvergenceError):
        pair.register_images(c.template[None, None], c.mean[None], c.spacing, params=params, **options)
    with pytest.raises(sepda.InputError, match="not a finished"):
        sepda.fitted_noise(pair)


@pytest.mark.parametrize(
    ("model", "change", "estimation", "message"),
    [
        ("sepda_moment", lambda x: x[:, 1:], {}, "the target has shape"),
        ("sepda_moment", lambda x: x[:2], {}, "Too few images"),
        ("sepda_moment", lambda x: x * np.nan, {}, "NaN"),
        ("sepda_moment_image", lambda x: x * np.nan, {}, "NaN"),
        ("sepda_stochastic", lambda x: x[:1] * 0, {}, "constant"),
        ("sepda_stochastic", np.copy, {"method": "likelihood"}, "estimation.method: .* are mean"),
        ("sepda_moment", np.copy, {"intervals": [1, 2]}, "estimation.intervals: there are 2 for 8"),
        ("sepda_moment", lambda x: x[:1], {"learn": ["width"]}, "estimation.learn: .* several targets"),
        ("sepda_moment", np.copy, {"mask": "absent.npy"}, "estimation.mask: absent.npy"),
    ],
)
def test_bad_input_is_named(model, change, estimation, message):
    c = case()
    with pytest.raises(sepda.InputError, match=message):
        c.run(c.settings(model, estimation=estimation), change(c.images[:8]))
