"""Learned noise, scores, effects and change over time on real cohorts, judged on subjects that the fit never saw.

    python -m benchmarks.real_cohorts [--ants FOLDER] [PART ...]

FOLDER is what `benchmarks.ants_cohorts` wrote; without it the rows beside ANTs are left out.
"""

import argparse
from functools import cache

import numpy as np
import torch
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.geometry.reading import nearest

from . import anatomy, cases
from .beside_ants import model_quality, subjects_needed
from .measure import row, table

ELSEWHERE = {"shrunken horn": ((68, 100), 12, -0.8), "atrium": ((132, 62), 10, 0.8)}
"""Further planted changes, which no constant was chosen on."""


@cache
def oasis_fit(half):
    return sepda.estimate(None, anatomy.oasis1()[0][half::2])


@cache
def hippocampus_fit():
    return sepda.estimate(None, anatomy.hippocampi()[0][0])


def drawn_anatomy(ants):
    images, (training, unseen) = anatomy.oasis1()[0], anatomy.hippocampi()
    table("Drawn ventricles", "Half", "Spread over real", "Left-right", "Real left-right", "Inside 95%")
    for half in (0, 1):
        found = anatomy.resemblance(oasis_fit(half).sample(1000, 0).images, images[1 - half :: 2])
        row(half, *(f"{x:.2f}" for x in found.values()))
    table("Other measures", "Measure", "Value")
    brain = np.load(anatomy.DATA / "brain_pair/case.npz")["template"]
    errors = [
        anatomy.covariance_errors(brain, lambda x, n: 127 * sepda.estimate(None, x).sample(n, 0).maps, s)
        for s in (0, 1)
    ]
    row("Error of a known covariance, over the true warps'", ", ".join(f"{a / b:.2f}" for a, b in errors))
    fit = hippocampus_fit()
    labels = torch.from_numpy(fit.template_labels(dict(enumerate(training[1]))))

    def carried(maps):
        return np.array([nearest(labels, fit.grid.to_index(map)).numpy() for map in torch.from_numpy(maps)])

    pairs = zip(carried(fit.score(unseen[0]).maps), unseen[1], strict=True)
    dice = np.array([[_dice(a == 1, b == 1), _dice(a == 2, b == 2), _dice(a > 0, b > 0)] for a, b in pairs]).mean(0)
    row("Hippocampus Dice: anterior, posterior, whole", ", ".join(f"{x:.3f}" for x in dice))
    volumes = [(x > 0).sum((1, 2, 3)).std() for x in (carried(fit.sample(100, 0).maps), training[1])]
    row("Spread of drawn hippocampal volumes over the training labels'", f"{volumes[0] / volumes[1]:.2f}")
    slices = cases.oasis()
    splits = (np.split(np.random.default_rng(seed).permutation(len(slices)), 2) for seed in range(5))
    halves = [
        [sepda.estimate(None, slices[x]).displacement_sd[slices.mean(0) > 0.15] for x in split] for split in splits
    ]
    row("Correlation of the SD maps of two halves of oasis2d", ", ".join(f"{np.corrcoef(x)[0, 1]:.2f}" for x in halves))
    if ants:
        model_quality(oasis_fit(0), images, np.load(f"{ants}/oasis1.npz"))


def _dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def scores(ants):
    images = anatomy.oasis1()[0]
    table("Unseen people found at p < 0.05", "Change", "Half 0", "Half 1", "Peak within two widths")
    row("none", *(f"{(oasis_fit(h).score(images[1 - h :: 2]).p_values < 0.05).mean():.0%}" for h in (0, 1)), "")
    for name, (centre, width, rate) in (anatomy.ABNORMALITIES | ELSEWHERE).items():
        shares, near = [], []
        for half in (0, 1):
            found = oasis_fit(half).score([anatomy.enlarge(x, centre, width, rate) for x in images[1 - half :: 2]])
            peaks = np.unravel_index(abs(found.z_maps).reshape(len(found), -1).argmax(1), images.shape[1:])
            near += list((np.linalg.norm(np.transpose(peaks) - centre, axis=1) < 2 * width)[found.p_values < 0.05])
            shares.append(f"{(found.p_values < 0.05).mean():.0%}")
        row(name, *shares, f"{np.mean(near):.0%}")
    found = hippocampus_fit().score(anatomy.hippocampi()[1][0])
    row("none, in 40 hippocampi", f"{(found.p_values < 0.05).mean():.0%}", "", f"{len(found.problems)} not described")


def _ventricles(fit, box, level):
    labels = np.zeros(fit.template.shape, int)
    labels[box] = ndimage.gaussian_filter(fit.template, 0.5)[box] < level
    return labels


def _percent(found, name):
    low, middle, high = (found[f"{name}_percent{end}"] for end in ("_low", "", "_high"))
    return f"{middle:.2f}% ({low:.2f} to {high:.2f}), p = {found[f'{name}_p']:.1g}"


def effects(ants):
    images, rows = anatomy.oasis1()
    age, demented = np.array([[float(x["age"]), float(x["cdr"]) > 0] for x in rows]).T
    fit = sepda.estimate(None, images, covariates={"age": age, "dementia": demented})
    labels = _ventricles(fit, anatomy.AXIAL_VENTRICLES, 0.3 * np.percentile(fit.template[fit.template > 0.1], 90))
    table("Effects in oasis1", "Effect", "Ventricle area", "Least corrected p in the ventricles")
    for name, effect in fit.effects.items():
        row(name, _percent(fit.regions(labels).iloc[0], name), f"{effect.p_map[labels > 0].min():.1g}")
    rng, (half, hits) = np.random.default_rng(0), (images[::2], [])
    for _ in range(20):
        shuffled = sepda.estimate(None, half, covariates={f"x{j}": rng.permutation(age[::2]) for j in range(10)})
        hits += [effect.p_value < 0.05 for effect in shuffled.effects.values()]
    row("200 shuffled ages", "", f"{np.mean(hits):.1%} under 0.05")
    if ants:
        subjects_needed(images, np.load(f"{ants}/oasis1.npz"))


def visits(ants):
    baselines, followups, years = anatomy.knees()
    rng = np.random.default_rng(0)
    shifted = np.array([np.roll(x, rng.integers(-4, 5, 2), (0, 1)) for x in baselines])
    table("Knee cartilage", "Pairs", "Change in a year")
    for name, pair in {
        "shifted copies": (baselines, shifted),
        "real": (baselines, followups),
        "reversed": (followups, baselines),
    }.items():
        fit = sepda.estimate(*pair, intervals=years)
        row(name, _percent(fit.regions(fit.template > 0.3).iloc[0], "time"))

    images, rows = anatomy.oasis2()
    subjects, groups, days = (np.array([x[key] for x in rows]) for key in ("subject", "group", "days"))
    times, area, people = days.astype(float) / 365.25, anatomy.oasis2_ventricle_areas, sorted(set(subjects))
    table("Ventricle area at the hidden last visit", "Half", "People", "Inside 95%", "RMS error", "Carried forward")
    for half in (0, 1):
        seen, found = np.isin(subjects, people[half::2]), []
        fit = sepda.estimate(None, images[seen], subjects=subjects[seen], times=times[seen])
        for *past, last in (np.flatnonzero(subjects == person) for person in people[1 - half :: 2]):
            if past:
                drawn = area(fit.forecast(images[past], times[past], times[last], 200, 0).images)
                found.append([*area(images[[past[-1], last]]), drawn.mean(), *np.percentile(drawn, [2.5, 97.5])])
        before, true, mean, low, high = np.transpose(found)
        errors = (f"{np.sqrt(np.mean((x - true) ** 2)):.0f} px" for x in (mean, before))
        row(half, len(true), f"{np.mean((low <= true) & (true <= high)):.0%}", *errors)
    fit = sepda.estimate(None, images, subjects=subjects, times=times, covariates={"demented": groups != "Nondemented"})
    found = fit.regions(_ventricles(fit, np.s_[30:74, 30:98], 0.35)).iloc[0]
    table("Ventricles of oasis2", "Effect", "Change in a year")
    for name in ("time", "time:demented[True]"):
        row(name, _percent(found, name))


PARTS = {"anatomy": drawn_anatomy, "scores": scores, "effects": effects, "visits": visits}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--ants", metavar="FOLDER")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        PARTS[part](options.ants)
