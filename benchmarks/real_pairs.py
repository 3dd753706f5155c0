"""`register` and `posterior` at their defaults on pairs with a known answer, and beside their peers.

    python -m benchmarks.real_pairs [hard] [hearts] [hippocampi] [histology] [brains] [--peers] [--count N] [--tuning]

The defaults were chosen on the even-numbered hearts, the common-grid hippocampi and the stains CD31 and Ki67, which
`--tuning` runs. Otherwise the odd-numbered hearts and the unseen hippocampi are used. `--peers` needs an interpreter
with ANTsPy, ITKElastix and FireANTs in SEPDA_ANTS_PYTHON. Times are of the processor, so run it with one thread.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from scipy.stats import chi2

import mermaid_sepda as sepda
from mermaid_sepda.geometry.reading import voted

from . import pair_cases
from .cases import data_folder
from .pair_cases import Case

BLURS = (0.5, 0.7, 1.0, 1.4, 2.0)


def timed(job, *arguments, **options):
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


def by_peer(method, cases):
    """The peer's map in voxels for each case, and its seconds."""
    images = {f"{role}_{i}": getattr(case, role) for i, case in enumerate(cases) for role in ("source", "target")}
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "pairs.npz"), Path(folder, "found.npz")
        np.savez(files[0], **images)
        command = os.environ["SEPDA_ANTS_PYTHON"], Path(__file__).with_name("peer_pairs.py"), method, *files
        threads = {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(torch.get_num_threads())}
        subprocess.run(command, env=os.environ | threads, check=True, capture_output=True)
        with np.load(files[1]) as found:
            return [(found[f"map_{i}"], float(found[f"seconds_{i}"])) for i in range(len(cases))]


def in_voxels(match):
    return match.grid.to_index(torch.as_tensor(match.map)).numpy()


def dice(case, found):
    """The mean over the labels."""
    warped, true = voted(torch.from_numpy(case.labels[0]), torch.from_numpy(np.float32(found))).numpy(), case.labels[1]
    values = np.unique(true[true > 0])
    return np.mean(
        [2 * ((warped == k) & (true == k)).sum() / ((warped == k).sum() + (true == k).sum()) for k in values]
    )


def error(case, found):
    return np.linalg.norm(case.misses(found), axis=1).mean()


def squared_difference(case, found):
    return np.square(ndimage.map_coordinates(case.source, found, order=1) - case.target).mean()


def compared(title, cases, score, peers, each=False):
    """Prints the mean score and the summed time of each method, and returns our registrations."""
    matches, seconds = zip(*[timed(sepda.register, case.source, case.target) for case in cases], strict=True)
    print(f"{title}: {len(cases)} pairs, {sum(match.converged for match in matches)} converged")
    for name in ("ours", *peers):
        found = list(zip(map(in_voxels, matches), seconds, strict=True)) if name == "ours" else by_peer(name, cases)
        scores, total = [score(case, x) for case, (x, _) in zip(cases, found, strict=True)], sum(t for _, t in found)
        shown = " ".join(f"{x:.3g}" for x in scores) if each else f"{np.mean(scores):.4g}"
        print(
            f"  {name:9} {score.__name__} {shown}  {total / len(cases):.2f} s a pair  {total / sum(seconds):.1f}x ours"
        )
    return matches


def calibration(misses, covariances):
    """The share inside the 95% regions, and their mean size over that of one constant region that holds as many."""
    distances = np.einsum("ni,nij,nj->n", misses, np.linalg.inv(covariances), misses)
    dim, reach = misses.shape[1], chi2.ppf(0.95, misses.shape[1])
    covered, radii = np.mean(distances <= reach), np.sqrt(reach * np.linalg.det(covariances) ** (1 / dim))
    return covered, radii.mean() / np.quantile(np.linalg.norm(misses, axis=1), covered)


def labelled(cases, matches, judged):
    """The intervals of the `judged` labels' volumes, and the Brier score of all labels' probabilities."""
    rows, scores, seconds = [], [], []
    for case, match in zip(cases, matches, strict=True):
        if not match.converged:
            continue
        post, spent = timed(sepda.posterior, match)
        table = post.volumes(np.isin(case.labels[0], judged))
        rows.append([np.isin(case.labels[1], judged).sum(), *(table[name][0] for name in ("volume", "low", "high"))])
        values, chances = post.label_probabilities(case.labels[0], seed=0)
        true, hard = (np.float32([x == k for k in values]) for x in (case.labels[1], match.warp(case.labels[0], True)))
        blurred = [ndimage.gaussian_filter(hard, (0, *[width] * case.target.ndim)) for width in BLURS]
        scores.append([np.square(x - true).sum() for x in (chances, *blurred)])
        seconds.append(spent)
    (true, found, low, high), scores = np.transpose(rows), np.sum(scores, 0)
    covered = np.mean((low <= true) & (true <= high))
    width = np.mean(high - low) / 2 / np.quantile(abs(found - true), covered)
    print(f"  volumes inside their intervals {covered:.0%}, width over a constant one {width:.2f}", end="")
    print(f", mean error {np.mean(found - true):.0f} of {true.mean():.0f} voxels, SD {np.std(found - true):.0f}")
    print(f"  Brier score over the best blur's {scores[0] / scores[1:].min():.3f}  posterior {np.mean(seconds):.2f} s")


def hard(options):
    cases = list(pair_cases.hard_pairs().values())
    matches = compared("hard pairs", cases, error, ["SyN", "elastix"] * options.peers, each=True)
    shares = [
        calibration(case.misses(in_voxels(match)), sepda.posterior(match).covariance[case.where])[0]
        for case, match in zip(cases, matches, strict=True)
    ]
    print("  inside the ellipses", *(f"{share:.0%}" for share in shares))


def hearts(options):
    cases = pair_cases.hearts()[not options.tuning :: 2][: options.count]
    labelled(cases, compared("hearts", cases, dice, ["SyN-CC"] * options.peers), [3])


def hippocampi(options):
    cases = pair_cases.hippocampi("common_grid" if options.tuning else "unseen")[: options.count]
    labelled(cases, compared("hippocampi", cases, dice, ["SyN-CC", "FireANTs"] * options.peers), [1, 2])


def histology(options):
    cases, scatter = pair_cases.sections()[:: 1 + options.tuning], pair_cases.rater_scatter()
    matches = compared("histology", cases, error, ["SyN-CC", "elastix"] * options.peers, each=True)
    parts = [
        (case.misses(in_voxels(match)), sepda.posterior(match).ellipses(case.where, placement_sd=scatter).covariances)
        for case, match in zip(cases, matches, strict=True)
    ]
    print(f"  with {scatter:.2f} px for placing, inside the ellipses", *(f"{calibration(*x)[0]:.0%}" for x in parts))
    print(f"  width over a constant one {calibration(*map(np.concatenate, zip(*parts, strict=True)))[1]:.2f}")


def brains(options):
    images = np.float32([pair_cases.grey(file) for file in sorted(data_folder().glob("oasis1/axial/*"))[100:120]])
    cases = [Case(*pair) for pair in images.reshape(-1, 2, *images.shape[1:])][: options.count]
    compared("oasis1 slices", cases, squared_difference, ["SyN"] * options.peers)


SETS = {job.__name__: job for job in (hard, hearts, hippocampi, histology, brains)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--count", type=int)
    options, first = parser.parse_args(), pair_cases.hearts()[0]
    sepda.posterior(sepda.register(first.source, first.target))  # loads the compiled loops
    for name in options.sets:
        SETS[name](options)


if __name__ == "__main__":
    main()
