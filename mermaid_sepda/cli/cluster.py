"""`--scheduler`: a Dask cluster as the client of a command."""

import contextlib
import logging
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from ..errors import InputError
from ..parallel import Client

CONNECT_SECONDS = 20
DESERTED_SECONDS = 20  # long enough for a nanny to start a dead worker again
POLL_SECONDS = 2


@dataclass(frozen=True)
class _Task:
    """A future whose `result` does not wait for ever once no worker is left."""

    future: Any
    client: Any

    def result(self) -> Any:
        attended = monotonic()
        while monotonic() - attended < DESERTED_SECONDS:
            with contextlib.suppress(TimeoutError):
                return self.future.result(POLL_SECONDS)
            if self.future.status == "error":
                raise self.future.exception()
            if self.client.nthreads():
                attended = monotonic()
        raise ConnectionError(f"All workers of {self.client.scheduler.address} have died, and none has joined since.")


class _Cluster:
    """Sends the function and its first argument ahead once they recur, since they hold what all batches share.

    They go as tasks of their own. Unlike scattered data, those are computed again when a worker dies.
    """

    def __init__(self, client: Any) -> None:
        self.client = client
        self._last: dict[int, tuple[Any, Any]] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any) -> Any:
        leading = [self._shared(place, value) for place, value in enumerate((function, *args[:1]))]
        return _Task(self._send(operator.call, *leading, *args[1:]), self.client)

    def nthreads(self) -> dict[str, int]:
        return dict(self.client.nthreads())

    def _shared(self, place: int, value: Any) -> Any:
        last, future = self._last.get(place, (None, None))
        future = (future or self._send(operator.itemgetter(0), [value])) if value is last else None
        self._last[place] = value, future
        return future or value

    def _send(self, *task: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(*task, pure=False)  # no task repeats, so none is worth hashing


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Client | None]:
    """The cluster at `address`, or the one that a scheduler file of that name describes. None without an address."""
    if address is None:
        yield None
        return
    try:
        import distributed
        from distributed.comm import CommClosedError
    except ImportError as error:
        raise InputError('--scheduler needs Dask. In the project\'s folder, run: pip install ".[dask]"') from error
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL + 1)  # what it would log is raised too
    if address.endswith(".json") and not Path(address).is_file():
        raise InputError(f"--scheduler {address}: there is no such scheduler file.")
    where = {"scheduler_file" if Path(address).is_file() else "address": address}
    try:
        client: Any = distributed.Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address} cannot be reached: {error}.") from error
    with client:
        try:
            if not client.nthreads():
                print(f"Waiting for a worker to join {address} ...", file=sys.stderr)
                client.wait_for_workers(1)
            yield _Cluster(client)
        except distributed.KilledWorker as error:
            raise ConnectionError(f"The workers of {address} keep dying on one task. Give them more memory.") from error
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError) as error:
            raise ConnectionError(f"The connection to {address} was lost.") from error
        except ModuleNotFoundError as error:
            raise ConnectionError(f"The workers of {address} need this same environment: {error}.") from error
