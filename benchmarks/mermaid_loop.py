"""The 128 x 128 Gaussian hexagonal fit of 500 images through mermaid's optimizer loop, beside the published method.

    python -m benchmarks.mermaid_loop [--iterations N]

The published fit is 80 Adam iterations that all cost the same, so N of them are timed and scaled to 80. Our time is
the whole `RegisterImagePair.register_images` call, as the median of three after one that compiles and imports.
"""

import argparse
import time

import numpy as np
import torch

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.quiet import quiet
from mermaid_sepda.plugin.settings import NoiseSettings

from .cases import cohort, relative_error, scene, true_noise

CASE = "gaussian_hexagonal"
PUBLISHED_ITERATIONS = 80


def published_seconds(brain, mean, iterations):
    from .baseline import paper_method

    basis, amplitudes = (torch.tensor(x).float() for x in paper_method.profiles(CASE))
    equations = paper_method.Equations(mean.shape, Grid(mean.shape).step)
    moments = paper_method.Moments(equations, basis, torch.full_like(amplitudes, 0.01))
    state = torch.from_numpy(brain.momentum)[None], torch.from_numpy(brain.template)[None, None]
    paper_method.estimate(moments, state, torch.from_numpy(mean), 1)
    start = time.perf_counter()
    paper_method.estimate(moments, state, torch.from_numpy(mean), iterations)
    return (time.perf_counter() - start) * PUBLISHED_ITERATIONS / iterations


def fit(brain, targets, layout, model="sepda_moment", known=True, **options):
    from mermaid.module_parameters import ParameterDict
    from mermaid.simple_interface import RegisterImagePair

    params, pair = ParameterDict(), RegisterImagePair()
    params.ext = {"model": {"registration_model": {"noise": layout, "momentum": {"freeze": known}}}}
    if known:
        pair.set_model_parameters({"m": torch.from_numpy(brain.momentum)[None]})
    images, spacing = (brain.template[None, None], targets[:, None]), np.array(Grid(brain.template.shape).step)
    start = time.perf_counter()
    pair.register_images(*images, spacing, model, params=params, visualize_step=None, **options)
    return time.perf_counter() - start, sepda.fitted_noise(pair).amplitudes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=3)
    iterations = parser.parse_args().iterations
    with quiet():
        brain, truth = scene(), true_noise(CASE)
        images = cohort(brain.template, brain.momentum, truth)
        published = published_seconds(brain, images.mean(0), iterations)
    layout = NoiseSettings.describing(truth.with_amplitudes(None)).model_dump(exclude_none=True)
    mean = images.mean(0, keepdims=True)
    rows = {
        "sepda_moment, 500 targets, lbfgs_ls": (images, {}),
        "  adam": (images, {"optimizer_name": "adam"}),
        "  sgd": (images, {"optimizer_name": "sgd"}),
        "  multi-scale": (images, {"use_multi_scale": True}),
        "  momentum unknown": (images, {"known": False}),
        "sepda_moment, their mean as the target": (mean, {}),
        "  momentum unknown ": (mean, {"known": False}),
        "sepda_stochastic, their mean": (mean, {"model": "sepda_stochastic"}),
        "sepda_moment_image, their mean": (mean, {"model": "sepda_moment_image"}),
    }
    print(f"{'':42} {'seconds':>8} {'speed-up':>9} {'error':>7}")
    print(f"{'published method, 80 Adam iterations':42} {published:8.1f}")
    for name, (targets, options) in rows.items():
        with quiet():
            times, fits = zip(*[fit(brain, targets, layout, **options) for _ in range(4)], strict=True)
        seconds, error = np.median(times[1:]), relative_error(fits[-1], truth.amplitudes)
        print(f"{name:42} {seconds:8.2f} {published / seconds:8.0f}x {error:7.3f}", flush=True)


if __name__ == "__main__":
    main()
