"""`simulate` and `estimate` side by side with the published method, mermaid and torchsde, and how they scale.

    python -m benchmarks.speed [SECTION ...] [--threads N] [--full]

Unless a table says otherwise: the paper's brain at 128 x 128, its Gaussian hexagonal noise, 500 images, and medians of
three runs in this one process after one to warm up. The section `loop` runs only when named.
"""

import argparse
import os
from functools import cache, partial
from inspect import signature

import numpy as np
import torch
from scipy.ndimage import zoom

import mermaid_sepda as sepda
from mermaid_sepda.dynamics.flow import Flow, Model
from mermaid_sepda.dynamics.paths import SeededPaths
from mermaid_sepda.dynamics.resolution import first_nodes
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.spline import Spline
from mermaid_sepda.plugin.quiet import quiet

from . import cases, peers
from .baseline import particle_sampler
from .measure import MALLOC, isolated, median_seconds, restart_with, row, seconds, table
from .mermaid_loop import fit_noise

CASE, COUNT, STEPS = "gaussian_hexagonal", 500, signature(sepda.simulate).parameters["steps"].default


class Problem:
    """The case, optionally enlarged to `side` pixels, and our three ways of working on it."""

    def __init__(self, side=128):
        self.scene, self.truth, self.grid = cases.scene(), cases.true_noise(CASE), Grid((side, side))
        self.template = zoom(self.scene.template, side / 128, order=1)
        self.momentum = zoom(self.scene.momentum, (1, side / 128, side / 128), order=1)
        self.layout, drift = self.truth.with_amplitudes(None), torch.from_numpy(self.momentum)
        self.model = Model(self.grid, sepda.GaussianKernel(), self.truth, drift, drift)

    def simulate(self, count=COUNT, **options):
        return sepda.simulate(self.template, self.truth, self.momentum, count=count, seed=0, **options)

    def increments(self, count, steps=STEPS):
        """Those that `simulate` draws, `[count, steps, processes]`."""
        return SeededPaths(self.model, 0, steps, range(count)).draw(0, range(count))

    def estimate(self, images):
        return sepda.estimate(self.template, images, self.layout, self.momentum).noise

    def in_mermaid(self, images, known=True, **options):
        with quiet():
            return fit_noise(self.template, images, self.layout, self.momentum if known else None, **options)

    def cohort(self):
        return cases.cohort(self.template, self.momentum, self.truth, COUNT)

    def pixels(self, difference):
        """The rms length of a difference of maps."""
        return f"{self.grid.to_index(difference).square().sum(1).mean().sqrt():.4f}"


def sampler(p, full):
    with quiet():
        works = peers.published_sample(p.scene, CASE), p.simulate, partial(p.simulate, steps=peers.PUBLISHED_STEPS)
    published, *ours = median_seconds(*works)
    table("Sampling", "Method", "Increments", "ms an image", "Speed-up", "Map error (px rms)")
    row("published", peers.PUBLISHED_STEPS, f"{published * 1e3:.0f}", "", "")
    sigma, paths = cases.fields(p.truth, p.grid), 12
    for steps, time in zip((STEPS, peers.PUBLISHED_STEPS), ours, strict=True):
        parts = max(1, 64 // steps)
        increments = p.increments(paths, steps).repeat_interleave(parts, 1) / parts
        traced = particle_sampler.inverse_maps(p.model.momentum, sigma, p.grid.step, increments)
        error = p.pixels(torch.from_numpy(p.simulate(paths, steps=steps).maps) - traced)
        row("`simulate`", steps, f"{time / COUNT * 1e3:.3f}", f"{published * COUNT / time:.0f}x", error)
    print(f"\nThe error is over the first {paths} timed paths, against the independent sampler on the same increments,")
    print("which it follows in at least 64 steps.")


def limit(p, full):
    points, image = p.grid.to_index(torch.from_numpy(p.simulate(16).maps)), torch.from_numpy(p.template)
    spline, corners, rounds = Spline(image), (points.movedim(1, -1) / 63.5 - 1).flip(-1), COUNT / len(points)
    bicubic = partial(torch.nn.functional.grid_sample, mode="bicubic", align_corners=True)
    whole, write, read, peer = median_seconds(
        p.simulate,
        lambda: torch.empty(COUNT, 3, *p.grid.shape).fill_(1),
        lambda: spline(points),
        lambda: bicubic(image.expand(len(points), 1, -1, -1), corners),
    )
    table("The sampler against this machine's limit", "Work", "ms an image", "`simulate` over this")
    for name, time in {
        "`simulate`": whole,
        "filling its images and maps with a constant": write,
        "reading the template at given maps, by our cubic spline": read * rounds,
        "the same by torch's bicubic `grid_sample`": peer * rounds,
        "limit: filling, and the faster reading": write + min(read, peer) * rounds,
    }.items():
        row(name, f"{time / COUNT * 1e3:.3f}", f"{whole / time:.1f}x")


@cache
def published_row(p, full):
    """The published fit's time, and its line of a table."""
    with quiet():
        fit, found = peers.published_fit(p.scene, CASE, p.cohort().mean(0)), []
    if full:
        time, how = seconds(lambda: found.append(fit(peers.PUBLISHED_ITERATIONS))), "80 Adam iterations"
    else:
        time = min(seconds(lambda: fit(1)) for _ in range(3)) * peers.PUBLISHED_ITERATIONS
        how = "the fastest of 3 Adam iterations, times 80"
    error = f"{cases.relative_error(found[0], p.truth.amplitudes):.3f}" if full else ""
    return time, (f"published: {how}", f"{time:.0f}", "", error)


def fit_table(title, p, full, fits):
    published, line = published_row(p, full)
    table(title, "Method", "Seconds", "Speed-up", "Amplitude error")
    row(*line)
    for name, fit in fits.items():
        error = cases.relative_error(fit().amplitudes, p.truth.amplitudes)
        time = np.median([seconds(fit) for _ in range(3)])
        row(name, f"{time:.2f}", f"{published / time:.0f}x", f"{error:.3f}")


def estimator(p, full):
    images = p.cohort()
    fits = {"`estimate`": p.estimate, "`sepda_moment` in mermaid's loop": p.in_mermaid}
    fit_table("Fitting, on the independent sampler's images", p, full, {k: partial(f, images) for k, f in fits.items()})


def loop(p, full):
    cohort = p.cohort()
    every, mean = partial(p.in_mermaid, cohort), partial(p.in_mermaid, cohort.mean(0, keepdims=True))
    fits = {f"`sepda_moment`, {name}": partial(every, optimizer_name=name) for name in ("lbfgs_ls", "adam", "sgd")}
    fits["`sepda_moment`, multi-scale"] = partial(every, use_multi_scale=True)
    fits["`sepda_moment`, momentum unknown"] = partial(every, known=False)
    for model in ("sepda_moment", "sepda_stochastic", "sepda_moment_image"):
        fits[f"`{model}`, the mean image as the one target"] = partial(mean, model=model)
    fits["`sepda_moment`, the mean image, momentum unknown"] = partial(mean, known=False)
    fit_table("Fitting in mermaid's loop", p, full, fits)


def one_job(watch, name):
    p = Problem()
    if name == "published sampler":
        peers.published_sample(p.scene, CASE)()
    elif name == "published fit, one iteration":
        peers.published_fit(p.scene, CASE, p.template)(1)
    elif name == "`simulate`":
        p.simulate()
    else:
        (p.estimate if name == "`estimate`" else p.in_mermaid)(p.cohort())


def memory(p, full):
    table("Peak memory of a new process, with its libraries and inputs", "Job", "GB", "")
    for name in ("published sampler", "`simulate`", "published fit, one iteration", "`estimate`", "mermaid's loop"):
        row(name, *isolated(one_job, name, threads=torch.get_num_threads(), fresh=True).columns()[1:])


def volume(p, full):
    (scene, noise), steps = cases.volume(), peers.MERMAID_STEPS if full else 1
    template, momentum = zoom(scene.template, 2, order=1), zoom(scene.momentum, (1, 2, 2, 2), order=1)
    with quiet():
        shoot = peers.mermaid_shooting(template, momentum, steps)
        theirs = min(seconds(shoot) for _ in range(1 if full else 2)) * peers.MERMAID_STEPS / steps
    times = median_seconds(*[partial(sepda.simulate, template, noise, momentum, count=n, seed=0) for n in (1, 4)])
    table("One image of 128^3, with 27 profiles", "Method", "Seconds", "Speed-up")
    how = "20 steps" if full else "the faster of 2 steps, times its 20"
    row(f"mermaid's `lddmm_shooting_image`, no noise: {how}", f"{theirs:.1f}", "")
    for name, time in (("`simulate`, one sample", times[0]), ("`simulate`, each of 4", times[1] / 4)):
        row(name, f"{time:.2f}", f"{theirs / time:.0f}x")


def stepper(p, full):
    scaled = p.model.scaled_increments(p.increments(32))
    flow = Flow(p.model, first_nodes(p.model))
    exact = Flow(p.model, flow.band.nodes, substeps=16).displacements(scaled)
    works = {
        "ours": partial(flow.displacements, scaled),
        "torchsde, drift and noise as its two terms": partial(peers.torchsde_displacements, flow, scaled),
        "torchsde, the drift hidden in the noise term": partial(peers.torchsde_displacements, flow, scaled, True),
    }
    times = median_seconds(*works.values(), runs=9)
    title = f"Heun steppers on our right-hand side: 32 paths, {STEPS} steps, {flow.band.nodes} nodes"
    table(title, "Stepper", "ms a path", "Over ours", "Error against 16 times the steps (px rms)")
    for (name, work), time in zip(works.items(), times, strict=True):
        row(name, f"{time / len(scaled) * 1e3:.3f}", f"{time / times[0]:.2f}x", p.pixels(work() - exact))


def threads(p, full):
    def using(count, work):
        torch.set_num_threads(count)
        work()

    table("Two threads against one", "Job", "Images", "One (s)", "Two (s)", "Speed-up")
    before = torch.get_num_threads()
    for count in (COUNT, 10 * COUNT):
        images = np.tile(p.cohort(), (count // COUNT, 1, 1))
        for name, work in (("`simulate`", partial(p.simulate, count)), ("`estimate`", partial(p.estimate, images))):
            one, two = median_seconds(partial(using, 1, work), partial(using, 2, work))
            row(name, count, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x")
    torch.set_num_threads(before)


def scaled_job(watch, name, side, count):
    """Images are drawn in parts, or streamed, as they are for a large cohort. The stream goes round 250 images."""
    p, part = Problem(side), 250
    if name == "simulate":
        with watch:
            for first in range(0, count, part):
                p.simulate(min(part, count - first), first=first)
    else:
        images = np.concatenate([p.simulate(50, first=first).images for first in range(0, part, 50)])
        with watch:
            p.estimate(images[i % part] for i in range(count))


def scaling(p, full):
    table("Ten times the images or voxels, one run each", "Job", "Size", "Images", "Seconds", "GB", "", "Time ratio")
    for name in ("simulate", "estimate"):
        base = None
        for side, count in ((128, 250), (128, 2500), (405, 250)):
            found = isolated(scaled_job, name, side, count, threads=torch.get_num_threads())
            base = base or found
            ratio = f"{found.seconds / base.seconds:.1f}x" if found.seconds and base.seconds else ""
            row(f"`{name}`", f"{side}^2", count, *found.columns(), ratio)


SECTIONS = {f.__name__: f for f in (sampler, limit, estimator, stepper, threads, volume, memory, scaling, loop)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS), default=list(SECTIONS)[:-1])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--full", action="store_true", help="run the peers to the end, not a few steps that are scaled")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    restart_with(MALLOC | {"OMP_NUM_THREADS": str(options.threads)})
    for name in MALLOC:  # the processes that measure memory run as a user's would
        del os.environ[name]
    torch.set_num_threads(options.threads)
    with quiet():
        problem = Problem()
    print(f"torch {torch.__version__}, {options.threads} thread(s)")
    for section in options.sections:
        SECTIONS[section](problem, options.full)


if __name__ == "__main__":
    main()
