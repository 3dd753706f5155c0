"""`sepda settings`."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..plugin.laplace_settings import read_laplace
from ..plugin.sections import Section
from ..report.progress import written
from ..report.record import read_json
from .options import SettingsFile, on_device

ABOUT = (
    "Settings for the sepda commands and for mermaid. Every key is optional, and null leaves the choice open. "
    "Keys that start with _ are comments."
)


def run(
    start: Path | None, out: Path | None, name: str, seed: int | None, device: str, overwrite: bool, complete: bool
) -> None:
    on_device(0, device)
    given = SettingsFile.read(start)
    sections: dict[str, Section] = dict(vars(given.sections()))
    with given.blamed():
        sections["laplace"] = read_laplace({"laplace": given.model.get("laplace", {})})
    model: dict[str, Any] = {"type": "sepda_moment"} | given.model
    if complete:
        model |= {key: _commented(section) | _comments(model.get(key) or {}) for key, section in sections.items()}
    if seed is not None:
        model["sampling"] = (model.get("sampling") or {}) | {"seed": seed}
    whole: dict[str, Any] = {"__doc__": ABOUT} | (read_json(start) if start else {})
    whole["model"] = whole.get("model", {}) | {"registration_model": model}
    text = json.dumps(whole, indent=2)
    if out is None:
        print(text)
        return
    file = out / name if out.is_dir() else out
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Name another file, or add --overwrite.")
    with written(file) as partial:
        partial.write_text(text + "\n")
    print(f"Wrote {file}")


def _commented(section: Section) -> dict[str, Any]:
    """Each key with its value, under a comment that says what it means and which values it takes."""
    entries: dict[str, Any] = {"__doc__": type(section).__doc__}
    schemas = type(section).model_json_schema()["properties"]
    for key, value in section.model_dump(mode="json").items():
        schema = schemas[key]
        kinds = [schema, schema.get("items", {}), *schema.get("anyOf", [])]
        choices = ", ".join(choice for kind in kinds for choice in kind.get("enum", []))
        entries |= {f"_{key}": schema["description"] + (f" ({choices})" if choices else ""), key: value}
    return entries


def _comments(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key.startswith("_")}
