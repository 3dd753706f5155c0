"""The lines of a summary that say what became of the inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

SHOWN = 3  # names for each remark; `result.json` has them all


def remarks(
    notes: Mapping[str, Sequence[str]], unused: Sequence[str], passed_over: Mapping[Path, str] | None = None
) -> tuple[dict[str, str], dict[str, Any]]:
    """In words, and as entries of the record: `notes` on each file, `unused` settings, and why files were left out."""
    left_out = {str(path): reason for path, reason in (passed_over or {}).items()}
    noted = {name: list(texts) for name, texts in notes.items() if texts}
    lines = {
        "Passed over": _grouped({name: [reason] for name, reason in left_out.items()}),
        "Files": _grouped(noted),
        "Settings not used": ", ".join(unused),
    }
    entries = {"passed_over": left_out, "notes": noted, "unused_settings": list(unused)}
    return {name: line for name, line in lines.items() if line}, {key: value for key, value in entries.items() if value}


def _grouped(texts: Mapping[str, Sequence[str]]) -> str:
    names: dict[str, list[str]] = {}
    for name, own in texts.items():
        for text in own:
            names.setdefault(text, []).append(Path(name).name or name)
    return "; ".join(
        f"{', '.join(files[:SHOWN])}{f' and {len(files) - SHOWN} more' * (len(files) > SHOWN)} ({text})"
        for text, files in names.items()
    )
