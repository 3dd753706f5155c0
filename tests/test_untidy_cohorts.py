"""Cohorts as they come, with nothing given but the images. The true displacement SD is 2.1 mm everywhere."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

import mermaid_sepda as sepda
from benchmarks import cases, untidy
from benchmarks.untidy import INTERFACES, TRUE_SD, VOXEL, Outcome
from mermaid_sepda.cli.demo import SLICE
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.image_io import read_image
from tests.phantoms import corners, independent_cohort, phantom, pooled

TEMPLATE = untidy.halved(read_image(SLICE).data)
INSIDE = ndimage.binary_fill_holes(TEMPLATE > 10)
LEFT_OUT = {
    "clean": {},
    "eight subjects": {},
    "one scan stops short": {},
    "not aligned": {},
    "one T2 among T1s": {19: "another contrast"},
    "a mask among the scans": {19: "a mask"},
    "one upside down": {19: "upside down"},
    "ten copies of one scan": dict.fromkeys(range(20, 30), "a copy of"),
    "NaN background": {},
    "one CT padded": {},
    "every CT padded": {},
}


@cache
def shipped():
    return untidy.cohorts(TEMPLATE)


@cache
def papers():
    return untidy.cohorts(untidy.halved(cases.scene().template))


def clean():
    return shipped()["clean"][0].copy()


def check(found, name):
    assert found.sd == pytest.approx(TRUE_SD, rel=0.2) and found.covered >= 0.85
    assert found.left_out.keys() == LEFT_OUT[name].keys()
    assert all(words in found.left_out[i] for i, words in LEFT_OUT[name].items())


@pytest.mark.parametrize("name", LEFT_OUT)
def test_each_kind_gives_the_true_sd_and_names_what_is_left_out(name):
    check(untidy.by_function(*shipped()[name]), name)


@pytest.mark.parametrize("through", ["command", "mermaid"])
@pytest.mark.parametrize("name", list(LEFT_OUT)[2:])
def test_so_do_the_other_interfaces_on_the_papers_brain(data, name, through):
    check(INTERFACES[through](*papers()[name]), name)


@pytest.mark.parametrize("through", INTERFACES)
def test_two_contrasts_are_refused_with_both_groups_listed(through):
    with pytest.raises(sepda.InputError, match=r"two kinds.*another contrast") as refusal:
        INTERFACES[through](*shipped()["half are T2"])
    groups = str(refusal.value).partition("One is")[2].partition(";")[0].split("The other is")
    numbers = [[int("".join(filter(str.isdigit, name))) for name in group.split(",")] for group in groups]
    assert sorted(numbers) == [list(range(10)), list(range(10, 20))]


def test_copies_count_once_whatever_their_gain():
    images = clean()
    once, again = (sepda.estimate(None, x) for x in (images, [*images, 3 * images[4] + 50]))
    assert (again.count, again.left_out) == (20, {20: "it is a copy of images[4]"})
    assert again.displacement_sd_interval == pytest.approx(once.displacement_sd_interval, rel=1e-3)


def test_unusual_size_and_position_are_no_reason_to_leave_a_subject_out():
    """The template is symmetric, so a mirror image of any subject is as good a match as the subject."""
    images = clean()
    for i, size in enumerate([0.85, 0.92, 1.08, 1.15]):
        images[i] = ndimage.affine_transform(images[i], np.eye(2) / size, 31.5 * (1 - 1 / size), mode="nearest")
    for i, shift in enumerate([(0, 1.5), (1.5, 0), (-1, -1.2)], 4):
        images[i] = ndimage.shift(images[i], shift, mode="nearest")
    assert not sepda.estimate(None, images).left_out
    assert not sepda.estimate(None, shipped()["not aligned"][0], pose="none").left_out


def test_the_pose_is_measured_and_kept_out_unless_it_is_asked_for():
    images, where = shipped()["not aligned"]
    posed, raw = (sepda.estimate(None, images, spacing=VOXEL, pose=pose) for pose in ("rigid", "none"))
    assert posed.pose_sd == pytest.approx((2 * VOXEL, 4), rel=0.35)
    assert Outcome.of(raw, where).sd == pytest.approx(np.hypot(TRUE_SD, 2 * VOXEL), rel=0.3)
    assert sepda.estimate(None, clean()).pose_sd == (0, 0)


def test_size_is_variability_unless_the_pose_is_affine():
    sizes = np.exp(np.linspace(-0.12, 0.12, 20))
    images = [
        ndimage.affine_transform(x, np.eye(2) / size, 31.5 * (1 - 1 / size), mode="nearest")
        for x, size in zip(clean(), sizes, strict=True)
    ]
    radii = np.hypot(*np.indices(INSIDE.shape) - 31.5)[INSIDE] * VOXEL
    expected = np.median(np.sqrt(TRUE_SD**2 + (radii * sizes.std(ddof=1)) ** 2 / 2))
    rigid, affine = (sepda.estimate(None, images, spacing=VOXEL, pose=pose) for pose in ("rigid", "affine"))
    assert Outcome.of(rigid, INSIDE).sd == pytest.approx(expected, rel=0.15)
    assert Outcome.of(affine, INSIDE).sd < TRUE_SD < 0.8 * expected


def test_a_layouts_own_rigid_motion_is_not_taken_for_pose():
    image, noise = phantom((48, 48)), sepda.SinusoidalNoise(2, [0.025, 0.002, 0.002, 0.001])
    images, realised = independent_cohort(image, noise, count=100)
    fit = sepda.estimate(image, images, noise, np.zeros((2, 48, 48)))
    assert fit.pose_sd == (0, 0) and fit.noise.amplitudes[0] == pytest.approx(pooled(realised)[0], rel=0.03)


def test_a_given_layout_keeps_the_pose_out_too():
    image = phantom((48, 48), radius=0.36)
    noise, rng = corners(Grid(image.shape)), np.random.default_rng(0)
    images, realised = independent_cohort(image, noise, count=40)
    moved = [ndimage.shift(ndimage.rotate(x, rng.normal(0, 3), reshape=False), rng.normal(0, 1.5, 2)) for x in images]
    fit = sepda.estimate(image, moved, noise, np.zeros((2, 48, 48)))
    assert fit.noise.amplitudes == pytest.approx(pooled(realised), rel=0.1)
    assert fit.pose_sd == pytest.approx((1.5, 3), rel=0.25)


def test_each_voxel_counts_its_subjects_and_too_few_measure_nothing():
    images, rows = clean(), np.indices(INSIDE.shape)[0]
    images[:5, 40:], images[:18, 48:] = np.nan, np.nan
    fit = sepda.estimate(None, images, spacing=VOXEL)
    assert np.array_equal(fit.subject_counts, np.select([rows < 40, rows < 48], [20, 15], 2))
    assert (fit.displacement_sd_interval[48:] == (0, np.inf)).all() and fit.measured[INSIDE & (rows < 48)].all()
    assert Outcome.of(fit, INSIDE & (rows >= 40) & (rows < 48)).sd == pytest.approx(TRUE_SD, rel=0.2)
    assert cases.relative_error(fit.template[48:], TEMPLATE[48:]) < 0.25


@pytest.mark.parametrize("layout", [None, sepda.GaussianNoise(sepda.square_lattice(0.2, margin=0.2), 0.12)])
def test_outside_a_mask_nothing_is_measured(layout):
    mask = np.indices(INSIDE.shape)[1] < 36
    fit = sepda.estimate(None, clean(), layout, spacing=VOXEL, mask=mask)
    assert not fit.subject_counts[~mask].any() and (fit.displacement_sd_interval[~mask] == (0, np.inf)).all()
    assert Outcome.of(fit, INSIDE & mask).sd == pytest.approx(TRUE_SD, rel=0.2)


def test_small_cohorts_keep_upper_limits_that_hold_the_truth():
    rng, covered = np.random.default_rng(1), []
    for count in range(6, 13):
        fit = sepda.estimate(None, untidy.subjects(TEMPLATE, count, rng), spacing=VOXEL)
        assert fit.count == count and fit.displacement_sd_interval[INSIDE].max() < 4 * TRUE_SD
        covered.append(Outcome.of(fit, INSIDE).covered)
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize("noise", [1, 5])
def test_pixel_noise_alone_has_a_lower_limit_of_zero(noise):
    images = TEMPLATE + np.random.default_rng(0).normal(0, noise, (20, *TEMPLATE.shape))
    low, high = sepda.estimate(None, images, spacing=VOXEL).displacement_sd_interval[INSIDE].T
    assert np.mean(low == 0) > 0.95 and np.median(high) < 0.2 * VOXEL


@pytest.mark.parametrize(("blur", "contrast", "noise"), [(0, 0.1, 1), (3, 1, 1), (0, 1, 10)])
def test_the_limits_hold_the_truth_in_faint_blurred_and_noisy_tissue(blur, contrast, noise):
    flat = ndimage.gaussian_filter(70.0 * INSIDE, 0.8)
    template = ndimage.gaussian_filter(flat + contrast * (TEMPLATE - flat), blur)
    images = untidy.subjects(template, 40, np.random.default_rng(0), noise)
    check(untidy.by_function(images, INSIDE), "clean")
