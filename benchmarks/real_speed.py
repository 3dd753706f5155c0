"""The time of each question put to a real cohort, on one thread, and of whole brains.

    python -m benchmarks.real_speed [--ants FOLDER] [PART ...]

FOLDER is what `benchmarks.ants_cohorts` wrote on the same machine. The part "brains" takes six minutes and 6 GB of
temporary disk, so it runs only when named.
"""

import argparse
import tempfile

import numpy as np
import torch

import mermaid_sepda as sepda

from . import anatomy, cases
from .measure import MALLOC, command, isolated, median_seconds, restart_with, row, seconds, table


def _visits():
    images, rows = anatomy.oasis2()
    return images, np.array([x["subject"] for x in rows]), np.array([float(x["days"]) for x in rows]) / 365.25


def fits(ants):
    slices, volumes = anatomy.oasis1()[0], anatomy.hippocampi()[0][0]
    peers = [np.load(f"{ants}/{name}.npz") if ants else None for name in ("oasis1", "hippocampus")]
    table("Fits with nothing given", "Job", "Seconds", "Beside", "Seconds", "Ratio")

    def beside(name, ours, peer, what, key):
        row(name, f"{ours:.3g}", *((what, f"{peer[key]:.3g}", f"{peer[key] / ours:.0f}") if peer else [""] * 3))

    whole, solid = median_seconds(*(lambda x=x: sepda.estimate(None, x) for x in (slices, volumes)))
    beside("196 slices of oasis1", whole, peers[0], "build_template", "seconds")
    beside("60 hippocampi", solid, peers[1], "build_template", "seconds")
    fit = sepda.estimate(None, slices[::2])
    beside("Calibrating the scores, once", seconds(lambda: fit.score(slices[1:2])), None, "", "")
    one, many = median_seconds(lambda: fit.score(slices[1:2]).z_maps, lambda: fit.score(slices[1::2]).z_maps)
    beside("Scoring one slice", one, peers[0], "SyN", "each")
    beside("Scoring each of 98", many / 98, peers[0], "SyN", "each")
    images, subjects, times = _visits()
    across, along = median_seconds(
        lambda: sepda.estimate(None, images),
        lambda: sepda.estimate(None, images, subjects=subjects, times=times),
        runs=1,
    )
    row("368 visits of oasis2", f"{along:.3g}", "the same images as a cohort", f"{across:.3g}", f"{across / along:.2f}")
    torch.set_num_threads(2)
    both = median_seconds(*(lambda x=x: sepda.estimate(None, x) for x in (slices, volumes)))
    for name, two, single in zip(("oasis1", "Hippocampi"), both, (whole, solid), strict=True):
        row(f"{name} on two threads", f"{two:.3g}", "one thread", f"{single:.3g}", f"{single / two:.2f}")
    torch.set_num_threads(1)


def questions(ants):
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


def brains(ants):
    table("Whole brains", "Voxel", "Subjects", "Seconds", "GB", "Outcome")
    for voxel, count in ((2, 10), (1, 10), (1, 100)):
        row(f"{voxel} mm", count, *isolated(_brains, count, voxel, limit=3000).columns())


PARTS = {"fits": fits, "questions": questions, "brains": brains}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--ants", metavar="FOLDER")
    options = parser.parse_args()
    restart_with({"OMP_NUM_THREADS": "1"} | ({} if "brains" in options.parts else MALLOC))
    for part in options.parts or ("fits", "questions"):
        PARTS[part](options.ants)
