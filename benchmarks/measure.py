"""Timing, peak memory and Markdown rows for the benchmarks. Memory is read as Linux reports it."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch

MALLOC = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
"""Without these, page faults slow the published method several times over, which would flatter us."""


def restart_with(settings):
    """Starts this program again if its environment lacks `settings`, which libraries read only as they load."""
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(*works, runs=3):
    """The median time of each of `works`, which take turns, after one run of each to warm up."""
    rounds = [[seconds(work) for work in works] for _ in range(runs + 1)]
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


@dataclass(frozen=True)
class Outcome:
    """`seconds` is None for a failure, which `note` then names."""

    seconds: float | None
    gigabytes: float | None
    note: str = ""

    def columns(self):
        return [f"{x:.2f}" if x is not None else "" for x in (self.seconds, self.gigabytes)] + [self.note]


class Stopwatch:
    """`with watch:` marks the part of a job that is timed."""

    seconds = 0.0

    def __enter__(self):
        self.start = time.perf_counter()

    def __exit__(self, *_):
        self.seconds += time.perf_counter() - self.start


def isolated(job, *arguments, limit=600, threads=1, fresh=False):
    """Runs `job(watch, *arguments)`, which may return a note, in a process of its own.

    The process starts as a copy of one that has loaded and used the libraries, unless it is to be `fresh`.
    """
    context = get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload([f"{__package__}.warm"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(sender, threads, job, arguments), daemon=True)
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(limit) else Outcome(None, None, f"**over {limit:g} s**")
    except EOFError:
        process.join()
        return Outcome(None, None, f"**failed**: exit status {process.exitcode}")
    finally:
        process.kill()
        process.join()


def _run(sender, threads, job, arguments):
    from mermaid_sepda.parallel import torch_has_the_cores
    from mermaid_sepda.plugin.quiet import quiet

    torch.set_num_threads(threads)
    with torch_has_the_cores():  # After a fork this restarts the BLAS threads, which spin for a moment.
        time.sleep(0.3)
    watch = Stopwatch()
    try:
        with quiet():
            note = job(watch, *arguments)
    except Exception as error:
        sender.send(Outcome(None, None, _failure(f"{type(error).__name__}: {error}")))
    else:
        kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        sender.send(Outcome(watch.seconds, int(kilobytes) / 2**20, note or ""))


def command(*arguments, limit=600, folder=None):
    """Runs the `sepda` command, start-up included. A `folder` that holds the package runs that copy."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        line = [sys.executable, "-m", "mermaid_sepda", *map(str, arguments)]
        environment = os.environ | ({"PYTHONPATH": folder} if folder else {})
        process = subprocess.Popen(line, stdout=output, stderr=output, cwd=folder, env=environment)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        timer.cancel()
        elapsed = time.perf_counter() - start
        if not process.returncode:
            return Outcome(elapsed, usage.ru_maxrss / 2**20)
        output.seek(0)
        last = [f"wait status {process.returncode}", *output.read().strip().splitlines()][-1]
    return Outcome(None, None, f"**over {limit:g} s**" if elapsed >= limit else _failure(last))


def _failure(message):
    return f"**failed**: {' '.join(message.split())[:160]}"


def table(title, *headings):
    print(f"\n### {title}\n")
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells):
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)
