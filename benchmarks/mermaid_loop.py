"""Runs models through mermaid's `RegisterImagePair`, as a user's script does.

    python -m benchmarks.mermaid_loop [--seeds N] [--scenes NAME ...]

As a program: how near mermaid's optimizers come to the true amplitudes and drift from a cold start, beside `estimate`,
and what a warm start costs.
"""

import argparse
import time
from copy import deepcopy

import numpy as np
import torch

import mermaid_sepda as sepda
from mermaid_sepda.geometry.foreground import foreground
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.quiet import quiet
from mermaid_sepda.plugin.settings import NoiseSettings

from . import cases
from .measure import row, table

COLD_RUNS = ("lbfgs_ls", 50), ("lbfgs_ls", 200), ("adam", 200), ("sgd", 200)


HASTY = {
    "name": "sgd",
    "sgd": {"individual": {"lr": 0.1}, "shared": {"lr": 0.1}},
    "single_scale": {"nr_of_iterations": 100, "rel_ftol": 1e-7},
}
"""What mermaid's demo asks of the optimizer."""


def run_model(model, sources, targets, momentum=None, sections=None, optimizer=None, **options):
    """The finished pair, for `sources` and `targets` `[n, *grid]`. `sections` go in `model.registration_model`."""
    from mermaid.module_parameters import ParameterDict
    from mermaid.simple_interface import RegisterImagePair

    params, pair = ParameterDict(), RegisterImagePair()
    params.ext = {"model": {"registration_model": sections or {}}, "optimizer": deepcopy(optimizer or {})}
    if momentum is not None:
        pair.set_model_parameters({"m": torch.from_numpy(momentum)[None]})
    spacing = np.array(Grid(sources.shape[1:]).step)
    images = sources[:, None], targets[:, None]
    pair.register_images(*images, spacing, model, params=params, visualize_step=None, **options)
    return pair


def described(noise):
    return NoiseSettings.describing(noise).model_dump(exclude_none=True)


def fit_noise(template, targets, layout, momentum, model="sepda_moment", **options):
    """The noise that `model` fits. A `momentum` that is not None is frozen."""
    sections = {"noise": described(layout), "momentum": {"freeze": momentum is not None}}
    return sepda.fitted_noise(run_model(model, template[None], targets, momentum, sections, **options))


def network(model, shape, sections):
    """The forward model alone, from mermaid's factory."""
    from mermaid.model_factory import ModelFactory
    from mermaid.module_parameters import ParameterDict

    params, size, spacing = ParameterDict(), np.array([1, 1, *shape]), np.array(Grid(shape).step)
    params.ext = {"registration_model": {"type": model, **sections}}
    return ModelFactory(size, spacing, size, spacing).create_registration_model(model, params)[0]


def errors(scene, truth, amplitudes, momentum):
    """The relative error of the amplitudes, and that of the drift's map in voxels rms over the anatomy."""
    still, grid = sepda.SinusoidalNoise(1, 0.0), Grid(scene.template.shape)
    found, true = (sepda.simulate(scene.template, still, m, seed=0).maps[0] for m in (momentum, scene.momentum))
    squares = grid.to_index(torch.from_numpy(found - true)).square().sum(0).numpy()
    return cases.relative_error(amplitudes, truth.amplitudes), np.sqrt(squares[foreground(scene.template)].mean())


def cold_errors(scene, truth, images, optimizer, iterations):
    sections = {"noise": described(truth.layout()), "estimation": {"warm_start": False}}
    options = {"optimizer_name": optimizer, "nr_of_iterations": iterations}
    with quiet():
        pair = run_model("sepda_moment", scene.template[None], images, None, sections, **options)
    momentum = pair.get_model_parameters()["m"].detach()[0].cpu().numpy()
    return errors(scene, truth, sepda.fitted_noise(pair).amplitudes, momentum)


def warm_cost(scene, truth, images):
    """The least processor seconds of `estimate` and of a warm run under `HASTY`, and the latter's iterations."""
    sections, seconds = {"noise": described(truth.layout())}, []
    for _ in range(4):
        start = time.process_time()
        sepda.estimate(scene.template, images, truth.layout())
        between = time.process_time()
        with quiet():
            pair = run_model("sepda_moment", scene.template[None], images, None, sections, HASTY)
        seconds.append((between - start, time.process_time() - between))
    return *np.min(seconds, 0), len(pair.get_history()["energy"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scenes", nargs="+", default=["brain", "oasis", "head"], choices=["brain", "oasis", "head"])
    options, truth = parser.parse_args(), cases.true_noise(cases.CASES[0])
    title = (
        f"Cold starts with the drift unknown: means over {options.seeds} cohort(s), and the worst ratio to `estimate`"
    )
    table(title, "Template", "Method", "Amplitude error", "Drift error (px)", "Worst ratios")
    for name in options.scenes:
        scene, found = cases.scene(name), {}
        for seed in range(options.seeds):
            images = cases.cohort(scene.template, scene.momentum, truth, seed=seed)
            fit = sepda.estimate(scene.template, images, truth.layout())
            found.setdefault("`estimate`", []).append(errors(scene, truth, fit.noise.amplitudes, fit.momentum))
            for run in COLD_RUNS:
                found.setdefault("`{}`, {} iterations".format(*run), []).append(cold_errors(scene, truth, images, *run))
        for method, values in found.items():
            worst = (np.array(values) / found["`estimate`"]).max(0)
            row(name, method, *[f"{x:.3f}" for x in np.mean(values, 0)], "{:.2f}, {:.2f}".format(*worst))
    table("A warm start that is allowed 100 steps of `sgd`", "Template", "`estimate` (s)", "Run (s)", "Ratio", "Steps")
    for name in options.scenes:
        scene = cases.scene(name)
        alone, run, steps = warm_cost(scene, truth, cases.cohort(scene.template, scene.momentum, truth))
        row(name, f"{alone:.2f}", f"{run:.2f}", f"{run / alone:.2f}", steps)


if __name__ == "__main__":
    main()
