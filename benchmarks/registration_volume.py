"""MNI152 to Colin27 at 2 mm: time and peak memory of registration and covariance, against mermaid's registration.

    python -m benchmarks.registration_volume [--voxel 2] [--mermaid-iterations 3] [--dense]

mermaid runs in a process of its own for few iterations, a lower bound on its time for the 40 that it needs in 2D.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import mermaid_sepda as sepda

from .cases import volume_pair
from .registration import in_mermaid, worst_sd_error


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def mermaid_run(source, target, iterations):
    warped, seconds = in_mermaid(source, target, iterations)
    return seconds, peak_gb(), float(np.square(warped - target).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voxel", type=int, default=2)
    parser.add_argument("--mermaid-iterations", type=int, default=3)
    parser.add_argument("--dense", action="store_true", help="compare with the dense inverse, which takes minutes")
    options = parser.parse_args()
    source, target = volume_pair(options.voxel)
    start = time.perf_counter()
    match = sepda.register(source, target, options.voxel)
    middle = time.perf_counter()
    post = sepda.posterior(match)
    end = time.perf_counter()
    brain = target > 0.2
    print(f"grid {target.shape}; mean squared difference before {np.square(source - target).mean():.5f}")
    print(f"register   {middle - start:6.1f} s  after {np.square(match.warped - target).mean():.5f}", end="")
    print(f"  least determinant {match.jacobian.min():.2f}  {match.message}")
    print(
        f"posterior  {end - middle:6.1f} s  rank {len(post.eigenvalues)}  median SD {np.median(post.sd[brain]):.2f} mm"
    )
    print(f"both       {end - start:6.1f} s  peak memory {peak_gb():.1f} GB", flush=True)
    if options.dense:
        print(f"worst SD error against dense {worst_sd_error(post, brain):.1%}")
    if options.mermaid_iterations:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak, left = pool.submit(mermaid_run, source, target, options.mermaid_iterations).result()
        print(f"mermaid    {seconds:6.1f} s  after {left:.5f}  peak memory {peak:.1f} GB", end="")
        print(f"  ({options.mermaid_iterations} iterations)")


if __name__ == "__main__":
    main()
