"""The core gives on a GPU what it gives on the CPU. Without one, a stand-in still finds misplaced tensors."""

import pytest
import torch

from benchmarks.cases import relative_error
from mermaid_sepda import GaussianKernel, estimate, moments, register, simulate
from mermaid_sepda.dynamics.flow import Flow, Model
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.spline import Spline
from mermaid_sepda.registration import continuation
from mermaid_sepda.uncertainty.posterior import posterior
from tests.elsewhere import DEVICE, SecondDevice, on_both
from tests.phantoms import corners, phantom, swirl
from tests.study_cases import visits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def scene(shape=(56, 50), size=0.012):
    return torch.tensor(phantom(shape)), corners(Grid(shape), size=size), torch.tensor(swirl(shape))


def agree(on_gpu, on_cpu, tolerance):
    assert relative_error(on_gpu.numpy(), on_cpu.numpy()) < tolerance


@pytest.mark.parametrize(("shape", "size"), [((56, 50), 0.012), ((56, 50), 0.08), ((12, 14, 13), 0.012)])
def test_sampler_and_moments(shape, size):
    image, noise, momentum = scene(shape, size)
    increments = torch.randn(2, 8, 2 ** len(shape) * len(shape), generator=torch.Generator().manual_seed(0)) / 3
    agree(*on_both(lambda d: simulate(image.to(d), noise, momentum, increments=increments).images), 1e-3)
    agree(*on_both(lambda d: moments(image.to(d), noise, momentum).variance), 1e-3)


@pytest.mark.parametrize(
    "change",
    [{}, {"momentum": None}, {"template": None}, {"template": None, "momentum": None}, {"noise": None},
     {"method": "mean"}, {"learn": ("centres", "width")}, {"mask": phantom((32, 28)) > 0.05},
     {"intervals": torch.linspace(0.9, 1.1, 16)}],
    ids=lambda change: "+".join(change),
)  # fmt: skip
def test_estimate(change):
    image, noise, momentum = scene((32, 28))
    images = simulate(image, noise, momentum / 2, count=16, seed=0).images
    template = image.expand_as(images) if "intervals" in change else image
    arguments = {"noise": noise, "momentum": momentum / 2} | change

    def deviation(device):
        return estimate(**{"template": template.to(device), "images": images.to(device)} | arguments).displacement_sd

    agree(*on_both(deviation), 0.02)


def test_a_study():
    images, subjects, times = visits((28, 28), 8, 0, times=(0, 1, 2.5))
    ages, labels = [int(name[1:]) ** 2 for name in subjects], phantom((28, 28)) > 0.6

    def answers(device):
        scans = torch.from_numpy(images).to(device)
        fit = estimate(None, scans, subjects=subjects, times=times, covariates={"age": ages})
        effect, scores = fit.effects["time"], fit.score(scans[:1], {"age": 9})
        drawn = fit.forecast(scans[:2], times[:2], 4, 2, 0, {"age": 9})
        assert fit.regions(labels)["time_p"].item() < 1 and effect.p_map.device == scores.z_maps.device
        return torch.stack([fit.change.sd["visit"], 10 * effect.log_jacobian, drawn.images.mean(0)])

    agree(*on_both(answers), 0.25)  # the signs of the modes, and so the draws, may differ


def test_seeded_samples():
    image, noise, _ = scene((16, 16))
    agree(*on_both(lambda d: simulate(image.to(d), noise, seed=0).maps), 1e-5)


@needs_gpu
@pytest.mark.parametrize("shape", [(30, 21), (12, 9, 10)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_spline(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, *shape, dtype=dtype, generator=generator)
    points = 8 + 8 * torch.randn(3, len(shape), 300, dtype=dtype, generator=generator)
    on_gpu = Spline(images.cuda(), len(shape)).value_and_gradient(points.cuda())
    torch.testing.assert_close(on_gpu, Spline(images, len(shape)).value_and_gradient(points), check_device=False)


@needs_gpu
def test_the_time_loop_never_waits_for_the_host():
    image, noise, momentum = scene()
    flow = Flow(Model(Grid(image.shape), GaussianKernel(), noise, momentum.cuda(), image.cuda()), (24, 24))
    scaled = torch.full((2, 4, 4, 2), 0.01, device="cuda")
    expected = flow.displacements(scaled)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = flow.displacements(scaled)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, expected)


def test_registration_of_a_sample_by_a_geodesic(monkeypatch):
    monkeypatch.setattr(continuation, "MOST_POINTS", 700)
    image, noise, momentum = scene((48, 44))
    target = simulate(image, noise, momentum / 2, seed=0).images[0]
    agree(*on_both(lambda d: register(image.to(d), target.to(d), transform="geodesic", tolerance=0.1).warped), 0.02)


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice():
        away = torch.ones(3).to(DEVICE) * torch.tensor(2.0)
        assert away.cpu().numpy().tolist() == [2, 2, 2]
        with pytest.raises(RuntimeError, match="two devices"):
            away.sqrt() + torch.ones(3)
        with pytest.raises(TypeError, match="NumPy"):
            torch.zeros(3, device=away.device).numpy()


@pytest.mark.parametrize("shape", [(32, 28), pytest.param((16, 18, 16), marks=needs_gpu)])
def test_registration_and_posterior(shape):
    image, noise, momentum = scene(shape)
    target = simulate(image, noise, momentum / 2, seed=0).images[0]
    target += 0.01 * torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def uncertain(device):
        post = posterior(register(image.to(device), target.to(device)))
        assert post.sample(2, seed=0).device == post.sd.device
        assert post.label_probabilities(image > 0.5, 4, seed=0)[1].device == post.sd.device
        assert post.ellipses([[8] * len(shape)]).radii.min() > 0
        return torch.stack([post.match.warped, post.sd])

    away, here = on_both(uncertain)
    agree(away[0], here[0], 0.01)
    agree(away[1], here[1], 0.1)
