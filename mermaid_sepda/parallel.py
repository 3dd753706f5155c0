"""Runs batches of work side by side: on a cluster's client, or else on this machine's threads."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import starmap
from typing import Any, Protocol, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

T = TypeVar("T")

MOST_THREADS = 4
"""More than this would wait on the interpreter lock, so further cores go to torch's own threads within each."""
LEAST_BACKLOG = 32
"""Tasks under way at a client. A Dask cluster gets two for each of its threads, if that is more."""
WHEEL_FOLDERS = re.compile(r"(numpy|scipy)[./\\]+(dy)?libs[/\\]")


@contextmanager
def torch_has_the_cores() -> Iterator[None]:
    """Keeps the BLAS of NumPy and SciPy to one thread. Its idle threads spin, which can halve torch's speed."""
    with _blas().limit(limits=1):
        yield


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  # only libraries that are loaded are found

    # Their wheels carry it in a folder of their own, under names that change. Any other BLAS may be torch's too.
    found = ThreadpoolController().select(user_api="blas")
    files = [library["filepath"] for library in found.info()]
    return found.select(filepath=[file for file in files if WHEEL_FOLDERS.search(file)])


class Client(Protocol):
    """Such as a Dask client, or an executor of `concurrent.futures`."""

    def submit(self, function: Callable[..., Any], /, *args: Any) -> Any: ...


def threads_of(client: Client | None) -> int:
    """Of all its workers now, if it tells them as Dask does."""
    return sum(getattr(client, "nthreads", dict)().values())


def in_order(
    function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], count: int, like: Tensor, client: Client | None = None
) -> Iterator[T]:
    """The results of `count` tasks, each the arguments of a pure `function`. Only a few are held at a time."""
    cores = torch.get_num_threads()
    threads = min(cores, count, MOST_THREADS) if like.is_cpu else 1
    if client is not None:
        yield from _submitted(client, function, tasks, max(LEAST_BACKLOG, 2 * threads_of(client)))
    elif threads < 2:
        yield from starmap(function, tasks)
    else:
        # Whole batches in threads of their own scale better than torch splitting each small operation.
        def prepare(recording: bool) -> None:
            torch.set_num_threads(cores // threads)
            torch.set_grad_enabled(recording)

        try:
            torch.set_num_threads(cores // threads)
            with ThreadPoolExecutor(threads, initializer=prepare, initargs=(torch.is_grad_enabled(),)) as pool:
                yield from _submitted(pool, function, tasks, threads + 1)
        finally:
            torch.set_num_threads(cores)


def _submitted(
    client: Client, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], backlog: int
) -> Iterator[T]:
    pending: deque[Any] = deque()
    for task in tasks:
        pending.append(client.submit(function, *task))
        if len(pending) > backlog:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
