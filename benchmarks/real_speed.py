"""The time of each question put to a real cohort, on one thread, and of whole brains.

    python -m benchmarks.real_speed [PART ...]

If SEPDA_ANTS_PYTHON names an interpreter with ANTsPy, that runs between our own runs, which takes seven minutes more.
The parts "people", "brains" and "release" take some minutes each and up to 6 GB of temporary disk, so they run only
when named. The last needs the repository's history.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from functools import partial

import numpy as np
import torch

import mermaid_sepda as sepda

from . import anatomy, cases
from .measure import MALLOC, command, isolated, median_seconds, restart_with, row, seconds, table

RELEASE = "7517e28"


def _visits():
    images, rows = anatomy.oasis2()
    return images, np.array([x["subject"] for x in rows]), np.array([float(x["days"]) for x in rows]) / 365.25


def _by_ants(job):
    """The seconds of a job of `benchmarks.ants_cohorts`, if that can be run."""
    if python := os.environ.get("SEPDA_ANTS_PYTHON"):
        line = python, "-c", f"from benchmarks.ants_cohorts import TIMED; print(TIMED[{job!r}]())"
        threads = {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"}
        return float(subprocess.check_output(line, env=os.environ | threads, stderr=subprocess.DEVNULL).split()[-1])


def fits():
    slices, volumes = anatomy.oasis1()[0], anatomy.hippocampi()[0][0]
    table("Fits with nothing given", "Job", "Seconds", "Beside", "Seconds", "Ratio")

    def beside(name, ours, what, theirs):
        row(name, f"{ours:.3g}", *((what, f"{theirs:.3g}", f"{theirs / ours:.3g}") if theirs else [""] * 3))

    for name, images in {"196 slices of oasis1": slices, "60 hippocampi": volumes}.items():
        job = partial(sepda.estimate, None, images)
        (before,), theirs, (after,) = median_seconds(job), _by_ants(name), median_seconds(job)
        beside(name, (before + after) / 2, "build_template", theirs)
        one, two = median_seconds(job, partial(_on_two_threads, job), runs=5)
        beside("The same on two threads", two, "one thread", one)
    fit = sepda.estimate(None, slices[::2])
    beside("Calibrating the scores, once", seconds(lambda: fit.score(slices[1:2])), "", None)
    one, many = median_seconds(
        lambda: [fit.score(x[None]).z_maps for x in slices[1::2]], lambda: fit.score(slices[1::2]).z_maps
    )
    beside("Scoring a slice by itself", one / 98, "SyN", each := _by_ants("one slice"))
    beside("Scoring each of 98 at once", many / 98, "SyN", each)
    images, subjects, times = _visits()
    across, along = median_seconds(
        lambda: sepda.estimate(None, images),
        lambda: sepda.estimate(None, images, subjects=subjects, times=times),
        runs=1,
    )
    beside("368 visits of oasis2", along, "the same images as a cohort", across)


def _on_two_threads(job):
    torch.set_num_threads(2)
    job()
    torch.set_num_threads(1)


def questions():
    (slices, rows), (images, subjects, times), data = anatomy.oasis1(), _visits(), anatomy.DATA
    table("Questions", "Job", "Seconds")
    fit = sepda.estimate(None, slices, covariates={"age": [float(x["age"]) for x in rows]})
    over_time = sepda.estimate(None, images, subjects=subjects, times=times)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            "An effect's corrected p-map, 196 slices": lambda: fit.effects["age"].p_map,
            "regions": lambda: fit.regions(np.digitize(fit.template, [0.1, 0.4])),
            "sample, 100 slices": lambda: fit.sample(100, 0),
            "forecast, 100 draws": lambda: over_time.forecast(images[:2], times[:2], 4, 100, 0),
            "save, with the report": lambda: fit.save(f"{scratch}/saved"),
            "load_fit": lambda: sepda.load_fit(f"{scratch}/saved"),
        }
        for name, job in jobs.items():
            row(name, f"{seconds(job):.2g}")
        lines = {
            "fit": ("estimate", "--table", data / "oasis1/subjects.csv", "--covariates", "age,sex"),
            "scores": ("score", f"{scratch}/fit", data / "oasis1/axial", "--table", data / "oasis1/subjects.csv"),
        }
        for name, line in lines.items():
            row(
                f"sepda {line[0]} of 196 files, start-up included",
                *command(*line, "--out", f"{scratch}/{name}").columns()[:1],
            )


def _brains(watch, count, voxel):
    """MNI152 under smooth noise, and a swelling of the middle whose standard deviation is 40% in volume."""
    template = cases.volume_pair(voxel)[0]
    extent, offsets = np.array(cases.Grid(template.shape).extent), np.indices((24,) * 3) / 23 - 0.5
    swelling = sepda.FieldNoise(
        (offsets * np.exp(-(offsets**2).sum(0) / 0.015))[None], 0.14, box=[(0, x) for x in extent]
    )
    noise = swelling + sepda.GaussianNoise(sepda.square_lattice(0.25, extent), 0.12, 0.006)
    with tempfile.TemporaryFile() as file:
        for i in range(count):
            np.save(file, sepda.simulate(template, noise, seed=0, first=i, tolerance=0.3).images[0])
        file.seek(0)
        with watch:
            fit = sepda.estimate(None, (np.load(file) for _ in range(count)), spacing=voxel)
    drawn = sepda.simulate(template[::4, ::4, ::4], noise, count=count, seed=0, tolerance=0.3).maps
    true, brain = np.sqrt(drawn.var(0, ddof=1).mean(0)) * fit.grid.scale, template[::4, ::4, ::4] > 0.3
    ratio = np.median((fit.displacement_sd[::4, ::4, ::4] / true)[brain])
    return f"knots {fit.atlas.basis.pitch * fit.grid.scale:.1f} mm apart, SD {ratio:.2f} of the true one"


def _people(watch, copies):
    """Each copy of oasis2 is bent in its own way."""
    images, subjects, times = _visits()
    scans = (anatomy.enlarge(x, (30 + 5 * k, 40), 12, 0.2) for k in range(copies) for x in images)
    names = [f"{name} {k}" for k in range(copies) for name in subjects]
    with tempfile.TemporaryFile() as file:
        for scan in scans:
            np.save(file, scan)
        file.seek(0)
        with watch:
            sepda.estimate(None, (np.load(file) for _ in names), subjects=names, times=np.tile(times, copies))


def people():
    table("Visits, streamed", "People", "Seconds", "GB", "Outcome")
    for copies in (1, 3, 10):
        row(150 * copies, *isolated(_people, copies).columns())


def release():
    """Beside the commit that came before learned noise, in turns."""
    table(f"Two threads, beside {RELEASE}", "Job", "Seconds", "GB", RELEASE, "GB", "Ratio")
    (template,), colin = (anatomy.DATA / "mni152").glob("*.nii.gz"), anatomy.DATA / "colin27/ch2.nii.gz"
    os.environ["OMP_NUM_THREADS"] = "2"
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["git", "archive", RELEASE, "--output", f"{old}/source.tar"], check=True)
        shutil.unpack_archive(f"{old}/source.tar", old)
        line = "uncertainty", template.resolve(), colin.resolve(), "--overwrite", "--out"
        for _ in range(3):
            ours, theirs = (command(*line, f"{old}/out {bool(x)}", folder=x) for x in (None, old))
            ratio = f"{theirs.seconds / ours.seconds:.2f}"
            row("sepda uncertainty at 1 mm", *ours.columns()[:2], *theirs.columns()[:2], ratio)


def brains():
    table("Whole brains", "Voxel", "Subjects", "Seconds", "GB", "Outcome")
    for voxel, count in ((2, 10), (1, 10), (1, 100)):
        row(f"{voxel} mm", count, *isolated(_brains, count, voxel, limit=3000).columns())


PARTS = {"fits": fits, "questions": questions, "people": people, "brains": brains, "release": release}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    restart_with({"OMP_NUM_THREADS": "1"} | ({} if {"people", "brains", "release"} & set(options.parts) else MALLOC))
    for part in options.parts or ("fits", "questions"):
        PARTS[part]()
