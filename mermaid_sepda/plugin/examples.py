"""The example settings, which a wheel holds inside the package and a checkout beside it."""

from pathlib import Path

from ..errors import InputError

_PACKAGE = Path(__file__).parents[1]
_FOLDER = _PACKAGE / "settings" if (_PACKAGE / "settings").is_dir() else _PACKAGE.parent / "settings"


def example_names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.json"))


def example_settings(name: str) -> Path:
    """The path of a commented example of mermaid's JSON settings."""
    if name.removesuffix(".json") not in example_names():
        raise InputError(f"There are no example settings named {name!r}. Choose from {', '.join(example_names())}.")
    return _FOLDER / f"{name.removesuffix('.json')}.json"
