"""The core gives on a GPU what it gives on the CPU."""

import pytest
import torch

from benchmarks.cases import relative_error
from mermaid_sepda import estimate, moments, simulate
from mermaid_sepda.geometry.grid import Grid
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
    [{}, {"momentum": None}, {"template": None}, {"template": None, "momentum": None}, {"noise": None}, {"method": "mean"},
     {"learn": ("centres", "width")}, {"mask": phantom((56, 50)) > 0.05}, {"intervals": torch.linspace(0.9, 1.1, 40)}],
    ids=lambda change: "+".join(change),
)  # fmt: skip
def test_estimate(change):
    image, noise, momentum = scene()
    images = simulate(image, noise, momentum, count=40, seed=0).images
    template = image.expand_as(images) if "intervals" in change else image
    arguments = {"noise": noise, "momentum": momentum} | change
    fits = [estimate(**{"template": template.to(d), "images": images.to(d)} | arguments) for d in ("cuda", "cpu")]
    agree(*[fit.displacement_sd for fit in fits], 0.02)
