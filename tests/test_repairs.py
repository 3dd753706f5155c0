"""mermaid's own models and demos run once repaired, and nothing outside mermaid changes."""

import pickle
import runpy

import matplotlib
import numpy as np
import pytest
import torch

import mermaid_sepda  # noqa: F401

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")

SIZE = 24
SPACING = np.full(2, 1 / (SIZE - 1))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blobs(*widths):
    x = np.linspace(-0.5, 0.5, SIZE)
    return np.stack([np.exp(-(x[:, None] ** 2 + x**2) / (2 * w**2))[None] for w in widths]).astype("float32")


def settings(**optimizer):
    from mermaid.module_parameters import ParameterDict

    params = ParameterDict()
    params["model"]["registration_model"]["forward_model"]["number_of_time_steps"] = 3
    for group, values in optimizer.items():
        for key, value in values.items():
            params["optimizer"][group][key] = value
    return params


def run(model, source, target, files=False, **options):
    from mermaid.simple_interface import RegisterImagePair

    pair = RegisterImagePair()
    options = {"nr_of_iterations": 3, "visualize_step": None, "params": settings()} | options
    if files:
        pair.register_images_from_files(source, target, model, **options)
    else:
        pair.register_images(source, target, SPACING, model, **options)
    return pair


def mismatch(warped, target):
    return float(((warped.detach() - torch.as_tensor(target)) ** 2).sum())


def written(*widths):
    from mermaid.fileio import ImageIO

    names = [f"blob_{width}.nrrd" for width in widths]
    for name, image in zip(names, blobs(*widths), strict=True):
        ImageIO().write(name, image[0])
    return names


def improves(pair):
    energies = pair.get_history()["similarity_energy"]
    return float(np.ravel(energies[-1])[0]) < 0.9 * float(np.ravel(energies[0])[0])


@pytest.mark.parametrize("momentum", ["", "_scalar_momentum"])
@pytest.mark.parametrize("carried", ["_map", "_image"])
def test_lddmm_models_register_and_evaluate(momentum, carried):
    from mermaid.model_evaluation import evaluate_model

    source, target = torch.from_numpy(blobs(0.12)), torch.from_numpy(blobs(0.15))
    pair = run(f"lddmm_shooting{momentum}{carried}", source, target)
    assert mismatch(pair.get_warped_image(), target) < 0.5 * mismatch(source, target)

    fitted = dict(pair.get_model_parameters())
    warped, *_ = evaluate_model(
        source, target, pair.sz, SPACING, individual_parameters=fitted, params=pair.params, visualize=False
    )
    assert mismatch(warped, target) < 0.5 * mismatch(source, target)


def test_multi_scale():
    params = settings(multi_scale={"scale_factors": [1.0, 0.5], "scale_iterations": [2, 2]})
    pair = run("lddmm_shooting_map", blobs(0.12), blobs(0.15), use_multi_scale=True, params=params)
    assert mismatch(pair.get_warped_image(), blobs(0.15)) < 0.5 * mismatch(torch.from_numpy(blobs(0.12)), blobs(0.15))


def test_registration_from_files():
    assert improves(run("lddmm_shooting_map", *written(0.12, 0.15), files=True))


def test_arrays_from_image_io_are_accepted():
    from mermaid.fileio import ImageIO

    assert improves(run("lddmm_shooting_map", *(ImageIO().read_to_nc_format(f)[0] for f in written(0.12, 0.15))))


def test_adaptive_padding():
    from mermaid.fileio import ImageIO

    assert ImageIO().read(*written(0.12), adaptive_padding=16)[0].shape == (32, 32)


def test_an_image_registered_to_itself_stays_put():
    pair = run("lddmm_shooting_image", blobs(0.12), blobs(0.12), optimizer_name="lbfgs_ls")
    assert mismatch(pair.get_warped_image(), blobs(0.12)) < 1e-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_spatial_gaussian_smoother(dtype):
    from mermaid.module_parameters import ParameterDict
    from mermaid.smoother_factory import GaussianSpatialSmoother

    field = torch.ones(1, 2, SIZE, SIZE, dtype=dtype)
    smoother = GaussianSpatialSmoother(np.array([SIZE, SIZE]), SPACING, ParameterDict())
    torch.testing.assert_close(smoother.apply_smooth(field), field, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "adaptive, fixed", [("adaptive_gaussian", "gaussian"), ("adaptive_multiGaussian", "multiGaussian")]
)
def test_adaptive_smoothers_start_as_the_fixed_ones(adaptive, fixed):
    from mermaid.smoother_factory import SmootherFactory

    factory, field = SmootherFactory(np.array([SIZE, SIZE]), SPACING), torch.from_numpy(blobs(0.1, 0.2))
    params = settings()
    params["smoother"]["multi_gaussian_stds"], params["smoother"]["multi_gaussian_weights"] = [0.05, 0.2], [0.3, 0.7]
    smoothed = []
    for params["smoother"]["type"] in (fixed, adaptive):
        smoothed.append(factory.create_smoother(params).smooth(field))
        params["smoother"]["gaussian_std"] = [0.15]
    torch.testing.assert_close(*smoothed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_infinities_are_clamped_to_a_finite_sum(dtype):
    from mermaid.utils import remove_infs_from_variable

    clamped = remove_infs_from_variable(torch.tensor([1.5, torch.inf, torch.inf, 0], dtype=dtype))
    assert clamped[0] == 1.5 and clamped.sum().isfinite()


def test_consensus_mode_with_shared_parameters():
    params = settings(consensus_settings={"batch_size": 1, "nr_of_epochs": 2})
    smoother = params["model"]["registration_model"]["forward_model"]["smoother"]
    smoother["type"], smoother["optimize_over_smoother_weights"] = "adaptive_multiGaussian", True
    source, target = blobs(0.12, 0.12), blobs(0.15, 0.1)
    pair = run(
        "svf_vector_momentum_map", source, target, use_consensus_optimization=True, params=params, optimizer_name="sgd"
    )
    assert any(value.abs().sum() > 0 for value in pair.get_model_parameters()["consensus_state"].values())
    warped = torch.cat(pair.get_warped_image()["warped_images"])
    assert mismatch(warped, target) < mismatch(torch.from_numpy(source), target)


def test_batch_mode():
    params = settings(batch_settings={"batch_size": 1, "nr_of_epochs": 2, "shuffle": False})
    sources, targets = written(0.12, 0.13), written(0.15, 0.16)
    pair = run(
        "lddmm_shooting_map", sources, targets, True, use_batch_optimization=True, params=params, optimizer_name="sgd"
    )
    momentum = pair.opt.get_optimizer().ssOpt.get_model_parameters()["m"]
    assert momentum.isfinite().all() and momentum.abs().max() > 0


@pytest.mark.parametrize("demo", ["minimal_registration_without_simple_interface", "step_by_step_registration"])
def test_mermaids_demos(demo):
    names = runpy.run_module(f"mermaid_demos.example_{demo}")
    assert np.isfinite(names["so" if "so" in names else "si"].get_energy()[0]).all()


def test_torch_and_numpy_are_unchanged_for_other_code():
    import mermaid.multiscale_optimizer as optimizers

    torch.save({"spacing": SPACING}, "checkpoint.pt")
    assert (optimizers.torch.load("checkpoint.pt")["spacing"] == SPACING).all()
    with pytest.raises(pickle.UnpicklingError):
        torch.load("checkpoint.pt", weights_only=True)
    torch.save({"code": print}, "unsafe.pt")
    with pytest.raises(pickle.UnpicklingError):  # also on torch 2.5, where the default is to run it
        optimizers.torch.load("unsafe.pt")
    if torch.__version__ >= "2.7":  # which dropped the argument
        with pytest.raises(TypeError, match="verbose"):
            torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1)]), verbose=True)
    assert not hasattr(np, "asscalar")
