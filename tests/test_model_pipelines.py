"""The noise models in mermaid's other ways of working: low-level optimizers, files, batches and the examples."""

import json
import re
from pathlib import Path

import matplotlib
import nibabel
import numpy as np
import pytest
import torch

import mermaid_sepda as sepda
from benchmarks.cases import relative_error
from tests.mermaid_cases import case, network, register, saved, settings


def tensors(c, targets):
    return torch.from_numpy(c.template)[None, None], torch.from_numpy(targets)[:, None]


def sd_correlation(pair, c):
    true = sepda.moments(c.template, c.noise).displacement_covariance[..., 0, 0]
    fitted = sepda.moments(c.template, sepda.fitted_noise(pair)).displacement_covariance[..., 0, 0]
    return np.corrcoef(np.sqrt(true).ravel(), np.sqrt(fitted).ravel())[0, 1]


@pytest.mark.parametrize("model", ["sepda_moment", "sepda_moment_image", "sepda_stochastic"])
def test_a_file_with_only_the_type_converges(model, tmp_path):
    matplotlib.use("Agg")
    c, file = case(), tmp_path / "settings.json"
    file.write_text(json.dumps({"model": {"registration_model": {"type": model}}}))
    pair = register(c.template[None], c.images[:60], c.spacing, file, visualize_step=100)
    assert c.misfit(pair, c.images[:60].mean(0)) < 0.3
    assert sd_correlation(pair, c) > (0.9 if model == "sepda_moment" else 0.5)


def test_a_script_written_for_low_resolution_maps_needs_only_the_new_type():
    from mermaid.multiscale_optimizer import SimpleMultiScaleRegistration, SimpleSingleScaleRegistration

    c = case()
    for kind in (SimpleSingleScaleRegistration, SimpleMultiScaleRegistration):
        params = c.settings("sepda_moment", frozen=False)
        params["model"]["deformation"]["map_low_res_factor"] = 0.5
        run = kind(*tensors(c, c.images), c.spacing, np.array([1, 1, *c.grid.shape]), params)
        run.get_optimizer().set_visualization(False)
        run.register()
        assert c.error(run) < 0.1


def test_the_low_level_optimizer_takes_a_torch_optimizer_and_new_parameters():
    from mermaid.multiscale_optimizer import SingleScaleRegistrationOptimizer

    c = case()
    run = SingleScaleRegistrationOptimizer(np.array([1, 1, *c.grid.shape]), c.spacing, False, 1, c.settings("other"))
    run.set_model("sepda_moment")
    run.set_optimizer(torch.optim.Rprop)
    run.set_visualization(False)
    run.register(*tensors(c, c.mean))
    without_drift = run.get_energy()[1]
    run.set_model_parameters({"m": torch.from_numpy(c.momentum)[None]})
    run.optimize()
    assert c.error(run) < 0.1 and run.get_energy()[1] < 0.05 * without_drift
    assert list(run.get_shared_model_parameters()) == ["noise"]
    with pytest.raises(sepda.InputError, match=r'"momentum". The valid ones are .*\bm\b'):
        run.set_model_parameters({"momentum": torch.zeros(1)})
    with pytest.raises(sepda.InputError, match="momentum has shape"):
        run.set_model_parameters({"m": torch.zeros(1, 2, 8, 8)})


def test_a_momentum_written_and_frozen_in_place_is_known():
    from mermaid.multiscale_optimizer import SingleScaleRegistrationOptimizer

    c, momentum = case(), torch.from_numpy(case().momentum)[None]
    params = c.settings("sepda_moment", frozen=False)
    run = SingleScaleRegistrationOptimizer(np.array([1, 1, *c.grid.shape]), c.spacing, False, 1, params)
    run.set_model("sepda_moment")
    run.set_visualization(False)
    run.model.m.requires_grad_(False).copy_(momentum)
    run.register(*tensors(c, c.images))
    assert c.error(run) < 0.1 and torch.allclose(run.model.m, momentum)


def test_the_network_and_its_loss_work_by_hand():
    c = case()
    net, loss = network(c.settings("sepda_moment"), c.grid.shape, c.spacing)
    net.set_registration_parameters({"m": torch.from_numpy(c.momentum)}, net.sz, net.spacing)
    optimizer, (source, targets) = torch.optim.Adam(net.parameters(), lr=0.1), tensors(c, c.images)
    for _ in range(40):
        optimizer.zero_grad()
        loss(net(source), source, targets, net.get_variables_to_transfer_to_loss_function())[0].backward()
        optimizer.step()
    assert relative_error(net.amplitudes.detach().numpy(), c.noise.amplitudes) < 0.1


def test_given_parameters_last_for_a_second_run():
    c = case()
    pair = c.run(c.settings("sepda_moment"), c.mean)
    first = sepda.fitted_noise(pair).amplitudes
    pair.register_images(*tensors(c, c.mean), c.spacing, params=c.settings("sepda_moment"), visualize_step=None)
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(first)


def test_a_result_can_start_another_run():
    from mermaid.simple_interface import RegisterImagePair

    c = case()
    first = c.run(c.settings("sepda_moment", frozen=False), c.images[:40], known=False)
    second = RegisterImagePair()
    second.set_model_parameters(first.get_model_parameters())
    params = c.settings("sepda_stochastic", estimation={"warm_start": False})
    second.register_images(*tensors(c, c.mean), c.spacing, params=params, nr_of_iterations=0, visualize_step=None)
    assert sepda.fitted_noise(second).amplitudes == pytest.approx(sepda.fitted_noise(first).amplitudes)
    assert torch.allclose(second.get_model_parameters()["m"], first.get_model_parameters()["m"])


def test_files_with_a_momentum_file_and_a_mask(tmp_path):
    from mermaid.simple_interface import RegisterImagePair

    c, pair = case(), RegisterImagePair()
    mask, spoilt = np.ones_like(c.template), c.mean[0].copy()
    mask[:8, -8:], spoilt[:8, -8:] = 0, 0.5
    source, target, mask_file = saved(tmp_path, [c.template, spoilt, mask])
    np.save(tmp_path / "m.npy", c.momentum)
    momentum = {"file": str(tmp_path / "m.npy"), "freeze": True}
    params = c.settings("sepda_moment", momentum=momentum, estimation={"mask": mask_file})
    pair.normalize_intensity = False
    pair.register_images_from_files(
        source, target, "sepda_moment", params=params, visualize_step=None, use_multi_scale=True
    )
    unspoilt = sepda.fitted_noise(c.run(c.settings("sepda_moment"), c.mean))
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(unspoilt.amplitudes, rel=0.02)


def test_a_mask_may_be_nan_outside_as_in_the_commands(tmp_path):
    c = case()
    mask, spoilt = np.ones_like(c.template), c.mean.copy()
    mask[:8, -8:], spoilt[:, :8, -8:] = np.nan, 0.5
    nibabel.Nifti1Image(mask.T, np.eye(4)).to_filename(tmp_path / "mask.nii")
    masked = c.run(c.settings("sepda_moment", estimation={"mask": str(tmp_path / "mask.nii")}), spoilt)
    whole = c.run(c.settings("sepda_moment"), c.mean)
    assert sepda.fitted_noise(masked).amplitudes == pytest.approx(sepda.fitted_noise(whole).amplitudes, rel=0.02)


def test_batches_share_the_noise_of_the_whole_cohort(tmp_path, monkeypatch):
    from mermaid.simple_interface import RegisterImagePair

    monkeypatch.chdir(tmp_path)
    c = case()
    source, *targets = saved(tmp_path, [c.template, *c.images[:20]])
    options = {"use_batch_optimization": True, "visualize_step": None}
    first = RegisterImagePair()
    first.register_images_from_files(
        [source] * 20, targets, None, params=sepda.example_settings("sepda_moment_batch"), **options
    )
    assert sd_correlation(first, c) > 0.8

    # The second run finds the first one's parameters on disk, which must not leak into it.
    second, params = RegisterImagePair(), c.settings("sepda_moment", frozen=False)
    params.ext |= {
        "data_loader": {"intensity_normalize": False},
        "optimizer": {"batch_settings": {"nr_of_epochs": 2, "batch_size": 5}},
    }
    second.register_images_from_files([source] * 20, targets, None, params=params, **options)
    fit = sepda.estimate(c.template, c.images[:20], c.noise)
    assert sepda.fitted_noise(second).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.01)
    assert set(second.get_model_parameters()["shared_parameters"]) == {"m", "noise", "noise_unit"}


def test_consensus_mode_shares_it_too(tmp_path):
    c = case()
    params = settings("sepda_moment", {"consensus_settings": {"batch_size": 10, "nr_of_epochs": 2}})
    sources, options = (
        c.template[None].repeat(20, 0),
        {"use_consensus_optimization": True, "checkpoint_dir": str(tmp_path)},
    )
    pair = register(sources, c.images[:20], c.spacing, params, **options)
    fit = sepda.estimate(c.template, c.images[:20])
    assert relative_error(sepda.fitted_noise(pair).amplitudes, fit.noise.amplitudes) < 0.02


def test_a_source_for_each_target_is_longitudinal():
    c, intervals = case(), [0.5, 1.0, 1.5] * 8
    baselines = c.images[:24]
    visits = enumerate(zip(baselines, intervals, strict=True))
    later = np.concatenate([sepda.simulate(x, c.noise, seed=i, time=t).images for i, (x, t) in visits])
    pair = register(baselines, later, c.spacing, c.settings("sepda_moment", estimation={"intervals": intervals}))
    fit = sepda.estimate(baselines, later, c.noise, 0 * c.momentum, intervals=intervals)
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.01)
    assert pair.get_warped_image().shape == (24, 1, *c.grid.shape)


def test_the_options_of_estimate_are_passed_on():
    c = case()
    options = {"template": "estimate", "anisotropic": True, "learn": ["width"]}
    pair = c.run(c.settings("sepda_moment", frozen=False, estimation=options), c.images[:40], known=False)
    fit = sepda.estimate(None, c.images[:40], c.noise, anisotropic=True, learn="width")
    assert sepda.fitted_noise(pair).amplitudes == pytest.approx(fit.noise.amplitudes, rel=0.02)
    assert sepda.fitted_noise(pair).width == pytest.approx(fit.noise.width, rel=0.02)


@pytest.mark.parametrize(
    ("name", "least"), [("sepda_moment", 0.9), ("sepda_moment_mean", 0.7), ("sepda_moment_image", 0.3)]
)
def test_the_fitting_examples_run(name, least):
    c = case()
    pair = c.run(sepda.example_settings(name), c.images[:80], known=name == "sepda_moment_image")
    assert sd_correlation(pair, c) > least


def test_the_drawing_example_runs():
    c = case()
    pair = c.run(sepda.example_settings("sepda_stochastic"), c.template[None], known=False)
    noise = sepda.fitted_noise(pair)
    assert noise.amplitudes == pytest.approx(0.012)
    assert np.allclose(
        pair.get_warped_image().detach()[:, 0], sepda.simulate(c.template, noise, count=8, seed=0).images, atol=1e-4
    )


def test_the_examples_in_the_manual_run():
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/mermaid.md").read_text(), re.S):
        exec(block, scope)
    assert sepda.fitted_noise(scope["pair"]).amplitudes == pytest.approx(0.015, rel=0.2)
