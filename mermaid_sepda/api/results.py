"""Takes the fitted noise out of a finished mermaid registration."""

from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..estimation.storage import from_arrays, to_arrays
from ..noise.base import Noise
from ..plugin.factory import NOISE_MODELS
from ..plugin.patches import innermost
from .fit import Fit


def fitted_noise(pair: Any) -> Noise:
    """The noise, with its amplitudes, on which a `RegisterImagePair` or one of mermaid's optimizers ended."""
    noise: Noise = _finished(pair).model.current_noise()
    return noise


def noise_fit(pair: Any) -> Fit:
    """What `estimate` returns for the cohort of a finished `sepda_moment` run: error bars, maps and diagnostics.

    Its arrays are NumPy's, whichever device mermaid ran on.
    """
    fit = _finished(pair).sepda_start.fit
    if fit is None:
        raise InputError("Error bars need sepda_moment, at least 3 targets, and the likelihood or a warm start.")
    objectives = {name: getattr(fit, name) for name in ("negative_log_likelihood", "drift_objective")}
    return replace(Fit.of(from_arrays(to_arrays(fit))), **objectives)


def _finished(pair: Any) -> Any:
    holder = innermost(pair)
    if getattr(holder, "sepda_start", None) is None:
        raise InputError(f"This is not a finished mermaid registration with one of {', '.join(NOISE_MODELS)}.")
    return holder
