"""`report.html`: one page that needs no other file."""

import base64
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from .tables import Columns, as_text

MOST_ROWS = 200
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { max-width: 100% } figure { margin: 2rem 0 } figcaption, dt, footer { color: #555 }
footer { margin-top: 2rem; font-size: 13px } summary { cursor: pointer }
dl { display: grid; grid-template-columns: max-content auto; gap: .2rem 1.5rem } dd { margin: 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .1rem .6rem; text-align: right } th { border-bottom: 1px solid #888 }
"""


def write_page(
    path: Path,
    title: str,
    summary: Mapping[str, str],
    figures: Mapping[Path, str],
    tables: Mapping[str, Columns],
    record: Mapping[str, Any],
) -> None:
    """`figures` gives the caption of each PNG file, and `tables` the columns of each CSV file."""
    parts = [f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>']
    parts += [f"<style>{STYLE}</style><h1>{escape(title)}</h1><dl>"]
    parts += [*(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in summary.items()), "</dl>"]
    for number, (file, caption) in enumerate(figures.items(), 1):
        pixels = base64.b64encode(file.read_bytes()).decode()
        image = f'<img alt="{escape(file.stem)}" src="data:image/png;base64,{pixels}">'
        parts.append(f"<figure>{image}<figcaption><b>Figure {number}.</b> {escape(caption)}</figcaption></figure>")
    for name, columns in tables.items():
        rows = list(zip(*columns.values(), strict=True))
        count = f"{len(rows)} rows" + (f", the first {MOST_ROWS} here" if len(rows) > MOST_ROWS else "")
        parts.append(f"<details><summary>{escape(name)} ({count})</summary><table>")
        for tag, row in [("th", columns), *(("td", row) for row in rows[:MOST_ROWS])]:
            parts.append("<tr>" + "".join(f"<{tag}>{escape(as_text(cell))}</{tag}>" for cell in row) + "</tr>")
        parts.append("</table></details>")
    versions = ", ".join(f"{name} {number}" for name, number in record.get("versions", {}).items())
    parts.append(f"<footer>Made with {escape(versions)}; seed {record.get('seed')}. See result.json.</footer>")
    path.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
