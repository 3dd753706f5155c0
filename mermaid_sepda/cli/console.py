"""What the commands show while they work and when they are done."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import typer

from ..report.folder import ResultFolder

Item = TypeVar("Item")
TICKS = 1000


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """A bar with the time remaining, on a terminal only. Call what it yields with the share that is done."""
    bar: Any = typer.progressbar(length=TICKS, label=label.ljust(12), file=sys.stderr, hidden=not sys.stderr.isatty())
    with bar:
        yield lambda share: bar.update(max(0, round(share * TICKS) - bar.pos))
        bar.update(TICKS - bar.pos)


def tracked(items: Sequence[Item], label: str) -> Iterator[Item]:
    with progress(label) as report:
        for done, item in enumerate(items):
            report(done / len(items))
            yield item


def finish(folder: ResultFolder, record: dict[str, Any], title: str, summary: dict[str, str]) -> None:
    folder.finish(record, title, summary)
    lines = summary | {"Results": str(folder.path), "Report": str(folder.path / "report.html")}
    for name, text in lines.items():
        print(f"{name + ':':{max(map(len, lines)) + 1}} {text}")
