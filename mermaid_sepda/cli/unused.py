"""Which entries of a settings file a command has no use for. One file may serve several commands, and mermaid."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..plugin.sections import ROOT, Section, is_given
from ..plugin.smoothers import unread_smoother_keys

SMOOTHER = "forward_model.smoother"


def unused_settings(whole: Mapping[str, Any], sections: Mapping[str, Section], read: Collection[str]) -> list[str]:
    """The dotted names of what `whole` gives beyond the defaults and beyond `read`, which are names within `ROOT`."""
    defaults = {
        f"{ROOT}.{name}.{key}"
        for name, section in sections.items()
        for key, field in type(section).model_fields.items()
        if getattr(section, key) == field.default
    }
    taken = {f"{ROOT}.{name}" for name in ("type", *read)} | defaults
    found = [name.removeprefix(f"{ROOT}.") for name in _outside(whole, "", taken)]
    if SMOOTHER in read and whole:
        found += [f"{SMOOTHER}.{key}" for key in unread_smoother_keys(whole["model"]["registration_model"])]
    return sorted(found)


def _outside(entries: Mapping[str, Any], prefix: str, taken: set[str]) -> Iterator[str]:
    for key, value in entries.items():
        if (name := prefix + key) in taken or not is_given(key, value):
            continue
        if not isinstance(value, Mapping):
            yield name
        elif (inner := list(_outside(value, f"{name}.", taken))) and any(one.startswith(f"{name}.") for one in taken):
            yield from inner
        elif inner:
            yield name
