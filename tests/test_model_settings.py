import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.settings import NoiseSettings, Settings
from mermaid_sepda.plugin.smoothers import create_smoother, kernel_from_settings, kernel_of
from tests.mermaid_cases import case, register, settings


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"nosie": {"type": "bspline"}}, 'unknown key "nosie". Did you mean "noise"'),
        ({"amplitudes": 0.1}, 'Did you mean "noise.amplitudes"'),
        ({"noise": {"widht": 0.1}}, 'noise: unknown key "widht". Did you mean "width".* lattice, pitch'),
        ({"noise": {"type": "gauss"}}, 'noise.type: .*"gauss". Did you mean "gaussian".* bspline, sinusoidal'),
        ({"noise": "gaussian"}, "noise: must be an object"),
        ({"noise": {"width": 0}}, "noise.width: must be greater than 0"),
        ({"noise": {"amplitudes": [0.1, float("nan")]}}, "noise.amplitudes: must be a finite number"),
        ({"noise": {"amplitudes": [0.1, 0.2]}}, "noise: amplitudes has shape"),
        ({"noise": {"centres": [[0.5, 0.5], [0.5]]}}, "noise.centres: every row"),
        ({"noise": {"centres": [[0.5, 0.5, 0.5]]}}, "noise: .* 3D, but the image is 2D"),
        ({"noise": {"centres": [[64, 64]], "width": 12}}, "noise: .* longest side is 1"),
        ({"noise": {"centres": [[0.5, 0.5]], "lattice": "square"}}, 'either "centres"'),
        ({"noise": {"order": 3}}, '"order" does not apply to type "gaussian"'),
        ({"noise": {"pitch": 1e-5}}, "noise: pitch .* limit"),
        ({"momentum": {"frozen": True}}, "valid keys are file, freeze"),
        ({"estimation": {"learn": ["centers"]}}, "estimation.learn: should be 'centres' or 'width'"),
        ({"sampling": {"count": 0}}, "sampling.count: should be greater than or equal to 1"),
    ],
)
def test_a_mistake_is_named_with_the_valid_choices(model, message):
    with pytest.raises(sepda.InputError, match=message):
        Settings.parse(model).noise.build(Grid((16, 16)))


def test_comments_and_the_keys_of_other_models_are_passed_over():
    model = {"noise": {"__doc__": "why", "_width": "how", "order": {}}, "spline_order": 1, "laplace": {"alpha": 1}}
    assert Settings.parse(model) == Settings.parse({})


@given(
    kind=st.sampled_from(["gaussian", "bspline"]),
    lattice=st.sampled_from(["square", "hexagonal"]),
    shape=st.lists(st.integers(4, 40), min_size=2, max_size=3),
)
def test_a_description_builds_the_same_noise(kind, lattice, shape):
    grid, like = Grid(shape), torch.empty(0)
    noise = NoiseSettings(type=kind, lattice=lattice, amplitudes=0.01).build(grid)
    again = NoiseSettings.parse(json.loads(NoiseSettings.describing(noise).model_dump_json()), "noise").build(grid)
    assert type(again) is type(noise) and torch.equal(again.table(like, grid.dim), noise.table(like, grid.dim))
    assert torch.equal(again.profiles(grid, grid.axes, like), noise.profiles(grid, grid.axes, like))


def test_an_unknown_model_or_an_unreadable_file_is_an_error(tmp_path):
    c = case()
    with pytest.raises(sepda.InputError, match=r'"sepda_moments". Did you mean "sepda_moment".*svf_map'):
        c.run(settings("sepda_moments"))
    with pytest.raises(sepda.InputError, match=r"absent\.json"):
        c.run(tmp_path / "absent.json")


def test_written_settings_hold_the_fit_and_load_again(tmp_path):
    c, files = case(), (str(tmp_path / "out.json"), str(tmp_path / "comments.json"))
    params = settings("sepda_moment", noise={"lattice": "square", "pitch": 0.4})
    first = register(c.template[None], c.images[:30], c.spacing, params, json_config_out_filename=files)
    written = json.loads((tmp_path / "out.json").read_text())["model"]["registration_model"]
    assert written["noise"]["amplitudes"] == pytest.approx(sepda.fitted_noise(first).amplitudes)
    assert "amplitudes" not in params.ext["model"]["registration_model"]["noise"]
    second = register(c.template[None], c.images[:30], c.spacing, files[0])
    assert sepda.fitted_noise(second).amplitudes == pytest.approx(written["noise"]["amplitudes"], rel=1e-3)


@pytest.mark.parametrize("name", ["multiGaussian", "gaussian", "adaptive_gaussian", "gaussianSpatial", "diffusion"])
def test_the_tabulated_kernel_smooths_as_mermaid_does(name):
    grid = Grid((45, 48), (1.0, 1.3))
    model = {"forward_model": {"smoother": {"type": name}}}
    field = torch.zeros(1, 2, *grid.shape)
    field[..., 20:25, 21:27] = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    smoother = create_smoother(grid.shape, grid.step, settings("any", **model)["model"]["registration_model"])
    expected = smoother.smooth(field)[0, 0].detach().numpy()
    waves = [abs(np.fft.fftfreq(n, 1 / n)).round().astype(int) for n in grid.shape]
    found = np.fft.ifftn(np.fft.fftn(field[0, 0].numpy()) * kernel_from_settings(model, grid).symbol(grid, waves)).real
    # The peak of mermaid's spatial kernel is a voxel off centre, and the core takes only the even part.
    assert np.linalg.norm(found - expected) < (0.01 if name == "gaussianSpatial" else 1e-4) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("smoother", "message"),
    [
        ({"type": "localAdaptive"}, "varies over the image"),
        ({"type": "gausian"}, 'unknown smoother "gausian"'),
        ({"type": "adaptive_multiGaussian", "optimize_over_smoother_stds": True}, "optimize_over_smoother_stds"),
    ],
)
def test_a_smoother_that_is_no_fixed_convolution_is_refused(smoother, message):
    with pytest.raises(sepda.InputError, match=message):
        kernel_from_settings({"forward_model": {"smoother": smoother}}, Grid((16, 16)))


def test_a_custom_smoother_is_tried_for_being_a_convolution():
    class Uneven:
        sz = (8, 8)

        def smooth(self, field):
            return field * torch.arange(8.0)

    with pytest.raises(sepda.InputError, match="Uneven is not a fixed, symmetric convolution"):
        kernel_of(Uneven())
