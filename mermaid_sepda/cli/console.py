"""What the commands show while they work and when they are done."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from ..report.folder import ResultFolder

Item = TypeVar("Item")
TICKS = 1000
BAR = "{desc:12}{percentage:3.0f}% |{bar:30}| {remaining} left"


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """A bar with the time remaining, on a terminal only. Call what it yields with the share that is done."""
    with tqdm(desc=label, total=TICKS, disable=None, leave=False, smoothing=0, miniters=1, bar_format=BAR) as bar:
        yield lambda share: bar.update(max(0, round(share * TICKS) - bar.n))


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
