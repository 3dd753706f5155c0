"""Stochastic EPDiff noise estimation and registration uncertainty, as a plugin for mermaid.

The start-up hook imports this module in every interpreter, so each public name is loaded on first use.
"""

from .plugin import hook

__version__ = "0.1.0"

TYPE_CHECKING = False  # type checkers take this name as true; importing `typing` would cost more than the whole hook
if TYPE_CHECKING:
    from .dynamics.sampler import simulate as simulate
    from .errors import ConvergenceError as ConvergenceError
    from .errors import InputError as InputError
    from .errors import SepdaError as SepdaError
    from .estimation.estimate import estimate as estimate
    from .geometry.kernel import GaussianKernel as GaussianKernel
    from .noise import BSplineNoise as BSplineNoise
    from .noise import GaussianNoise as GaussianNoise
    from .noise import SinusoidalNoise as SinusoidalNoise
    from .plugin.results import fitted_noise as fitted_noise
    from .uncertainty.posterior import posterior as posterior
    from .uncertainty.registration import register as register

_HOMES = {
    "BSplineNoise": "noise",
    "ConvergenceError": "errors",
    "GaussianKernel": "geometry.kernel",
    "GaussianNoise": "noise",
    "InputError": "errors",
    "SepdaError": "errors",
    "SinusoidalNoise": "noise",
    "estimate": "estimation.estimate",
    "fitted_noise": "plugin.results",
    "posterior": "uncertainty.posterior",
    "register": "uncertainty.registration",
    "simulate": "dynamics.sampler",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still report a misspelt name
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


hook.install()
