"""Everyday pairs that squared differences get wrong, at the defaults, and pairs that must be refused."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

import mermaid_sepda as sepda
from benchmarks import pair_cases
from benchmarks.cases import volume_pair
from benchmarks.real_pairs import dice, error, in_voxels
from mermaid_sepda.cli.demo import SLICE
from mermaid_sepda.plugin.image_io import read_image
from tests.registration_cases import FLAT, known, read, rms, voxels


def swapped_tissues(image):
    return np.float32(np.interp(image, [0, 0.15, 0.35, 0.6, 0.9, 1.2], [0, 0.3, 0.95, 0.7, 0.45, 0.4]))


@cache
def head():
    image = read_image(SLICE).data
    return image / np.quantile(image, 0.99)


@cache
def pairs_of_the_slice():
    return pair_cases.hard_pairs(head(), swapped_tissues(head()), 1, (58, 72, 8), smooth=12, size=2, skull=7)


@pytest.mark.parametrize("name", pair_cases.HARD_BOUNDS)
def test_hard_pairs_of_two_real_contrasts(data, name):
    case = pair_cases.hard_pairs()[name]
    match = sepda.register(case.source, case.target)
    assert match.converged
    assert error(case, in_voxels(match)) < pair_cases.HARD_BOUNDS[name]


@pytest.mark.parametrize(
    "name", ["other contrast", "whole head to stripped", "source half blank", "turned 180 degrees"]
)
def test_hard_pairs_of_the_shipped_slice(name):
    case = pairs_of_the_slice()[name]
    match = sepda.register(case.source, case.target)
    assert match.converged
    assert error(case, in_voxels(match)) < 0.15
    assert match.similarity == ("multimodal" if name == "other contrast" else "robust")


@pytest.mark.parametrize(("name", "bound"), [("other contrast", 0.3), ("turned 90 degrees", 0.05)])
def test_hard_pairs_in_3d(data, name, bound):
    brain = volume_pair(4)[1]
    case = pair_cases.hard_pairs(brain, swapped_tissues(brain), 1, (20, 24, 20, 5), smooth=6, size=1, skull=4)[name]
    assert error(case, in_voxels(sepda.register(case.source, case.target))) < bound


def test_a_lesion_is_marked_as_unmatched():
    case = pairs_of_the_slice()["lesion in the target"]
    match, hole = sepda.register(case.source, case.target), np.hypot(case.truth[0] - 58, case.truth[1] - 72)
    assert error(case, in_voxels(match)) < 0.1
    assert match.unmatched[hole < 6].mean() > 0.9
    assert match.unmatched[(hole > 14) & (case.target > 0.2)].mean() < 0.02


@pytest.mark.parametrize("similarity", ["ssd", "robust", "lncc", "mi", "multimodal"])
def test_each_likelihood_can_be_chosen_by_name(similarity):
    match = sepda.register(known().source, known().target, similarity=similarity)
    assert match.converged and match.similarity == similarity
    assert known().error(match.map) < 0.25


def test_nothing_off_the_source_mask_counts():
    case, mask = known(), np.ones(FLAT, bool)
    mask[18:26, 14:22] = False
    one, other = (sepda.register(np.where(mask, case.source, x), case.target, source_mask=mask) for x in (0, 40))
    assert abs(voxels(one.map - other.map, case.grid)).max() < 0.02
    assert case.error(other.map) < 0.2
    assert other.unmatched[20:24, 16:20].min() == 1


def test_nothing_is_smeared_from_the_border():
    image = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(70, 60)), 2) + 5
    match = sepda.register(image[:56], image[14:])
    assert abs(voxels(match.map, match.grid)[0, :40] - np.arange(14, 54)[:, None]).max() < 0.2
    for carried in (match.warped, match.warp(np.ones((56, 60), int), labels=True), 1 - match.unmatched):
        assert carried[:40, 1:-1].min() > 0.5 and not carried[44:].any()


def test_detail_follows_the_image_and_opposite_faces_are_free():
    rng, points = np.random.default_rng(0), np.indices((160, 160)).astype(float)
    source = 5 * ndimage.gaussian_filter(rng.normal(size=(160, 160)), 1.3)
    truth = points + 0.4 * np.sin(2 * np.pi * points[::-1] / 9) + 3 * (points[::-1] / 80 - 1) ** 3
    match = sepda.register(source, read(source, truth) + rng.normal(0, 0.03, source.shape))
    assert rms((voxels(match.map, match.grid) - truth)[:, 4:-4, 4:-4]) < 0.1


@pytest.mark.parametrize("transform", ["rigid", "affine"])
def test_rigid_and_affine_modes_fit_nothing_else(transform):
    angle, points = np.radians(110), np.indices(head().shape) - 63.5
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [1, 1.05]
    target = read(head(), np.tensordot(linear, points, 1) + 65) + np.random.default_rng(0).normal(0, 0.01, (128, 128))
    match = sepda.register(head(), target, transform=transform)
    found = match.affine[:2, :2]
    assert match.converged and not match.momentum.any()
    np.testing.assert_allclose(found, linear, atol=0.05 if transform == "rigid" else 1e-3)
    np.testing.assert_allclose(match.jacobian, 1 if transform == "rigid" else 1.05, atol=1e-3)
    assert 0 < sepda.posterior(match).sd.min() < np.inf


@pytest.mark.parametrize("blur", [0, 3])
def test_images_that_do_not_correspond_are_refused(blur):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=head().shape), blur)
    with pytest.raises(sepda.ConvergenceError, match="do not correspond"):
        sepda.register(noise, head())


def test_two_organs_are_refused(data):
    with pytest.raises(sepda.ConvergenceError, match="do not correspond"):
        sepda.register(pair_cases.grey("fair/hands-R.jpg"), head())


def test_a_match_that_the_backward_registration_contradicts_has_not_converged(monkeypatch):
    from mermaid_sepda.registration import checks

    returned = checks.returned
    monkeypatch.setattr(checks, "returned", lambda *given: returned(*given) + 0.1)
    match = sepda.register(known().source, known().target)
    assert not match.converged and "backward registration disagrees" in match.message


def test_hearts(data):
    cases = pair_cases.hearts()[1:12:2]
    matches = [sepda.register(case.source, case.target) for case in cases]
    assert np.mean([dice(case, in_voxels(match)) for case, match in zip(cases, matches, strict=True)]) > 0.85
    tables = [sepda.posterior(match).volumes(case.labels[0] == 3) for case, match in zip(cases, matches, strict=True)]
    true = [(case.labels[1] == 3).sum() for case in cases]
    assert sum(table["low"][0] <= area <= table["high"][0] for table, area in zip(tables, true, strict=True)) >= 5
