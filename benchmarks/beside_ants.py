"""What researchers do with ANTs' warps, beside a fit: principal components, and a permutation test of log-Jacobians."""

import numpy as np
from scipy import ndimage

import mermaid_sepda as sepda

from . import anatomy
from .measure import row, table

MODES, DRAWS, STEPS = (5, 20, 60), 100, 8
GROUPS, REPEATS, PERMUTATIONS = (20, 30, 48), 20, 500
BLURS = (1, 2, 4, 8)
"""Of ANTs' log-Jacobians, in pixels. It is given the best of them."""


def _warped(template, displacement):
    """The subject whose tissue lies at the template's, plus `displacement`."""
    points = goal = np.indices(template.shape).astype(float)
    for _ in range(12):
        points = (
            points + goal - [ndimage.map_coordinates(x, points, order=1, mode="nearest") for x in displacement]
        ) / 2
    return ndimage.map_coordinates(template, points, order=3, mode="nearest")


def _rows(images):
    """Blurred alike, so that the sharpness of a template counts for little. Products are correlations in the brain."""
    brain = anatomy.oasis1()[0].mean(0) > 0.1
    values = ndimage.gaussian_filter(np.asarray(images), (0, 2, 2))[:, brain]
    values = values - values.mean(1, keepdims=True)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def model_quality(fit, images, ants):
    """Generalisation: how much of an unseen person k modes leave. Specificity: how far a draw is from a real person."""
    unseen, identity, rng = images[1::2], np.indices(images.shape[1:]), np.random.default_rng(0)
    brain, moves = images.mean(0) > 0.1, ants["maps"] - identity
    mean = moves[::2].mean(0)
    centred = moves[::2] - mean
    components = np.tensordot(np.linalg.svd(centred[..., brain].reshape(len(centred), -1), False)[0].T, centred, 1)

    def fitted(template, modes, displacements):
        """Across the template's edges, which is what shows in an image."""
        slopes = np.array(np.gradient(ndimage.gaussian_filter(template, 2)))
        flat = ((x * slopes).sum(1)[:, brain].T for x in (modes, displacements))
        return np.linalg.lstsq(*flat, rcond=None)[0].T

    def theirs(weights):
        return [_warped(ants["template"], mean + x) for x in np.tensordot(weights, components[: weights.shape[1]], 1)]

    def ours(weights):
        increments = np.repeat(weights[:, None] / STEPS, STEPS, 1)
        noise = sepda.FieldNoise(fit.modes[: weights.shape[1]], 1.0)
        return sepda.simulate(fit.template, noise, increments=np.float32(increments), tolerance=0.1).images

    scores, real = fit.score(unseen), _rows(unseen)
    own = (scores.inverse_maps - scores.maps) / 2
    table(
        "Share of an image's variance that is left", "Measure", "Ours", "ANTs and principal components", "Real people"
    )
    for k in MODES:
        both = (
            ours(fitted(fit.template, fit.modes[:k], own)),
            theirs(fitted(ants["template"], components[:k], moves[1::2] - mean)),
        )
        row(f"Generalisation, {k} modes", *(f"{np.mean(1 - (_rows(x) * real).sum(1) ** 2):.3f}" for x in both), "")
    drawn = fit.sample(DRAWS, 0).images, theirs(rng.standard_normal((DRAWS, len(centred))) / (len(centred) - 1) ** 0.5)
    drawn = [x[: len(images[::2])] for x in (*drawn, images[::2])]  # as many of each, since nearness grows with number
    left = [1 - (_rows(x) @ real.T) ** 2 for x in drawn]
    row("Generalisation: an unseen person to the nearest draw", *(f"{x.min(0).mean():.3f}" for x in left))
    row("Specificity: a draw to the nearest unseen person", *(f"{x.min(1).mean():.3f}" for x in left))
    row("Spread of ventricle area over real", *(f"{anatomy.resemblance(x, unseen)['spread']:.2f}" for x in drawn))


def _log_jacobians(maps):
    slopes = np.stack(np.gradient(maps, axis=(2, 3)), -1)
    return np.log(np.linalg.det(np.moveaxis(slopes, 1, -2)).clip(0.02))


def _permutation_p(values, group, rng):
    """Of the largest correlation with the group at any place."""
    values = values - values.mean(0)
    orders = np.array([group, *(rng.permutation(group) for _ in range(PERMUTATIONS))]) - group.mean()
    largest = abs(np.float32(orders) @ (values / np.linalg.norm(values, axis=0))).max(1)
    return np.mean(largest >= largest[0])


def subjects_needed(images, ants):
    """Half of the people drawn have `GROUP_EFFECT`. Each of our fits has those people alone; ANTs has its template."""
    plain, rng, brain = images[1::2], np.random.default_rng(0), images.mean(0) > 0.1
    planted = np.array([anatomy.enlarge(x, *anatomy.GROUP_EFFECT) for x in plain])
    logs = np.array([_log_jacobians(x) for x in (ants["maps"][1::2], ants["planted"])])
    blurred = [ndimage.gaussian_filter(logs, (0, 0, blur, blur))[..., brain][..., ::3] for blur in BLURS]
    table("A planted group effect found at a corrected p < 0.05", "Subjects", "Ours", "ANTs")
    for size in GROUPS:
        ours, theirs, group = [], [], np.repeat([0, 1], size)
        for _ in range(REPEATS):
            chosen = rng.permutation(len(plain))[: 2 * size]
            cohort = np.where(group[:, None, None], planted[chosen], plain[chosen])
            ours.append(sepda.estimate(None, cohort, covariates={"x": group}).effects["x"].p_value)
            theirs.append([_permutation_p(x[group, chosen], group, rng) for x in blurred])
        row(2 * size, f"{np.mean(np.less(ours, 0.05)):.0%}", f"{np.less(theirs, 0.05).mean(0).max():.0%}")

    # The same people with and without it, so that nothing but the effect differs.
    fit = sepda.estimate(None, [*plain[:49], *planted[:49]], covariates={"x": np.repeat([0, 1], 49)})
    centre, width, rate = anatomy.GROUP_EFFECT
    offsets = (fit.subjects[:49].inverse_maps * (max(plain.shape[1:]) - 1)).swapaxes(0, 1) - np.reshape(
        centre, (2, 1, 1, 1)
    )
    squares = (offsets**2).sum(0) / (2 * width**2)
    true, near = (2 * rate * (1 - squares) * np.exp(-squares)).mean(0), squares.mean(0) < 0.5
    row("Size, over the true one", f"{fit.effects['x'].log_jacobian[near].mean() / true[near].mean():.2f}", "")
