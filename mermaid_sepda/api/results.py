"""Takes the fitted noise out of a finished mermaid registration."""

from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..noise.base import Noise
from ..plugin.factory import NOISE_MODELS
from ..plugin.patches import innermost
from .fit import Fit

if TYPE_CHECKING:
    from ..plugin.noise_net import NoiseNet


def fitted_noise(pair: Any) -> Noise:
    """The noise, with its amplitudes, on which a `RegisterImagePair` or one of mermaid's optimizers ended."""
    return _model(pair).current_noise()


def noise_fit(pair: Any) -> Fit:
    """What `estimate` returns for the cohort of a finished `sepda_moment` run: error bars, maps and diagnostics."""
    fit = _model(pair).start.fit
    if fit is None:
        raise InputError("Error bars need sepda_moment, at least 3 targets, and the likelihood or a warm start.")
    return Fit.of(fit)


def _model(pair: Any) -> "NoiseNet":
    holder = innermost(pair)
    if not getattr(holder, "sepda_finished", False):
        raise InputError(f"This is not a finished mermaid registration with one of {', '.join(NOISE_MODELS)}.")
    model: NoiseNet = holder.model
    return model
