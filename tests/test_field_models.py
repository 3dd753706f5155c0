"""Vector fields, sums and learned noise in the settings and in the three noise models."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import mermaid_sepda as sepda
from benchmarks.cases import fields, relative_error
from mermaid_sepda.dynamics import response
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.blur import blur_jacobian
from mermaid_sepda.plugin.settings import NoiseSettings, Settings
from tests.mermaid_cases import FLAT, SOLID, case, drawn, mean_image, register, saved, settings

MODELS = ("sepda_moment", "sepda_moment_image", "sepda_stochastic")
SMALL = {"sampling": {"count": 2}, "forward_model": {"number_of_time_steps": 3}, "momentum": {"freeze": True}}


def summed(shape, folder):
    """Two vector fields in a file and a Gaussian profile: the truth, and its section without amplitudes."""
    grid, rough = Grid(shape), np.random.default_rng(3).normal(size=(2, len(shape), *shape))
    smooth = gaussian_filter(rough, (0, 0, *[shape[0] / 6] * grid.dim))
    np.save(folder / "fields.npy", smooth := np.float32(smooth * 0.6 * grid.step[0] / abs(smooth).max()))
    bump = {"centres": [[0.3] * grid.dim], "width": 0.2}
    truth = sepda.FieldNoise(smooth, [1.4, 0.8]) + sepda.GaussianNoise(**bump, amplitudes=[0.6 * grid.step[0]])
    return truth, {"terms": [{"file": str(folder / "fields.npy")}, bump]}


def worst_error(pair, truth):
    return abs(sepda.fitted_noise(pair).amplitudes / truth.amplitudes - 1).max()


def written(file, grid):
    return Settings.parse(json.loads(file.read_text())["model"]["registration_model"]).noise.build(grid)


@pytest.mark.parametrize("shape", [FLAT, SOLID])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_fits_a_sum_to_its_mean_image_and_writes_it_out(model, shape, tmp_path):
    c, (truth, section), out = case(shape), summed(shape, tmp_path), tmp_path / "out.json"
    params, target = settings(model, noise=section, **SMALL), mean_image(model, c, truth, **SMALL)
    pair = c.run(params, target, use_multi_scale=True, json_config_out_filename=str(out))
    assert worst_error(pair, truth) < 0.03
    (tmp_path / "fields.npy").unlink()
    torch.testing.assert_close(fields(written(out, c.grid), c.grid), fields(sepda.fitted_noise(pair), c.grid))


@pytest.mark.parametrize("model", MODELS)
def test_coarse_scales_take_fields_from_a_cold_start(model, tmp_path):
    c, (truth, section) = case(), summed(FLAT, tmp_path)
    scales = {"multi_scale": {"scale_factors": [1.0, 0.6], "scale_iterations": [8, 2]}}
    params = settings(
        model, scales, noise=section, estimation={"warm_start": False}, **SMALL | {"sampling": {"count": 16}}
    )
    pair = c.run(params, mean_image(model, c, truth, **SMALL), use_multi_scale=True)
    assert pair.get_history()["scale_factor"] == [0.6, 1.0] and worst_error(pair, truth) < 0.1


def test_batches_find_the_likelihood_of_a_sum_from_a_cold_start(tmp_path, monkeypatch):
    from mermaid.simple_interface import RegisterImagePair

    monkeypatch.chdir(tmp_path)
    c, (truth, section), pair = case(), summed(FLAT, tmp_path), RegisterImagePair()
    source, *targets = saved(tmp_path, [c.template, *drawn(c.template, truth, 0 * c.momentum, 30)])
    batches = {"batch_settings": {"batch_size": 15}, "single_scale": {"nr_of_iterations": 30}}
    params = settings("sepda_moment", batches, noise=section, estimation={"warm_start": False}, **SMALL)
    pair.register_images_from_files(
        [source] * 30, targets, None, params=params, use_batch_optimization=True, visualize_step=None
    )
    assert worst_error(pair, sepda.noise_fit(pair).noise) < 0.03 and worst_error(pair, truth) < 0.35


@cache
def varied():
    """A cohort with modes of falling size."""
    c = case()
    return drawn(c.template, sepda.SinusoidalNoise(3, 0.012 / np.arange(1, 10)), c.momentum, 20)


@cache
def learned():
    return sepda.estimate(case().template, varied())


def test_learned_noise_is_shown_without_a_response_for_each_field_and_loads_again(tmp_path, monkeypatch):
    c, fit, out = case(), learned(), tmp_path / "out.json"
    expected = sepda.moments(c.template, fit.noise, fit.momentum).mean
    with monkeypatch.context() as patch:
        patch.setattr(response, "MAX_NODE_STEPS", 10 * c.template.size)
        with pytest.raises(sepda.InputError, match=f"{len(fit.noise.fields)} noise fields .* past the limit"):
            sepda.moments(c.template, fit.noise, fit.momentum)
        params = settings("sepda_moment", estimation={"anisotropic": True})
        pair = c.run(params, varied(), False, json_config_out_filename=str(out))
    assert c.misfit(pair, expected) < 0.05
    assert isinstance(sepda.noise_fit(pair).displacement_sd, np.ndarray)
    assert written(out, c.grid).amplitudes == pytest.approx(fit.noise.amplitudes, rel=1e-2)
    assert sepda.fitted_noise(c.run(out, varied(), False)).amplitudes == pytest.approx(written(out, c.grid).amplitudes)


def test_the_amplitudes_of_learned_fields_are_parameters_of_the_optimizer():
    c, params = case(), settings("sepda_moment", estimation={"warm_start": False})
    pair = c.run(params, varied(), False, nr_of_iterations=80)
    history = pair.get_history()["amplitudes"]
    assert relative_error(history[0], learned().noise.amplitudes) > 0.3
    assert relative_error(sepda.fitted_noise(pair).amplitudes, learned().noise.amplitudes) < 0.02


def test_a_saved_fit_is_drawn_from_and_stays_on_its_grid(tmp_path):
    c = case()
    learned().save(tmp_path)
    params = settings("sepda_stochastic", noise={"folder": str(tmp_path)}, estimation={"warm_start": False}, **SMALL)
    pair = c.run(params, c.mean, nr_of_iterations=0)
    expected = sepda.simulate(c.template, learned().noise, c.momentum, count=2, seed=0).images
    assert np.allclose(pair.get_warped_image().detach()[:, 0], expected, atol=1e-4)
    with pytest.raises(sepda.InputError, match=r"noise\.folder: .*shape \(36, 32\).*have shape \(32, 36\)"):
        register(c.template.T[None], c.mean.mT.copy(), c.spacing, params)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"file": "absent.npy"}, "noise.file: absent.npy"),
        ({"file": "fields.npy", "width": 0.1}, '"width" does not apply to type "fields"'),
        ({"file": "fields.npy"}, r"noise: fields.npy: .* \(36, 32\), not \(16, 16\)"),
        ({"file": "other.npz"}, 'other.npz: "modes" is not a key of type "fields"'),
        ({"type": "fields"}, 'needs "fields", here or in a "file"'),
        ({"type": "gaussian", "terms": [{}]}, '"terms" does not apply to type "gaussian"'),
        ({"terms": []}, "noise.terms: List should have at least 1 item"),
        ({"terms": [{}, {"widht": 1}]}, r'noise\.terms\[1\]: unknown key "widht"'),
        ({"terms": [{}, {"order": 2, "type": "sinusoidal", "amplitudes": [1, 2]}]}, r"terms\[1\]: amplitudes has"),
        ({"folder": "."}, "noise.folder: . has no model.npz"),
    ],
)
def test_a_mistake_is_named(section, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summed(FLAT, tmp_path)
    np.savez("other.npz", modes=np.ones(3))
    with pytest.raises(sepda.InputError, match=message):
        Settings.parse({"noise": section}).noise.build(Grid((16, 16)))


@st.composite
def sums(draw):
    """A grid, and any sum of the package's families on it."""
    rng, grid = np.random.default_rng(draw(st.integers(0, 99))), Grid(draw(st.sampled_from([(9, 7), (6, 5, 7)])))
    axes = draw(st.sampled_from([(), (grid.dim,)]))
    terms = [
        sepda.GaussianNoise(rng.random((2, grid.dim)), 0.3, rng.random((2, *axes))),
        sepda.FieldNoise(rng.normal(size=(3, grid.dim, *grid.shape)), rng.random(3)),
        sepda.SinusoidalNoise(2, rng.random(2**grid.dim)),
    ]
    first, *others = draw(st.lists(st.sampled_from(terms), min_size=1, max_size=3))
    return grid, sum(others, first)


@given(sums())
def test_a_description_builds_the_same_sum(drawn):
    grid, noise = drawn
    again = NoiseSettings.parse(json.loads(NoiseSettings.describing(noise).model_dump_json()), "noise").build(grid)
    torch.testing.assert_close(fields(again, grid), fields(noise, grid))


@given(sums())
def test_the_blurs_and_the_published_equations_are_the_sum_over_fields(drawn):
    from mermaid_sepda.dynamics.pixel_moments import PixelMoments
    from mermaid_sepda.dynamics.transport import advection, coadjoint

    grid, noise = drawn
    state = torch.from_numpy(np.random.default_rng(0).normal(size=(1, grid.dim + 1, *grid.shape))).split(
        [grid.dim, 1], 1
    )
    equations, sigma = PixelMoments(noise, grid, torch.zeros_like, state[1]), fields(noise, grid).double()
    for rate, act, field in zip(equations(torch.zeros(()), state), (coadjoint, advection), state, strict=True):
        expected = act(sigma, act(sigma, field, equations.derivatives), equations.derivatives).sum(0) / 2
        assert (rate[0] - expected).norm() < 1e-5 * expected.norm()
    blurred = torch.from_numpy(noise.amplitudes).flatten().square() @ blur_jacobian(state[1][0, 0], noise, grid)
    assert (blurred - expected.flatten()).norm() < 1e-5 * expected.norm()
