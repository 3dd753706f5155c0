"""Adds our models to mermaid's factory."""

from importlib import import_module
from types import ModuleType
from typing import Any

from .patches import wraps

NOISE_MODELS = {
    "sepda_moment": ("MomentNet", "stochastic EPDiff: fits noise fields to a cohort, or to its mean image"),
    "sepda_moment_image": ("MomentImageNet", "stochastic EPDiff: the published moment equations on the pixel grid"),
    "sepda_stochastic": ("StochasticNet", "stochastic EPDiff: draws seeded, differentiable paths"),
}
MODELS: dict[str, tuple[str, str, str, bool, str]] = {
    **{name: ("noise_models", net, "NoiseLoss", False, about) for name, (net, about) in NOISE_MODELS.items()},
    "epdiff_laplace": ("laplace_model", "LaplaceNet", "LaplaceLoss", True, "EPDiff shooting with a Laplace posterior"),
}
"""By name: the module in this folder, its network and loss classes, whether it uses a map, and a description."""


def install() -> None:
    """Makes every `AvailableModels` list our models. Their code is loaded when the first one is made."""
    from mermaid.model_factory import AvailableModels

    @wraps(AvailableModels, "__init__")
    def _(original: Any, self: Any) -> None:
        original(self)
        for name, (home, network, loss, uses_map, description) in MODELS.items():
            module = import_module(f".{home}", __package__)
            self.models[name] = getattr(module, network), getattr(module, loss), uses_map, description


def adapt(module: ModuleType) -> None:
    """Teaches one of mermaid's modules about our models, just after it has run, if it needs to know."""
    homes = {
        "mermaid.module_parameters": ["recording"],
        "mermaid.simple_interface": ["interface"],
        "mermaid.multiscale_optimizer": ["optimizers", "laplace_optimizer"],
    }
    for home in homes.get(module.__name__, []):
        import_module(f".{home}", __package__).adapt(module)
