"""Small cohorts from the independent sampler, and a short way to run mermaid on them."""

import copy
from dataclasses import dataclass
from functools import cache

import nrrd
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import mermaid_sepda as sepda
from benchmarks.baseline import particle_sampler
from benchmarks.cases import fields, relative_error
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.settings import NoiseSettings

FLAT, SOLID = (36, 32), (20, 18, 16)


@dataclass(frozen=True)
class Case:
    grid: Grid
    template: np.ndarray
    momentum: np.ndarray
    noise: sepda.GaussianNoise
    images: np.ndarray

    @property
    def spacing(self):
        return np.array(self.grid.step)

    @property
    def mean(self):
        return self.images.mean(0, keepdims=True)

    def settings(self, model, frozen=True, optimizer=None, **sections):
        layout = NoiseSettings.describing(self.noise.with_amplitudes(None)).model_dump(exclude_none=True)
        return settings(model, optimizer, **{"noise": layout, "momentum": {"freeze": frozen}} | sections)

    def run(self, params, targets=None, known=True, **options):
        targets = self.images if targets is None else targets
        return register(self.template[None], targets, self.spacing, params, self.momentum if known else None, **options)

    def misfit(self, pair, mean=None):
        """The share of the difference between the template and the mean image that the run has left."""
        mean = self.images.mean(0) if mean is None else mean
        found = pair.get_warped_image().detach().numpy().mean((0, 1))
        return np.linalg.norm(found - mean) / np.linalg.norm(self.template - mean)

    def error(self, pair):
        return relative_error(sepda.fitted_noise(pair).amplitudes, self.noise.amplitudes)


@cache
def case(shape=FLAT):
    """A smooth random texture, a drift of about a voxel, and two profiles of different strength."""
    grid, dim = Grid(shape), len(shape)
    texture = gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.8)
    template = (0.5 + texture / texture.std() / 5).astype(np.float32)
    offsets = grid.identity(torch.empty(0)).numpy().T - np.array(grid.extent) / 2
    momentum = np.zeros((dim, *shape), np.float32)
    momentum[0] = 0.1 * np.exp(-(offsets**2).sum(-1).T / 0.05)
    noise = sepda.GaussianNoise(np.outer([0.3, 0.68], grid.extent), 0.2, np.array([0.5, 0.8]) * grid.step[0])
    count = 200 if dim == 2 else 40
    return Case(grid, template, momentum, noise, drawn(template, noise, momentum, count))


def drawn(template, noise, momentum, count):
    """Images from the independent sampler."""
    grid, drift = Grid(template.shape), torch.from_numpy(momentum)
    return particle_sampler.sample(template, drift, fields(noise, grid), grid.step, count, 0, steps=6, batch=20)[0]


def settings(model, optimizer=None, **sections):
    from mermaid.module_parameters import ParameterDict

    params = ParameterDict(printSettings=False)
    params.ext = copy.deepcopy({"model": {"registration_model": {"type": model, **sections}}})
    params.ext["optimizer"] = optimizer or {}
    return params


def register(sources, targets, spacing, params, momentum=None, **options):
    from mermaid.simple_interface import RegisterImagePair

    pair = RegisterImagePair()
    if momentum is not None:
        pair.set_model_parameters({"m": torch.from_numpy(momentum)[None]})
    pair.register_images(
        sources[:, None], targets[:, None], spacing, params=params, **{"visualize_step": None} | options
    )
    return pair


def network(params, shape, spacing):
    """The model and its loss, straight from mermaid's factory."""
    from mermaid.model_factory import ModelFactory

    size, name = np.array([1, 1, *shape]), params.ext["model"]["registration_model"]["type"]
    return ModelFactory(size, spacing, size, spacing).create_registration_model(name, params["model"])


def mean_image(model, c, noise, **sections):
    """`[1, *grid]`, which `noise` explains exactly. The published equations are judged on their own scheme."""
    if model != "sepda_moment_image":
        return sepda.moments(c.template, noise, c.momentum).mean[None]
    described = NoiseSettings.describing(noise).model_dump(exclude_none=True)
    net = network(settings(model, noise=described, **sections), c.grid.shape, c.spacing)[0]
    net.set_registration_parameters({"m": torch.from_numpy(c.momentum)}, net.sz, net.spacing)
    return net(torch.from_numpy(c.template)[None, None])[0].detach().numpy()


def saved(folder, images):
    names = [str(folder / f"{i}.nrrd") for i in range(len(images))]
    for name, image in zip(names, images, strict=True):
        nrrd.write(name, image, index_order="C")
    return names
