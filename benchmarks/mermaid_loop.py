"""Runs models through mermaid's `RegisterImagePair`, as a user's script does."""

import numpy as np
import torch

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.settings import NoiseSettings


def run_model(model, sources, targets, momentum=None, sections=None, **options):
    """The finished pair, for `sources` and `targets` `[n, *grid]`. `sections` go in `model.registration_model`."""
    from mermaid.module_parameters import ParameterDict
    from mermaid.simple_interface import RegisterImagePair

    params, pair = ParameterDict(), RegisterImagePair()
    params.ext = {"model": {"registration_model": sections or {}}}
    if momentum is not None:
        pair.set_model_parameters({"m": torch.from_numpy(momentum)[None]})
    spacing = np.array(Grid(sources.shape[1:]).step)
    images = sources[:, None], targets[:, None]
    pair.register_images(*images, spacing, model, params=params, visualize_step=None, **options)
    return pair


def described(noise):
    return NoiseSettings.describing(noise).model_dump(exclude_none=True)


def fit_noise(template, targets, layout, momentum, model="sepda_moment", **options):
    """The noise that `model` fits. A `momentum` that is not None is frozen."""
    sections = {"noise": described(layout), "momentum": {"freeze": momentum is not None}}
    return sepda.fitted_noise(run_model(model, template[None], targets, momentum, sections, **options))


def network(model, shape, sections):
    """The forward model alone, from mermaid's factory."""
    from mermaid.model_factory import ModelFactory
    from mermaid.module_parameters import ParameterDict

    params, size, spacing = ParameterDict(), np.array([1, 1, *shape]), np.array(Grid(shape).step)
    params.ext = {"registration_model": {"type": model, **sections}}
    return ModelFactory(size, spacing, size, spacing).create_registration_model(model, params)[0]
