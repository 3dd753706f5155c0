"""Wall time and peak memory of each feature through each interface, from 64^2 to 1 mm volumes.

    python -m benchmarks.matrix [--size SIZE ...] [--feature NAME ...] [--interface NAME ...] [--threads N]

The 1 mm rows take half of the time, and need 8 GB of temporary disk. Each cell is one run in a process of its
own. Functions and models start with the libraries loaded, and their memory includes those and the inputs. A command's
time includes its start-up, reading and writing. Cohorts come from `simulate`, so an error shown here says that the work
was done; `benchmarks.accuracy` judges accuracy.
"""

import argparse
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import matrix_jobs
from .matrix_inputs import LABELS, SIZES, Inputs, prepare
from .measure import command, isolated, row, table

FEATURES = ("simulate", "estimate", "register", "posterior", "reading", "writing", "report")
HEADINGS = ("Interface", "Mode", "Size", "Images", "Profiles", "Seconds", "GB", "Outcome")
INTERFACES = ("function", "model", "command")
SMALL, USUAL, FINE, SOLID = ("64", 100, 4), ("128", 200, 16), ("512", 50, 16), ("64x3", 20, 8)
FULL, FULL_FEW = ("1mm", 100, 27), ("1mm", 10, 27)


@dataclass(frozen=True)
class Cell:
    feature: str
    interface: str
    size: str
    count: int = 0
    profiles: int = 4
    mode: str = ""

    def needs(self):
        wanted = {
            "cohort": self.feature in ("estimate", "reading", "writing", "report"),
            "visits": self.mode in matrix_jobs.PAIRED,
            "files": self.interface == "command" or self.feature == "reading",
        }
        return [name for name, needed in wanted.items() if needed]

    def run(self, scratch, threads, limit):
        inputs = Inputs(scratch, self.size, self.count, self.profiles)
        ready = isolated(prepare, inputs, self.needs(), threads=threads)
        if ready.seconds is None:
            return ["", "", f"in making the inputs: {ready.note}"]
        job = getattr(matrix_jobs, f"{self.feature}_{self.interface}")
        if self.interface != "command":
            return isolated(job, inputs, self.mode, threads=threads, limit=limit).columns()
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            return command(*job(inputs, self.mode), "--out", out, limit=limit).columns()


def cells(feature, interface, problems, modes=("",)):
    return [Cell(feature, interface, *problem, mode=mode) for problem in problems for mode in modes]


def cross_section():
    sizes, extremes = [SMALL, USUAL, FINE, SOLID], [("128", 10, 16), ("128", 200, 4), ("128", 50, 500)]
    many, pairs = ("128", 5000, 16), [(size,) for size in SIZES]
    one_target = [f"{model}, one target" for model in ("sepda_moment", "sepda_stochastic", "sepda_moment_image")]
    return [
        *cells("simulate", "function", [*sizes, *extremes, many, ("64x3", 10, 500), FULL_FEW]),
        *cells("simulate", "model", [*sizes, FULL_FEW]),
        *cells("simulate", "command", [*sizes, FULL_FEW]),
        *cells("estimate", "function", [*sizes, *extremes], ["known"]),
        *cells("estimate", "function", [many, FULL], ["streamed"]),
        *cells("estimate", "function", [USUAL], list(matrix_jobs.MODES)[2:]),
        *cells("estimate", "function", [SOLID], ["template unknown", "nothing given"]),
        *cells("estimate", "model", [*sizes, FULL_FEW], ["known"]),
        *cells("estimate", "model", [USUAL], ["drift unknown", "multi-scale", one_target[0]]),
        *cells("estimate", "model", [SMALL], one_target[1:]),
        *cells("estimate", "command", [*sizes, FULL_FEW], ["known"]),
        *cells("estimate", "command", [USUAL], ["nothing given"]),
        *[cell for interface in INTERFACES for cell in cells("register", interface, pairs)],
        *[cell for interface in INTERFACES for cell in cells("posterior", interface, pairs)],
        *cells("reading", "function", [*sizes, FULL_FEW]),
        *cells("writing", "function", [*sizes, FULL_FEW]),
        *cells("report", "function", [*sizes, FULL_FEW]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--feature", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--interface", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--limit", type=float, default=240, help="seconds allowed for a cell")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    chosen = [cell for cell in cross_section() if cell.size in options.size and cell.interface in options.interface]
    print(f"{options.threads} thread(s)")
    with tempfile.TemporaryDirectory() as scratch:
        for feature in options.feature:
            if group := [cell for cell in chosen if cell.feature == feature]:
                table(feature.capitalize(), *HEADINGS)
            for cell in group:
                found = cell.run(Path(scratch), options.threads, options.limit)
                counts = (cell.count, cell.profiles) if cell.count else (2, "")
                row(cell.interface, cell.mode, LABELS[cell.size], *counts, *found)


if __name__ == "__main__":
    main()
