"""How near `estimate` comes to the true amplitudes, on cohorts from the independent sampler.

    python -m benchmarks.accuracy [SECTION ...] [--seeds N]

Every fit is a cold start. An error is |fitted - true| / |true| over the amplitudes, as a mean over the seeds.
"""

import argparse
import time

import numpy as np

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.noise.covariance import summed_norm

from . import cases
from .cases import CASES, cohort, corrupted, relative_error, scene, true_noise

SCENES = ("brain", "oasis", "head")


def row(name, results):
    errors, seconds = np.array(results).T
    spread = f"(sd {errors.std(ddof=1):.4f}, worst {errors.max():.4f})" if len(errors) > 1 else ""
    print(f"{name:58} {errors.mean():.4f}  {spread}  {np.median(seconds):5.1f} s", flush=True)


def trial(truth, template, images, momentum, **options):
    start = time.perf_counter()
    fit = sepda.estimate(template, images, truth.with_amplitudes(None), momentum, **options)
    return relative_error(fit.noise.amplitudes, truth.amplitudes), time.perf_counter() - start


def known(seeds, names=SCENES, **options):
    """The paper's four cases with the template and the drift given."""
    for name in names:
        s = scene(name)
        for case in CASES:
            truth = true_noise(case)
            cohorts = (cohort(s.template, s.momentum, truth, seed=seed) for seed in seeds)
            label = f"{name}, {case} {options.get('method', '')}"
            row(label, [trial(truth, s.template, images, s.momentum, **options) for images in cohorts])


def moments(seeds):
    """The same by matching the mean image, and the variance image."""
    for method in ("mean", "variance"):
        known(seeds, ["brain"], method=method)


def unknown(seeds):
    """Gaussian hexagonal noise with intensity differences, or without the drift or the template."""
    truth = true_noise(CASES[0])
    for name in SCENES:
        s, results = scene(name), {}
        for seed in seeds:
            images = cohort(s.template, s.momentum, truth, seed=seed)
            for label, arguments in {
                "10% gain, 5% bias field, 0.03 pixel noise": (s.template, corrupted(images, seed), s.momentum),
                "drift unknown": (s.template, images, None),
                "template and drift unknown": (None, images, None),
            }.items():
                results.setdefault(label, []).append(trial(truth, *arguments))
        for label, found in results.items():
            row(f"{name}, {label}", found)


def coverage(seeds):
    """The share of 95% intervals that hold the truth, over disjoint cohorts of 50 images."""
    truth = true_noise(CASES[0])
    for name in SCENES:
        s, amplitudes, voxels = scene(name), [], []
        maps = np.concatenate([cases.traced_maps(s.momentum, truth, 500, seed) for seed in range(5)])
        true_sd = np.sqrt(maps.var(0).mean(0))
        for seed in seeds:
            for images in np.split(cohort(s.template, s.momentum, truth, seed=seed), 10):
                fit = sepda.estimate(s.template, images, truth.with_amplitudes(None), s.momentum)
                amplitudes.append(within(truth.amplitudes, fit.amplitude_intervals))
                voxels.append(within(true_sd, fit.displacement_sd_interval)[true_sd > 0.25].mean())
        print(f"{name}: amplitudes {np.mean(amplitudes):.3f}, displacement map {np.mean(voxels):.3f}", flush=True)


def within(values, limits):
    return (limits[..., 0] <= values) & (values <= limits[..., 1])


def centres(seeds):
    """The paper's Experiment B: its error (29) with centres and widths learned, over that of the fixed lattice."""
    truth, lattice = cases.three_gaussians(), true_noise(CASES[0]).with_amplitudes(None)
    for name in SCENES:
        s, results = scene(name), {}
        grid = Grid(s.template.shape)
        for seed in seeds:
            images, errors = cohort(s.template, s.momentum, truth, seed=seed), {}
            for learn in ((), ("centres",), ("centres", "width")):
                start = time.perf_counter()
                fit = sepda.estimate(s.template, images, lattice, s.momentum, learn=learn)
                errors[learn] = float((summed_norm(fit.noise, grid) - summed_norm(truth, grid)).square().sum())
                results.setdefault(learn, []).append((errors[learn] / errors[()], time.perf_counter() - start))
        for learn, found in list(results.items())[1:]:
            row(f"{name}, {' and '.join(learn)} learned, over fixed", found)


def longitudinal(seeds):
    """200 subjects with their own OASIS baselines, seen after 0.5 to 1.5 units of time."""
    truth, momentum, results = true_noise(CASES[0]), scene().momentum / 2, {}
    baselines, times = cases.oasis()[np.arange(200) % 70], np.repeat([0.5, 0.75, 1.0, 1.25, 1.5], 40)
    baselines *= np.linspace(1, 1.1, 200, dtype=np.float32)[:, None, None]  # or the repeats would be one person
    for seed in seeds:
        images = cases.follow_ups(baselines, times, momentum, truth, seed)
        for label, drift in (("drift known", momentum), ("drift unknown", None)):
            results.setdefault(label, []).append(trial(truth, baselines, images, drift, intervals=times))
    for label, found in results.items():
        row(f"longitudinal, {label}", found)


def strong(seeds):
    """Gaussian hexagonal noise of a quarter, twice and three times the paper's size."""
    s, usual = scene(), true_noise(CASES[0])
    for factor in (0.25, 2, 3):
        truth = usual.with_amplitudes(factor * usual.amplitudes)
        cohorts = (cohort(s.template, s.momentum, truth, seed=seed) for seed in seeds)
        row(f"amplitudes times {factor}", [trial(truth, s.template, images, s.momentum) for images in cohorts])


def volume(seeds):
    """200 images of 64^3 with 27 profiles. The independent sampler takes minutes for each seed."""
    s, truth = cases.volume()
    cohorts = (cohort(s.template, s.momentum, truth, 200, seed, steps=16) for seed in seeds)
    row("3D", [trial(truth, s.template, images, s.momentum) for images in cohorts])


SECTIONS = {f.__name__: f for f in (known, moments, unknown, coverage, centres, longitudinal, strong, volume)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for section in arguments.sections:
        print(f"\n{SECTIONS[section].__doc__}")
        SECTIONS[section](range(arguments.seeds))
