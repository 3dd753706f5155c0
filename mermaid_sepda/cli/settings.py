"""`sepda settings`."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..geometry.grid import Grid
from ..plugin import hook
from ..plugin.sections import Section
from ..report.durable import written
from .options import check_device
from .settings_file import SettingsFile

ABOUT = (
    "Settings for the sepda commands and for mermaid. Every key is optional, and null leaves the choice open. "
    "Keys that start with _ are comments."
)


def run(
    start: Path | None, out: Path | None, name: str, seed: int | None, device: str, overwrite: bool, complete: bool
) -> None:
    hook.prefer_toolbox()
    check_device(device)
    given = SettingsFile.read(start)
    sections = given.all_sections()
    given.kernel(Grid((32, 32)))  # only mermaid knows whether it can make the smoother
    model: dict[str, Any] = {"type": "sepda_moment"} | given.model
    if complete:
        model |= {key: _commented(section) | _comments(model.get(key) or {}) for key, section in sections.items()}
    if seed is not None:
        model["sampling"] = (model.get("sampling") or {}) | {"seed": seed}
    whole: dict[str, Any] = {"__doc__": ABOUT} | given.whole
    whole["model"] = whole.get("model", {}) | {"registration_model": model}
    text = json.dumps(whole, indent=2)
    if out is None:
        print(text)
        return
    file = out / name if out.is_dir() else out
    if start and file.exists() and file.samefile(start):
        raise InputError(f"{file} is the input of this run, and would be replaced. Name another file.")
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
