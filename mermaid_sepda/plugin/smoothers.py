"""Hands the core any of mermaid's smoothers that is a fixed convolution, as its impulse response."""

from typing import Any

import numpy as np
import torch

from ..errors import InputError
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
        impulse[(0, slice(None), *voxel)] = 1
        with torch.no_grad():
            smoothed = smoother.smooth(AdaptVal(impulse))[0, 0].double().cpu().numpy()
        return np.roll(smoothed, [-i for i in voxel], axes)

    middle, beside = response(tuple(n // 2 for n in shape)), response(tuple(n // 2 - 1 for n in shape))
    mirrored = np.roll(np.flip(middle), 1, axes)
    # Smoothers with a border rule feel it on small images, hence the loose bound.
    bound = 0.05 * np.linalg.norm(middle)
    if not max(np.linalg.norm(middle - beside), np.linalg.norm(middle - mirrored)) < bound:
        raise InputError(
            f"The smoother {type(smoother).__name__} is not a symmetric convolution on an image of shape {shape}, "
            f"which this model needs. {_ADVICE}"
        )
    return TabulatedKernel(middle)
