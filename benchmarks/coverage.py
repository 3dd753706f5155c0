"""How often the posterior's 95% ellipses hold a known deformation from the independent sampler.

    python -m benchmarks.coverage [--seeds 5]

The target is the source read through the true map, plus noise. Figures are over the foreground, averaged over seeds.
"""

import argparse
from functools import cache

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.stats import chi2

import mermaid_sepda as sepda

from . import cases
from .registration import brain_pair


def read(image, points):
    return map_coordinates(image, points, order=3, mode="nearest")


def noise_fields(name):
    if name == "narrow":  # finer than the kernel can follow
        return sepda.GaussianNoise(sepda.square_lattice(0.06, (1, 1), margin=0.13), 0.03, 0.004)
    return cases.true_noise(name)


@cache
def residual(name):
    """What is left of the brain pair's target by our registration, or by mermaid's."""
    source, target = brain_pair()
    if name == "our residual":
        return target - sepda.register(source, target).warped
    still = sepda.GaussianNoise([[0.5, 0.5]], 0.1, 0.0)
    return target - read(source, cases.traced_maps(cases.scene().momentum, still, 1, 0)[0])


def trial(image, fields, drift, noise, seed):
    """The share of the foreground that is covered, the median standard deviation and the rms error, in pixels."""
    scene, rng = cases.scene(image), np.random.default_rng(seed)
    truth = cases.traced_maps(scene.momentum * drift, noise_fields(fields), 1, seed)[0]
    source, clean = scene.template, read(scene.template, truth)
    if noise == "both noisy":
        source, noise = source + rng.normal(0, 0.04, source.shape).astype(np.float32), 0.04
    added = residual(noise) if isinstance(noise, str) else rng.normal(0, noise, clean.shape)
    post, foreground = sepda.posterior(sepda.register(source, clean + added)), clean > 0.1
    errors = (post.map * post.grid.scale - truth)[:, foreground].T
    distances = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(post.covariance[foreground]), errors)
    return (distances < chi2.ppf(0.95, 2)).mean(), np.median(post.sd[foreground]), np.sqrt(np.square(errors).mean())


ROWS = [
    ("brain", "gaussian_hexagonal", True, 0.05),
    ("brain", "gaussian_hexagonal", True, 0.02),
    ("brain", "gaussian_hexagonal", False, 0.03),
    ("brain", "bspline_hexagonal", True, 0.03),
    ("brain", "sinusoidal", False, 0.03),
    ("oasis", "gaussian_square", True, 0.03),
    ("head", "gaussian_hexagonal", True, 0.03),
    ("brain", "narrow", False, 0.03),
    ("brain", "gaussian_hexagonal", True, "both noisy"),
    ("brain", "gaussian_hexagonal", True, "our residual"),
    ("brain", "gaussian_hexagonal", True, "mermaid's residual"),
    ("brain", "gaussian_hexagonal", False, "mermaid's residual"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(100, 100 + parser.parse_args().seeds)
    print(f"{'image':6} {'deformation':20} {'drift':6} {'noise':19} covered  (range)   median SD  rms error")
    for row in ROWS:
        covered, sd, error = np.array([trial(*row, seed) for seed in seeds]).T
        print("{:6} {:20} {!s:6} {!s:19}".format(*row), end=" ")
        print(f"{covered.mean():6.1%}  ({covered.min():.0%}-{covered.max():.0%})", end="")
        print(f"  {sd.mean():6.3f} px  {error.mean():6.3f} px", flush=True)


if __name__ == "__main__":
    main()
