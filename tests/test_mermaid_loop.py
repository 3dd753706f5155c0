"""The energy that mermaid's optimizers minimise for a cohort, and the cohorts that they take."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import ndimage

import mermaid_sepda as sepda
from benchmarks.cases import Scene, relative_error
from benchmarks.mermaid_loop import HASTY, errors
from mermaid_sepda.geometry.grid import Grid
from tests.mermaid_cases import SOLID, case, register, saved, settings
from tests.phantoms import corners, independent_cohort, phantom, swirl

COLD = {"warm_start": False}


@cache
def drifting():
    """A drift of several voxels, from which a match of the finest images alone ends in a wrong minimum."""
    shape = (56, 52)
    scene, noise = Scene(phantom(shape), swirl(shape, 0.4)), corners(Grid(shape))
    images = independent_cohort(scene.template, noise, scene.momentum, 40)[0]
    fit = sepda.estimate(scene.template, images, noise)
    return scene, noise, images, np.array(errors(scene, noise, fit.noise.amplitudes, fit.momentum))


def run_drifting(optimizer, estimation=COLD, **options):
    scene, noise, images, best = drifting()
    params = settings(
        "sepda_moment", optimizer, noise={"centres": noise.centres, "width": noise.width}, estimation=estimation
    )
    pair = register(scene.template[None], images, np.array(Grid(scene.template.shape).step), params, **options)
    momentum = pair.get_model_parameters()["m"].detach()[0].numpy()
    return pair, errors(scene, noise, sepda.fitted_noise(pair).amplitudes, momentum) / best


@pytest.mark.parametrize(
    ("optimizer", "multi_scale"),
    [({"single_scale": {"nr_of_iterations": 50}}, False), ({}, True), (HASTY, False),
     ({"name": "adam", "single_scale": {"nr_of_iterations": 150}}, False)],
    ids=["lbfgs_ls", "multi-scale", "sgd", "adam"],
)  # fmt: skip
def test_a_cold_start_finds_the_amplitudes_and_the_drift(optimizer, multi_scale):
    assert run_drifting(optimizer, use_multi_scale=multi_scale)[1].max() < 1.2


def test_a_cold_start_knows_neither_until_it_iterates():
    pair, ratios = run_drifting({}, nr_of_iterations=0)
    assert not pair.get_model_parameters()["m"].any() and ratios.min() > 2


def test_the_energy_sees_the_momentum_through_the_images():
    """Sliding along a ridge costs next to nothing, where a spring would resist it as it does a move across."""
    x = np.linspace(0, 1, 32)[:, None] + np.zeros(32)
    ridges = np.float32(np.sin(16 * x) + np.cos(7 * x))
    images = sepda.simulate(ridges, noise := sepda.GaussianNoise([[0.5, 0.5]], 0.25, 0.01), count=12, seed=0).images
    fit = sepda.estimate(ridges, images, noise, pose="none")
    across, along = (fit.drift_objective(torch.from_numpy(fit.momentum) + 0.01 * x.view(2, 1, 1)) for x in torch.eye(2))
    assert across > 50 * along.abs()


@pytest.mark.parametrize("optimizer", [HASTY, HASTY | {"name": "adam"}, HASTY | {"name": "lbfgs_ls"}])
def test_a_converged_run_stops_at_once(optimizer):
    """It is held against its own start: under another spacing, rounding ends the drift's registration elsewhere."""
    pair = run_drifting(optimizer, {})[0]
    fit, momentum = sepda.noise_fit(pair), pair.get_model_parameters()["m"].detach()[0].numpy()
    assert len(pair.get_history()["energy"]) == 1 and momentum == pytest.approx(fit.momentum, abs=1e-5)
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=1e-5)


def test_a_warm_start_that_has_not_converged_goes_on():
    """The start is found for squared differences, which a local correlation does not share."""
    c = case()
    pair = c.run(
        c.settings(
            "sepda_moment", optimizer={"single_scale": {"nr_of_iterations": 100}}, similarity_measure={"type": "lncc"}
        ),
        c.mean,
    )
    energies = pair.get_history()["energy"]
    assert 1 < len(energies) < 100 and energies[-1] < energies[0]


def test_a_cold_start_in_a_volume():
    c = case(SOLID)
    pair = c.run(c.settings("sepda_moment", frozen=False, estimation=COLD), c.images[:16], False, nr_of_iterations=30)
    fit, scene = sepda.noise_fit(pair), Scene(c.template, c.momentum)
    found = errors(
        scene, c.noise, sepda.fitted_noise(pair).amplitudes, pair.get_model_parameters()["m"].detach()[0].numpy()
    )
    assert (np.array(found) < 1.2 * np.array(errors(scene, c.noise, fit.noise.amplitudes, fit.momentum))).all()


def test_a_cold_start_between_visits():
    c, times = case(), [0.5, 1.0, 1.5] * 4
    visits = enumerate(zip(c.images, times, strict=False))
    later = np.concatenate([sepda.simulate(x, c.noise, c.momentum, seed=i, time=t).images for i, (x, t) in visits])
    params = c.settings("sepda_moment", frozen=False, estimation=COLD | {"intervals": times})
    pair = register(c.images[:12], later, c.spacing, params, nr_of_iterations=40)
    fit, momentum = sepda.noise_fit(pair), pair.get_model_parameters()["m"].detach()[0].numpy()
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.03)
    assert errors(Scene(c.template, fit.momentum), c.noise, 0.0, momentum)[1] < 0.05


def test_batches_carry_a_cold_start_on(tmp_path, monkeypatch):
    from mermaid.simple_interface import RegisterImagePair

    monkeypatch.chdir(tmp_path)
    c, pair = case(), RegisterImagePair()
    source, *targets = saved(tmp_path, [c.template, *c.images[:8]])
    batches = {"batch_settings": {"nr_of_epochs": 2, "batch_size": 4}, "single_scale": {"nr_of_iterations": 25}}
    params = c.settings("sepda_moment", False, batches, estimation=COLD)
    pair.register_images_from_files(
        [source] * 8, targets, None, params=params, use_batch_optimization=True, visualize_step=None
    )
    fit, momentum = sepda.noise_fit(pair), pair.get_model_parameters()["shared_parameters"]["m"][0].numpy()
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.05)
    assert errors(Scene(c.template, fit.momentum), c.noise, 0.0, momentum)[1] < 0.05


def test_a_spacing_with_negative_strides_serves_everywhere():
    c = case()
    spacing = c.spacing[::-1].copy()[::-1]
    assert spacing.strides[0] < 0 and Grid(c.grid.shape, spacing) == Grid(c.grid.shape, c.spacing)
    for params, targets in (
        (c.settings("sepda_moment"), c.images[:20]),
        (c.settings("sepda_moment", estimation=COLD), c.mean),
    ):
        assert c.error(register(c.template[None], targets, spacing, params, c.momentum, use_multi_scale=True)) < 0.3


def untidy():
    """Twelve scans of a head. Then a scan that stops short, a padded one, a copy, a mask and another contrast."""
    x, y = np.indices((40, 40)) / 39
    shading = 0.5 * np.exp(-((x - 0.3) ** 2 + (y - 0.4) ** 2) / 0.02) + 0.6 * y * x + 0.5
    head = np.float32(phantom((40, 40), radius=0.38) * shading * 1600 - 1000)
    noise = corners(Grid(head.shape))
    clean = sepda.simulate(head, noise, count=14, seed=0).images
    short, padded = clean[12].copy(), clean[13].copy()
    short[26:], padded[:3], padded[-3:] = np.nan, -3024, -3024
    strays = [np.float32(clean[0] > -900), np.where(clean[1] > -900, -800 - clean[1], clean[1])]
    return head, noise, clean, np.stack([*clean[:12], short, padded, clean[2], *strays])


@pytest.mark.parametrize("method", ["likelihood", "mean"])
def test_an_untidy_cohort_gives_what_estimate_does_and_names_what_is_left_out(method):
    head, noise, clean, images = untidy()
    head[:2, :2] = np.nan
    section = {"centres": noise.centres, "width": noise.width}
    params = settings("sepda_moment", noise=section, momentum={"freeze": True}, estimation={"method": method})
    with pytest.warns(UserWarning, match=r"3 of 17 .*targets\[14\]: it is a copy of targets\[2\].*\[15\].*\[16\]"):
        pair = register(head[None], images, np.full(2, 1 / 39), params)
    fit = sepda.estimate(head, images, noise, np.zeros((2, 40, 40)), method=method, loss="ssd")
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.02)
    assert relative_error(pair.get_warped_image()[0, 0].detach().numpy(), clean.mean(0)) < 0.03
    assert np.isfinite(pair.get_energy()).all()


def test_files_that_are_padded_survive_mermaids_normalisation(tmp_path, monkeypatch):
    from mermaid.simple_interface import RegisterImagePair

    monkeypatch.chdir(tmp_path)
    (head, noise, _, images), pair = untidy(), RegisterImagePair()
    source, *targets = saved(tmp_path, [head, *images[:16]])
    section, batches = {"centres": noise.centres, "width": noise.width}, {"batch_settings": {"batch_size": 8}}
    params = settings("sepda_moment", batches, noise=section, momentum={"freeze": True})
    with pytest.warns(UserWarning, match=r"2 of 16 .*15\.nrrd: it is a copy of .*3\.nrrd"):
        pair.register_images_from_files(
            [source] * 16, targets, None, params=params, use_batch_optimization=True, visualize_step=None
        )
    fit = sepda.estimate(head, images[:16], noise, np.zeros((2, 40, 40)))
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.02)


def test_the_pose_is_kept_out_unless_the_settings_say_otherwise():
    head, noise, clean, _ = untidy()
    shifts = np.random.default_rng(0).normal(0, 1.5, (len(clean), 2))
    images = np.stack([ndimage.shift(x, shift, mode="nearest") for x, shift in zip(clean, shifts, strict=True)])
    sizes = {}
    for pose in (None, "none"):
        params = settings(
            "sepda_moment",
            noise={"centres": noise.centres, "width": noise.width},
            momentum={"freeze": True},
            estimation={"pose": pose},
        )
        amplitudes = sepda.fitted_noise(register(head[None], images, np.full(2, 1 / 39), params)).amplitudes
        sizes[pose] = np.linalg.norm(amplitudes) / np.linalg.norm(noise.amplitudes)
    assert sizes[None] == pytest.approx(1, abs=0.25) and sizes["none"] > 1.8


def test_weight_clipping_is_refused():
    with pytest.raises(sepda.InputError, match=r"optimizer\.weight_clipping_type"):
        case().run(case().settings("sepda_moment", optimizer={"weight_clipping_type": "l2"}))
