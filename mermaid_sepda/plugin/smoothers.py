"""Hands the core any of mermaid's smoothers that is a fixed convolution, as its impulse response."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import TabulatedKernel
from .sections import ROOT

VARYING = ("learned_multiGaussianCombination", "localAdaptive")
_ADVICE = "Use multiGaussian, gaussian, gaussianSpatial or diffusion, or an adaptive smoother that is not optimised."


def create_smoother(shape: Any, spacing: Any, params: Any) -> Any:
    """The smoother that the `ParameterDict` of `model.registration_model` names, for images of `shape` (no N, C)."""
    from mermaid.smoother_factory import SmootherFactory

    forward_model = params["forward_model", {}, "settings for the forward model"]
    settings = forward_model["smoother"].ext
    where = f"Setting {ROOT}.forward_model.smoother"
    factory = SmootherFactory(np.asarray(shape), np.asarray(spacing))
    name = settings.get("type", factory.default_smoother_type)
    if name in VARYING:
        raise InputError(f'{where}.type: "{name}" varies over the image, but this model needs a convolution. {_ADVICE}')
    if name not in factory.smoothers:
        raise InputError(f'{where}.type: unknown smoother "{name}". {_ADVICE}')
    for key, value in settings.items():
        if name.startswith("adaptive") and key.startswith("optimize_over_smoother") and value:
            raise InputError(f"{where}.{key}: this model needs a fixed smoother, so set it to false.")
    return factory.create_smoother(forward_model)


def kernel_of(smoother: Any) -> TabulatedKernel:
    """The periodic convolution that acts as `smoother` does in the middle of the image."""
    from mermaid.data_wrapper import AdaptVal

    shape = tuple(int(n) for n in smoother.sz)
    axes = tuple(range(len(shape)))

    def response(voxel: tuple[int, ...]) -> np.ndarray:
        impulse = torch.zeros(1, len(shape), *shape)
        impulse.movedim((0, 1), (-2, -1))[voxel] = 1
        with torch.no_grad():
            smoothed = smoother.smooth(AdaptVal(impulse))[0, 0].double().cpu().numpy()
        return np.roll(smoothed, [-i for i in voxel], axes)

    name = type(smoother).__name__
    refusal = InputError(f"The smoother {name} is not a fixed, symmetric convolution, as is needed here. {_ADVICE}")
    if name.startswith(("Learned", "Local")):
        raise refusal
    middle = response(tuple(n // 2 for n in shape))
    if not type(smoother).__module__.startswith("mermaid."):
        others = response(tuple(n // 2 - 1 for n in shape)), np.roll(np.flip(middle), 1, axes)
        if not all(np.linalg.norm(middle - other) < 0.02 * np.linalg.norm(middle) for other in others):
            raise refusal
    return TabulatedKernel(middle)


def kernel_from_settings(model: Mapping[str, Any], grid: Grid) -> TabulatedKernel:
    """The kernel that the JSON value of `model.registration_model` names, with its widths in the grid's units."""
    from mermaid.module_parameters import ParameterDict

    params = ParameterDict(printSettings=False)
    params.ext = copy.deepcopy(dict(model))
    return kernel_of(create_smoother(grid.shape, grid.step, params))
