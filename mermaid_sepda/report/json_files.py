"""JSON files that people write, with errors that say what to change."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {_json_fault(error)}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return content


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs if not key.startswith("_")).items():
        if count > 1:
            raise ValueError(f'"{key}" is given twice in one object')
    return dict(pairs)


def _json_fault(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not rest:
        return "it is empty."
    advice = f"{error.msg}."
    if rest.startswith(("//", "/*", "#")):
        advice = 'JSON has no comments. Use a key that starts with _, such as "_note".'
    elif re.match(r".?,\s*[]}]", before[-1:] + rest):
        advice = "Remove the comma after the last item."
    return f"line {error.lineno}, at {rest.partition(chr(10))[0][:30]!r}. {advice}"
