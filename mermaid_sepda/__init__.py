"""Stochastic EPDiff noise estimation and registration uncertainty, as a plugin for mermaid.

The start-up hook imports this module in every interpreter, so each public name is loaded on first use.
"""

from .plugin import hook

__version__ = "0.2.0"

TYPE_CHECKING = False  # type checkers take this name as true; importing `typing` would cost more than the whole hook
if TYPE_CHECKING:
    from .api.estimate import estimate as estimate
    from .api.fit import Fit as Fit
    from .api.fit import load_fit as load_fit
    from .api.results import fitted_noise as fitted_noise
    from .api.results import noise_fit as noise_fit
    from .dynamics.moments import Moments as Moments
    from .dynamics.moments import moments as moments
    from .dynamics.sampler import Draws as Draws
    from .dynamics.sampler import simulate as simulate
    from .errors import ConvergenceError as ConvergenceError
    from .errors import InputError as InputError
    from .errors import SepdaError as SepdaError
    from .geometry.kernel import GaussianKernel as GaussianKernel
    from .geometry.kernel import Kernel as Kernel
    from .geometry.kernel import SobolevKernel as SobolevKernel
    from .noise.base import Noise as Noise
    from .noise.families import BSplineNoise as BSplineNoise
    from .noise.families import GaussianNoise as GaussianNoise
    from .noise.families import SinusoidalNoise as SinusoidalNoise
    from .noise.fields import FieldNoise as FieldNoise
    from .noise.lattices import hexagonal_lattice as hexagonal_lattice
    from .noise.lattices import square_lattice as square_lattice
    from .plugin.examples import example_settings as example_settings
    from .plugin.laplace_adapter import posterior as posterior
    from .registration.likelihood import Likelihood as Likelihood
    from .registration.likelihood import Misfit as Misfit
    from .registration.register import Registration as Registration
    from .registration.register import register as register
    from .registration.spectrum import Spectrum as Spectrum
    from .report.model_figures import plot_modes as plot_modes
    from .report.model_figures import plot_variability as plot_variability
    from .report.record import load_noise as load_noise
    from .report.result import load_result as load_result
    from .report.scores import plot_score as plot_score
    from .report.studies import plot_effect as plot_effect
    from .report.uncertainty import plot_ellipses as plot_ellipses
    from .report.uncertainty import plot_spectrum as plot_spectrum
    from .uncertainty.posterior import Posterior as Posterior

_HOMES = {
    "Moments": "dynamics.moments",
    "moments": "dynamics.moments",
    "Draws": "dynamics.sampler",
    "simulate": "dynamics.sampler",
    "ConvergenceError": "errors",
    "InputError": "errors",
    "SepdaError": "errors",
    "estimate": "api.estimate",
    "Fit": "api.fit",
    "load_fit": "api.fit",
    "plot_ellipses": "report.uncertainty",
    "plot_spectrum": "report.uncertainty",
    "plot_effect": "report.studies",
    "plot_score": "report.scores",
    "plot_modes": "report.model_figures",
    "plot_variability": "report.model_figures",
    "Likelihood": "registration.likelihood",
    "Misfit": "registration.likelihood",
    "Spectrum": "registration.spectrum",
    "GaussianKernel": "geometry.kernel",
    "SobolevKernel": "geometry.kernel",
    "BSplineNoise": "noise.families",
    "GaussianNoise": "noise.families",
    "SinusoidalNoise": "noise.families",
    "Noise": "noise.base",
    "FieldNoise": "noise.fields",
    "Kernel": "geometry.kernel",
    "hexagonal_lattice": "noise.lattices",
    "square_lattice": "noise.lattices",
    "example_settings": "plugin.examples",
    "posterior": "plugin.laplace_adapter",
    "fitted_noise": "api.results",
    "noise_fit": "api.results",
    "load_noise": "report.record",
    "load_result": "report.result",
    "Posterior": "uncertainty.posterior",
    "Registration": "registration.register",
    "register": "registration.register",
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
