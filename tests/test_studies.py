"""Scores, effects and regions, on cohorts that SciPy deformed."""

import numpy as np
import pandas
import pytest
import torch

import mermaid_sepda as sepda
from mermaid_sepda.estimation.reference import Hessian
from tests.phantoms import phantom
from tests.study_cases import at, bump, people, swelling

SHAPE, PLACE, OTHER, COUNT = (48, 48), (0.4, 0.55), (0.62, 0.4), 72
AGE, SITE = np.random.default_rng(0).uniform(50, 90, COUNT), ["north", "east", "west"] * (COUNT // 3)
SLOPE, LABELS = 0.012, 3 * (bump(SHAPE, PLACE, 5)[1] > 0.8) + 8 * (bump(SHAPE, (0.7, 0.3), 5)[1] > 0.7)
USUAL = {"age": 70, "site": "north"}


def aged(age):
    return SLOPE * (age - 70) * swelling(SHAPE, PLACE, 5)


@pytest.fixture(scope="module")
def images():
    return people(SHAPE, COUNT, 0, lambda i: aged(AGE[i]), lambda i: 0.9 if SITE[i] == "west" else 0.5)


@pytest.fixture(scope="module")
def fit(images):
    return sepda.estimate(None, images, spacing=2.0, covariates=pandas.DataFrame({"age": AGE, "site": SITE}))


def test_an_effect_is_found_at_its_place_and_size(fit):
    effect, place = fit.effects["age"], at(SHAPE, PLACE)
    assert effect.interval[place][0] < SLOPE < effect.interval[place][1]
    assert effect.z_map[place] == pytest.approx(effect.log_jacobian[place] / effect.standard_error[place], rel=0.3)
    assert effect.p_value < 0.001 and effect.p_map[place] < 0.001 and effect.p_map[at(SHAPE, (0.8, 0.3))] > 0.2
    assert list(fit.effects) == ["age", "site", "site[north]", "site[west]"]


def test_a_group_whose_scans_stop_short_does_not_differ_where_it_has_no_data(tmp_path):
    short = np.arange(40) < 26
    cohort = people(SHAPE, 40, 3)
    cohort[short, :22] = np.nan
    sepda.estimate(None, cohort, covariates={"short": short * 1.0}).save(tmp_path / "fit")
    fit, place = sepda.load_fit(tmp_path / "fit"), at(SHAPE, (0.3, 0.5))
    effect = fit.effects["short"]
    assert effect.p_map[:18].min() > 0.9 and effect.interval[place].tolist() == [-np.inf, np.inf]
    assert np.isfinite(effect.interval[at(SHAPE, (0.7, 0.5))]).all()
    cut, whole = (fit.regions(bump(SHAPE, x, 5)[1] > 0.8).iloc[0] for x in ((0.25, 0.5), (0.7, 0.5)))
    assert cut["short_p"] > 0.9 and cut["short_percent_high"] == np.inf
    assert -20 < whole["short_percent_low"] < 0 < whole["short_percent_high"] < 20


def test_the_priors_shrinkage_is_put_back(monkeypatch):
    group = np.repeat([0, 1], 15)  # the same people twice, so that only the effect differs
    cohort = np.concatenate([people(SHAPE, 15, 1, lambda i, x=x: x * swelling(SHAPE, PLACE, 5)) for x in (0, 0.2)])

    def size():
        return sepda.estimate(None, cohort, covariates={"x": group}).effects["x"].log_jacobian[at(SHAPE, PLACE)]

    assert size() == pytest.approx(0.2, rel=0.13)
    monkeypatch.setattr(Hessian, "shrinkage", lambda self, moves, count: 0 * moves)
    assert size() != pytest.approx(0.2, rel=0.13)


def test_shuffled_covariates_are_rarely_significant():
    rng, cohort = np.random.default_rng(0), people((32, 32), 50, 2)
    fits = (sepda.estimate(None, cohort, covariates=dict(enumerate(rng.normal(size=(20, 50))))) for _ in range(3))
    p = np.array([effect.p_value for fit in fits for effect in fit.effects.values()])
    assert (p < 0.05).mean() < 0.12 and 0.35 < np.median(p) < 0.65


def test_groups_differ_in_variability(fit):
    _, low, high, p = fit.effects["site[west]"].variability
    assert low < 1.8 < 1.1 * high and p < 0.001 < fit.effects["site[north]"].variability[3]
    calm, wild = (fit.sample(30, 0, {"age": 70, "site": site}).maps.std(0).mean() for site in ("east", "west"))
    assert wild / calm == pytest.approx(1.8, rel=0.2)


def test_draws_and_scores_follow_the_covariates(fit):
    young, old = (fit.sample(24, 0, USUAL | {"age": age}).images for age in (50, 90))
    logs = [fit.score(x, USUAL).log_jacobians[(..., *at(SHAPE, PLACE))].mean() for x in (young, old)]
    assert logs[1] - logs[0] == pytest.approx(40 * SLOPE, rel=0.35)
    ancient = people(SHAPE, 6, 5, lambda i: aged(130), lambda i: 0.5)
    expected, surprising = (fit.score(ancient, USUAL | {"age": age}) for age in (130, 50))
    assert np.median(expected.p_values) > 0.1 > 0.01 > np.median(surprising.p_values)
    assert surprising.regions(LABELS)["z"].xs(3, level="label").mean() > 3


def test_normal_people_are_rarely_abnormal_and_changes_are_found_with_their_sign(fit):
    before = fit.displacement_sd.copy()
    normal = fit.score(people(SHAPE, 60, 3, size=lambda i: 0.5), USUAL)
    assert (normal.p_values < 0.05).mean() < 0.12 and 0.25 < np.median(normal.p_values) < 0.8
    changed = fit.score(people(SHAPE, 2, 4, lambda i: (0.9, -0.9)[i] * swelling(SHAPE, OTHER, 4), lambda i: 0.5), USUAL)
    assert (changed.p_values < 0.02).all() and not changed.problems and (fit.displacement_sd == before).all()
    for z, sign in zip(changed.z_maps, (1, -1), strict=True):
        assert np.abs(np.subtract(np.unravel_index((sign * z).argmax(), SHAPE), at(SHAPE, OTHER))).max() <= 3
        assert (sign * z).max() > changed.threshold
    sd = np.sqrt(changed.covariances[0].diagonal(0, -2, -1).mean(-1))
    assert 0 < sd[at(SHAPE, PLACE)] < 0.3 * fit.displacement_sd[at(SHAPE, PLACE)]


def test_a_scan_that_the_model_cannot_describe_is_reported(fit, images):
    scores = fit.score([images[0], 1 - images[1], phantom(SHAPE, seed=9)], USUAL)
    assert list(scores.problems) == [1, 2] and list(scores[2].problems) == [0]


def test_regions_have_volumes_in_physical_units_and_effects(fit):
    table, volumes = fit.regions(LABELS), fit.volumes(LABELS)
    assert list(table.index) == [3, 8] and volumes.shape == (COUNT, 2)
    assert table["volume"].to_numpy() == pytest.approx([4 * (x == LABELS).sum() for x in (3, 8)], rel=0.05)
    assert table.loc[3, "age_p"] < 1e-6 and table.loc[3, "age_percent"] == pytest.approx(80 * SLOPE, rel=0.25)
    assert (
        table.loc[8, "age_percent_low"] < 0.1 and table.loc[8, "sd_low"] < table.loc[8, "sd"] < table.loc[8, "sd_high"]
    )


def test_labels_of_some_subjects_are_carried_to_the_template(fit, images):
    truth, own = phantom(SHAPE) > 0.7, {i: images[i] > 0.7 for i in range(7)}
    dice = [2 * (x & truth).sum() / (x.sum() + truth.sum()) for x in (fit.template_labels(own) > 0, own[2])]
    assert dice[0] > 0.9 > dice[1]


def test_volumes_in_tensors():
    shape, x = (24, 24, 24), np.repeat([0.0, 1.0], 8)
    cohort = torch.from_numpy(
        people(shape, 16, 0, lambda i: 0.6 * x[i] * swelling(shape, (0.5,) * 3, 4), lambda i: 0.3)
    )
    fit = sepda.estimate(None, cohort, covariates={"x": torch.from_numpy(x)})
    effect, scores = fit.effects["x"], fit.score(cohort[:2], {"x": 0})
    assert float(effect.log_jacobian[12, 12, 12]) == pytest.approx(0.6, rel=0.3) and effect.p_value < 0.01
    assert isinstance(scores.z_maps, torch.Tensor) and scores.z_maps.shape == (2, *shape)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"age": [np.nan, *AGE[1:12]]}, r"images\[0\]: the covariate age is missing"),
        ({"age": AGE[:11]}, "age has 11 values for 12 subjects"),
        ({"age": AGE[:12], "born": 2020 - AGE[:12]}, "born is collinear with age"),
        ({"site": ["a"] * 12}, "site is the same for every subject"),
        ({"id": list("abcdefghijkl")}, "12 subjects are too few for 11 columns of id"),
    ],
)
def test_bad_covariates_are_named(images, table, message):
    with pytest.raises(sepda.InputError, match=message):
        sepda.estimate(None, images[:12], covariates=table)


def test_new_subjects_need_known_covariates(fit, images):
    with pytest.raises(sepda.InputError, match="site is 'south', but the fit knows only east, north, west"):
        fit.score(images[:1], USUAL | {"site": "south"})
    with pytest.raises(KeyError, match="It has: age, site"):
        fit.effects["sex"]
