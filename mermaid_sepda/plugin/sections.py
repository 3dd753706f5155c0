"""Reads our sections of mermaid's settings, and turns a mistake in one into an error that names it."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..errors import InputError

ROOT = "model.registration_model"
MERMAID_KEYS = frozenset(
    {"type", "env", "loss", "regularizer", "similarity_measure", "smoother", "spline_order", "use_CFL_clamping"}
    | {"forward_model", "forward_modelF", "shooting_vector_momentum"}
)
SECTIONS = ("noise", "momentum", "estimation", "sampling", "laplace")
"""Of all our models, since one file may serve several."""


def is_given(key: str, value: object) -> bool:
    """Keys that start with `_` are comments, null is the default, and mermaid leaves `{}` for a key it missed."""
    return not key.startswith("_") and value is not None and not (isinstance(value, dict) and not value)


def hint(key: str, choices: Collection[str]) -> str:
    return "".join(f' Did you mean "{match}"?' for match in get_close_matches(key.lower(), choices, 1))


class Section(BaseModel):
    """One object in the JSON file. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        valid = ", ".join(cls.model_fields)
        if not isinstance(given, Mapping):
            raise ValueError(f"must be an object with keys among {valid}, not {given!r:.60}.")
        kept = {key: value for key, value in given.items() if is_given(key, value)}
        for key in kept:
            if key not in cls.model_fields:
                raise ValueError(f'unknown key "{key}".{hint(key, cls.model_fields)} The valid keys are {valid}.')
        return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in kept.items()}

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """The section from its JSON value; `where` is its dotted path, for messages."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            keys = [part for part in first["loc"][:1] if part in cls.model_fields]
            if first["type"] == "value_error":
                problem = str(first["ctx"]["error"])
            else:
                problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r:.60}."
            raise InputError(f"Setting {'.'.join([where, *map(str, keys)])}: {problem}") from None


def check_places(entries: Mapping[str, Any], where: str = "") -> None:
    """Refuses a section that is read only in `ROOT` and stands elsewhere. `where` names `entries`."""
    for key, value in entries.items():
        name = f"{where}.{key}".lstrip(".")
        if isinstance(value, Mapping) and any(is_given(*item) for item in value.items()) and is_given(key, value):
            if (key.lower() in SECTIONS and where != ROOT) or name in ("forward_model", "model.forward_model"):
                raise InputError(f'Setting {name}: "{key}" belongs in {ROOT}.')
            check_places(value, name)


def read_sections(model: Mapping[str, Any], kinds: Mapping[str, type[Section]]) -> dict[str, Any]:
    """Each of `kinds`, by name, from the JSON value of `model.registration_model`.

    mermaid and its extensions keep keys of their own there, so a stranger is refused only if it resembles one of ours.
    """
    check_places(model, ROOT)
    paths = {key: f"{name}.{key}" for name, kind in kinds.items() for key in kind.model_fields} | {k: k for k in kinds}
    for key, value in model.items():
        ours = key in kinds or (key in SECTIONS and isinstance(value, Mapping))
        if is_given(key, value) and key not in MERMAID_KEYS and not ours:
            for match in get_close_matches(key.lower(), ["forward_model", "similarity_measure"], 1, 0.8):
                raise InputError(f'Setting {ROOT}: unknown key "{key}". Did you mean "{match}"?')
            for match in get_close_matches(key.lower(), paths.keys() - MERMAID_KEYS, 1):
                raise InputError(
                    f'Setting {ROOT}: unknown key "{key}". Did you mean "{paths[match]}"? '
                    f"The valid sections are {', '.join(kinds)}, and mermaid's own."
                )
    return {
        name: kind.parse({} if model.get(name) is None else model[name], f"{ROOT}.{name}")
        for name, kind in kinds.items()
    }


def record_section(params: Any, name: str, section: Section) -> None:
    """Puts `section` among the settings that a `ParameterDict` writes out, and not among those that it reads."""
    params.int[name] = section.model_dump(mode="json", exclude_none=True)
    fields = type(section).model_fields
    params.com[name] = {"__doc__": type(section).__doc__} | {key: fields[key].description for key in params.int[name]}
