"""What an interrupted run leaves for its continuation: arrays in `.npz` files, each there in full or not at all."""

import hashlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..parallel import Client, in_order, threads_of
from .durable import written
from .record import plain


def save_arrays(path: Path, arrays: Sequence[Any]) -> None:
    with written(path) as partial, open(partial, "wb") as file:
        np.savez(file, *map(plain, arrays))


def load_arrays(path: Path) -> list[NDArray[Any]]:
    with np.load(path) as arrays:
        return [arrays[name] for name in arrays.files]


def digest(*parts: Any) -> str:
    """A fingerprint of arrays, tensors, and values that their `repr` spells out."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | Tensor):
            total.update(np.ascontiguousarray(plain(part)).data)
            part = tuple(part.shape)
        total.update(repr(part).encode(errors="backslashreplace"))
    return total.hexdigest()[:32]


def digest_files(files: Iterable[Path]) -> str:
    """A fingerprint of the files' names and contents, in their order."""
    total = hashlib.sha256()
    for file in files:
        total.update(os.fsencode(file.name) + b"\0")
        with open(file, "rb", buffering=0) as opened:
            while chunk := opened.read(2**18):
                total.update(chunk)
    return total.hexdigest()[:32]


@dataclass(frozen=True)
class _Future:
    result: Callable[[], tuple[Tensor, ...]]


class Journal:
    """A client that keeps each task's tuple of tensors in `folder`, and on a later run reads it back instead.

    A task is known by the tensors given to it and to all tasks before it. Results must be asked for in order.
    New tasks run on `cluster`, or else on this machine's threads.
    """

    def __init__(self, folder: Path, like: Tensor, cluster: Client | None = None) -> None:
        self.folder, self.like, self.cluster = folder, like, cluster
        self._key, self._left = "", 0
        self._waiting: list[tuple[Any, ...]] = []

    def submit(self, function: Callable[..., Any], /, *args: Any) -> _Future:
        self._key = digest(self._key, function.__qualname__, *(arg for arg in args if isinstance(arg, Tensor)))
        file = self.folder / f"{self._key}.npz"
        if file.exists():
            return _Future(lambda: tuple(torch.from_numpy(a).to(self.like.device) for a in load_arrays(file)))
        if self.cluster is None:
            self._waiting.append((function, *args))
        fetch = self._next_here if self.cluster is None else self.cluster.submit(function, *args).result

        def kept() -> tuple[Tensor, ...]:
            tensors = tuple(tensor.contiguous() for tensor in fetch())  # as they are read back, so that rounding agrees
            save_arrays(file, tensors)
            return tensors

        return _Future(kept)

    def nthreads(self) -> dict[str, int]:
        return {"cluster": threads_of(self.cluster)}

    def _next_here(self) -> Any:
        if not self._left:
            tasks, self._waiting = self._waiting, []
            self._left = len(tasks)
            self._results: Iterator[Any] = in_order(operator.call, tasks, len(tasks), self.like)
        self._left -= 1
        if self._left:
            return next(self._results)
        (last,) = self._results  # run to its end, where it hands the threads back
        return last
