"""Hands the core any of mermaid's smoothers that is a fixed convolution, as its impulse response."""

import copy
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import TabulatedKernel
from .sections import ROOT, hint, is_given

VARYING = ("learned_multiGaussianCombination", "localAdaptive")
_ADVICE = "Use multiGaussian, gaussian, gaussianSpatial or diffusion, or an adaptive smoother that is not optimised."
_LEARNING = (  # how the keys start that only matter to a smoother that is optimised
    *("gaussian_std_min", "gaussian_weight_min", "optimize_over_", "start_optimize_over_", "omt_", "deep_smoother"),
    *("scale_global_parameters", "evaluate_but_do_not_", "freeze_parameters", "use_multi_gaussian_regularization"),
    *("only_use_smallest_", "load_dnn_parameters_", "preweight_input_range_"),
)
KEYS = {
    "diffusion": ("iter",),
    "gaussianSpatial": ("k_sz_h",),
    "gaussian": ("gaussian_std",),
    "multiGaussian": ("multi_gaussian_stds", "multi_gaussian_weights"),
    "adaptive_gaussian": ("gaussian_std",),
    "adaptive_multiGaussian": ("multi_gaussian_stds", "multi_gaussian_weights"),
}
"""The keys that shape the kernel of each of mermaid's fixed smoothers."""
SHAPING = sorted({key for keys in KEYS.values() for key in keys})
WHERE = f"Setting {ROOT}.forward_model.smoother"


def check_smoother(model: Mapping[str, Any]) -> None:
    """Refuses what mermaid would pass over, to fall back on its default: a smoother that is misplaced or misspelt.

    `model` is the JSON value of `model.registration_model`.
    """
    forward = _given(model.get("forward_model"), f"Setting {ROOT}.forward_model")
    smoother = _given(forward.get("smoother"), WHERE)
    if not smoother and is_given("smoother", model.get("smoother")):
        raise InputError(f'Setting "smoother" belongs in {ROOT}.forward_model.')
    for key in forward.keys() - {"smoother"}:
        if key in SHAPING or get_close_matches(key.lower(), ["smoother"], 1, 0.65):
            raise InputError(f'Setting {ROOT}.forward_model: unknown key "{key}". Did you mean it as or in "smoother"?')
    name = smoother.get("type", "multiGaussian")
    if name not in KEYS:  # it is refused when it is made, unless it is another plugin's
        return
    valid = ["type", *KEYS[name]]
    for key in smoother.keys() - {"type", *SHAPING}:
        if not key.startswith(_LEARNING):
            raise InputError(f'{WHERE}: unknown key "{key}".{hint(key, valid)} The valid keys are {", ".join(valid)}.')
    if (others := smoother.keys() & SHAPING) and not others & set(KEYS[name]):
        raise InputError(f'{WHERE}: type "{name}" does not read "{min(others)}", but "{KEYS[name][0]}".')


def unread_smoother_keys(model: Mapping[str, Any]) -> list[str]:
    """Those that have no bearing on the kernel. mermaid writes the keys of several smoothers into one file."""
    smoother = _given((model.get("forward_model") or {}).get("smoother"), WHERE)
    return [key for key in smoother if key not in ("type", *KEYS.get(smoother.get("type", "multiGaussian"), smoother))]


def _given(section: Any, where: str) -> dict[str, Any]:
    if not isinstance(section, Mapping | None):
        raise InputError(f"{where}: must be an object, not {section!r:.60}.")
    return {key: value for key, value in (section or {}).items() if is_given(key, value)}


def create_smoother(shape: Any, spacing: Any, params: Any) -> Any:
    """The smoother that the `ParameterDict` of `model.registration_model` names, for images of `shape` (no N, C)."""
    from mermaid.smoother_factory import SmootherFactory

    check_smoother(params.ext)
    forward_model = params["forward_model", {}, "settings for the forward model"]
    settings = forward_model["smoother"].ext
    factory = SmootherFactory(np.asarray(shape), np.asarray(spacing))
    name = settings.get("type", factory.default_smoother_type)
    if name in VARYING:
        raise InputError(f'{WHERE}.type: "{name}" varies over the image, but this model needs a convolution. {_ADVICE}')
    if name not in factory.smoothers:
        raise InputError(f'{WHERE}.type: unknown smoother "{name}".{hint(str(name), KEYS)} {_ADVICE}')
    for key, value in settings.items():
        if name.startswith("adaptive") and key.startswith("optimize_over_smoother") and value:
            raise InputError(f"{WHERE}.{key}: this model needs a fixed smoother, so set it to false.")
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
    smoother = _given((model.get("forward_model") or {}).get("smoother"), WHERE)
    params.ext = {"forward_model": {"smoother": copy.deepcopy(smoother)}}
    return kernel_of(create_smoother(grid.shape, grid.step, params))
