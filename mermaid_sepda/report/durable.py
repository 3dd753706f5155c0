"""Files that are whole after a crash or a power cut, and a lock that holds on any file system."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
SYNC_THREADS = 16  # a file system commits the syncs that wait together at once
LEASE_SECONDS = 6.0


@contextlib.contextmanager
def written(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def sync(paths: Iterable[Path]) -> None:
    """Returns once these files, and their names in their folders, are on the disk."""
    files = list(paths)
    with ThreadPoolExecutor(SYNC_THREADS) as pool:
        list(pool.map(_sync, [*files, *{file.parent for file in files}]))


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # a network file system may report a full disk only now
        if error.errno not in NOT_OFFERED:
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def lock(path: Path) -> filelock.BaseFileLock | None:
    """An acquired lock, or None if a living process holds it.

    Lustre and NFS are often mounted without `flock`. There the holder renews a lease, which lapses if it is killed.
    """
    try:
        try:
            return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=0).lock
        except OSError as error:
            if error.errno not in NOT_OFFERED:
                raise
        lease = filelock.SoftFileLease(path.with_suffix(".lease"), lease_duration=LEASE_SECONDS)
        return lease.acquire(timeout=1.5 * LEASE_SECONDS).lock
    except filelock.Timeout:
        return None
