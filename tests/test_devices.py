"""The core gives on a GPU what it gives on the CPU."""

import pytest
import torch

from benchmarks.cases import relative_error
from mermaid_sepda import GaussianKernel, estimate, moments, simulate
from mermaid_sepda.dynamics.flow import Flow, Model
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.spline import Spline
from tests.phantoms import corners, phantom, swirl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def scene(shape=(56, 50), size=0.012):
    return torch.tensor(phantom(shape)), corners(Grid(shape), size=size), torch.tensor(swirl(shape))


def agree(on_gpu, on_cpu, tolerance):
    assert on_gpu.is_cuda
    assert relative_error(on_gpu.cpu().numpy(), on_cpu.numpy()) < tolerance


@pytest.mark.parametrize(("shape", "size"), [((56, 50), 0.012), ((56, 50), 0.08), ((20, 22, 24), 0.012)])
def test_sampler_and_moments(shape, size):
    image, noise, momentum = scene(shape, size)
    agree(*[simulate(x, noise, momentum, count=3, seed=0).images for x in (image.cuda(), image)], 1e-3)
    agree(*[moments(x, noise, momentum).variance for x in (image.cuda(), image)], 1e-3)


@pytest.mark.parametrize(
    "change",
    [{}, {"momentum": None}, {"template": None}, {"template": None, "momentum": None}, {"noise": None},
     {"method": "mean"}, {"learn": ("centres", "width")}, {"mask": phantom((56, 50)) > 0.05},
     {"intervals": torch.linspace(0.9, 1.1, 40)}],
    ids=lambda change: "+".join(change),
)  # fmt: skip
def test_estimate(change):
    image, noise, momentum = scene()
    images = simulate(image, noise, momentum, count=40, seed=0).images
    template = image.expand_as(images) if "intervals" in change else image
    arguments = {"noise": noise, "momentum": momentum} | change
    fits = [estimate(**{"template": template.to(d), "images": images.to(d)} | arguments) for d in ("cuda", "cpu")]
    agree(*[fit.displacement_sd for fit in fits], 0.02)


@pytest.mark.parametrize("shape", [(30, 21), (12, 9, 10)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_spline(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, *shape, dtype=dtype, generator=generator)
    points = 8 + 8 * torch.randn(3, len(shape), 300, dtype=dtype, generator=generator)
    on_gpu = Spline(images.cuda(), len(shape)).value_and_gradient(points.cuda())
    torch.testing.assert_close(on_gpu, Spline(images, len(shape)).value_and_gradient(points), check_device=False)


def test_the_time_loop_never_waits_for_the_host():
    image, noise, momentum = scene()
    flow = Flow(Model(Grid(image.shape), GaussianKernel(), noise, momentum.cuda(), image.cuda()), (24, 24))
    pushes = torch.full((2, 4, 4, 2), 0.01, device="cuda")
    expected = flow.displacements(pushes)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = flow.displacements(pushes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, expected)
