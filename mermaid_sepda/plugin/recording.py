"""Puts the fitted noise among the settings that mermaid writes out. Large arrays go to files beside the JSON file."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .patches import wraps

if TYPE_CHECKING:
    from ..noise.base import Noise


class _Unwritten(dict[str, Any]):
    """The section as it was given, until there is a file to write the `noise` beside."""

    noise: "Noise"
    learned: bool


def _bulky(term: "Noise") -> dict[str, Any]:
    """The arguments that are fields rather than tables."""
    return {key: x for key, x in term.arguments().items() if key != "amplitudes" and getattr(x, "ndim", 0) > 2}


def record_noise(params: Any, noise: "Noise", learned: bool) -> None:
    """`params` is the `ParameterDict` of `model.registration_model`."""
    from .noise_settings import NoiseSettings
    from .sections import record_section

    if any(map(_bulky, noise.terms)):
        params.int["noise"] = _Unwritten(params.int["noise"])
        params.int["noise"].noise, params.int["noise"].learned = noise, learned
    else:
        record_section(params, "noise", NoiseSettings.describing(noise))


def _write_beside(file: Path, section: _Unwritten) -> None:
    import numpy as np

    from .noise_settings import NoiseSettings

    numbers = count()

    def stored(term: "Noise") -> dict[str, Any]:
        if not (bulky := _bulky(term)):
            return term.arguments()
        path = file.with_name(f"{file.stem}_noise{next(numbers) or ''}.npz")
        np.savez(path, **bulky)
        return {key: x for key, x in term.arguments().items() if key not in bulky} | {"file": str(path)}

    described = NoiseSettings.describing(section.noise, stored)
    section.clear()
    section.update(described.model_dump(mode="json", exclude_none=True), learned=section.learned)


def adapt(module: Any) -> None:
    @wraps(module.ParameterDict, "write_JSON")
    def _(original: Any, self: Any, fileName: Any, save_int: bool = True) -> None:
        section = self.int
        for key in ("model", "registration_model", "noise"):  # `self` may be any level of the settings
            section = section.get(key, section) if isinstance(section, dict) else None
        if save_int and isinstance(section, _Unwritten):
            _write_beside(Path(fileName), section)
        original(self, fileName, save_int)
