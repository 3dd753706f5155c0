"""`estimate` on OASIS slices with nothing given, against ANTs and against itself on disjoint halves.

python benchmarks/ants_reference.py $SEPDA_DATA/oasis2d ants.npz
python -m benchmarks.real_cohorts ants.npz
"""

import sys
import time

import numpy as np
from scipy.ndimage import binary_fill_holes

import mermaid_sepda as sepda

from .cases import oasis


def main(reference):
    images, ants = oasis(), np.load(reference)
    brain = binary_fill_holes(ants["template"] > 0.15)

    def correlation(a, b):
        return np.corrcoef(a[brain], b[brain])[0, 1]

    start = time.perf_counter()
    fit = sepda.estimate(None, images)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s, {len(fit.noise.centres)} profiles, {fit.explained_variance:.0%} explained")
    print(f"mean sd in the brain: {fit.displacement_sd[brain].mean():.2f} px; ANTs {ants['sd'][brain].mean():.2f} px")
    print(f"correlation with ANTs: {correlation(fit.displacement_sd, ants['sd']):.3f}")
    splits = (np.split(np.random.default_rng(seed).permutation(len(images)), 2) for seed in range(5))
    halves = [correlation(*[sepda.estimate(None, images[half]).displacement_sd for half in split]) for split in splits]
    print(f"random halves: mean {np.mean(halves):.3f} of", np.round(halves, 3))


if __name__ == "__main__":
    main(*sys.argv[1:])
