"""Change over time with learned noise, on people whom SciPy deformed."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import mermaid_sepda as sepda
from mermaid_sepda.estimation.growth import Timing
from mermaid_sepda.estimation.stack import ImageStack
from mermaid_sepda.estimation.visits import Visits
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.jacobian import jacobian_determinant
from tests import mermaid_cases
from tests.study_cases import GROWING, PLACES, SIZES, at, bump, visits

SHAPE = (56, 56)
CENTRE = at(SHAPE, GROWING[0])


def growth(person):
    return 0.02 + 0.04 * (person % 2)


@pytest.fixture(scope="module")
def study():
    return visits(SHAPE, 60, 1, growth=growth)


@pytest.fixture(scope="module")
def fit(study):
    images, subjects, times = study
    groups = [("slow", "quick")[int(name[1:]) % 2] for name in subjects]
    return sepda.estimate(None, images, subjects=subjects, times=times, covariates={"group": groups})


@pytest.mark.parametrize("part", PLACES)
def test_each_part_of_the_change_is_found_at_its_own_place(fit, part):
    for name, place in PLACES.items():
        low, high = fit.change.sd_intervals[part][at(SHAPE, place)]
        assert low < SIZES[part] < high if name == part else low < 0.1
    assert fit.change.sd[part][at(SHAPE, PLACES[part])] == pytest.approx(SIZES[part], rel=0.3)


def test_the_drift_is_a_map_and_differs_by_group(fit):
    drift, slower = fit.effects["time"], fit.effects["time:group"]
    assert drift.log_jacobian[CENTRE] == pytest.approx(0.04, rel=0.2)
    assert slower.log_jacobian[CENTRE] == pytest.approx(-0.04, rel=0.4)  # its standard error is a tenth of that
    assert drift.p_map[CENTRE] < 0.001 and slower.p_value < 0.01 and fit.effects["group"].p_value > 0.05
    region = fit.regions(bump(SHAPE, *GROWING)[1] > 0.8).iloc[0]
    assert region["time_percent_low"] > 2 and region["time:group[slow]_percent_high"] < -1
    still = sepda.simulate(fit.template, fit.noise.with_amplitudes(0.0), fit.momentum).maps
    assert jacobian_determinant(torch.from_numpy(still), fit.grid)[0][CENTRE] < 0.99


def test_own_rates_spread_draws_faster_than_noise_does():
    images, subjects, times = visits(SHAPE, 20, 0, sizes=SIZES | {"brownian": 0, "visit": 0})
    fit = sepda.estimate(None, images, subjects=subjects, times=times)
    place = (..., *at(SHAPE, PLACES["rate"]))
    short, long = (fit.sample(60, 0, time=time).maps[place].std(0).mean() for time in (1.0, 4.0))
    assert long / short == pytest.approx(4, rel=0.15)  # Brownian noise would give 2


def test_every_way_of_writing_the_visits_gives_one_answer(study):
    images, subjects, times = (x[:48] for x in study)
    later = np.flatnonzero(np.arange(48) % 4)
    order = np.random.default_rng(0).permutation(48)
    whole = sepda.estimate(None, images, subjects=subjects, times=times)
    for earlier in (later - 1, later - later % 4):
        pairs = sepda.estimate(images[earlier], images[later], intervals=times[later] - times[earlier])
        assert len(pairs.change.people) == 12 and pairs.atypicality.shape == (36,)
        assert pairs.displacement_sd == pytest.approx(whole.displacement_sd, abs=2e-3)
    rate = whole.effects["time"].log_jacobian
    days = sepda.estimate(None, images[order], subjects=subjects[order], times=365 * times[order] + 9000)
    assert 365 * days.effects["time"].log_jacobian[CENTRE] == pytest.approx(rate[CENTRE], rel=0.1)
    backwards = sepda.estimate(None, images, subjects=subjects, times=-times)
    inside = whole.template > 0.3
    assert abs(backwards.effects["time"].log_jacobian + rate)[inside].max() < 0.2 * abs(rate[inside]).max()


def test_a_layout_knows_people_too(study):
    images, subjects, times = (x[:24] for x in study)
    noise, still = sepda.GaussianNoise(list(PLACES.values()), 0.1), np.zeros((2, *SHAPE), np.float32)
    later = np.flatnonzero(np.arange(24) % 4)
    first = later - later % 4
    pairs = sepda.estimate(images[first], images[later], noise, still, intervals=times[later] - times[first])
    table = sepda.estimate(None, images, noise, still, subjects=subjects, times=times)
    assert pairs.noise.amplitudes == pytest.approx(table.noise.amplitudes, rel=1e-3)


def thin_arcs(count):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((64, 64))
    radii = [
        np.hypot(rows - 32 - a, (columns - 20 - b) * c) for a, b, c in rng.normal([0, 0, 1], [2, 2, 0.1], (count, 3))
    ]
    return np.float32([(abs(r - 18) < rng.uniform(1.2, 2)) & (columns > 24) for r in radii])


def test_shifted_copies_of_a_thin_shape_do_not_change():
    arcs, rng = thin_arcs(12), np.random.default_rng(1)
    shifted = [np.roll(x, rng.integers(1, 4, 2), (0, 1)) for x in arcs]
    fit = sepda.estimate(arcs, shifted, intervals=np.ones(12))
    assert abs(fit.regions(fit.template > 0.4)["time_percent"].item()) < 0.3
    assert fit.displacement_sd[fit.template > 0.4].max() < 0.1 and not fit.left_out


def test_with_a_layout_reversing_time_reverses_the_drift():
    arcs, rng = thin_arcs(16), np.random.default_rng(1)
    ragged = np.float32([np.roll(x, rng.integers(-2, 3, 2), (0, 1)) * (rng.random(x.shape) > 0.15) for x in arcs])
    changes = []
    for pair in ((arcs, ragged), (ragged, arcs)):
        fit = sepda.estimate(*pair, sepda.GaussianNoise([(0.4, 0.55), (0.6, 0.55)], 0.15), intervals=np.ones(16))
        drift = torch.from_numpy(sepda.simulate(fit.template, fit.noise.with_amplitudes(0.0), fit.momentum).maps)
        changes.append(np.average(jacobian_determinant(drift, fit.grid)[0].log(), weights=arcs.mean(0)))
    assert abs(sum(changes)) / 2 < 0.01


def test_pairs_of_one_length_do_not_claim_to_know_what_lasts():
    images, subjects, _ = visits(SHAPE, 20, 2, times=(0, 1))
    fit = sepda.estimate(None, images, subjects=subjects, times=[0, 1] * 20)
    place = at(SHAPE, PLACES["visit"])
    assert fit.change.sd["brownian"][place] > 0.3 and fit.displacement_sd_interval[place][0] == 0
    assert fit.change.sd_intervals["visit"][place][1] > SIZES["visit"]


def test_a_forecast_follows_the_persons_own_rate_and_holds_the_truth(fit, tmp_path):
    images, subjects, times = visits(SHAPE, 16, 7, times=(0, 1.5, 3, 4.5), growth=growth)
    fit.save(tmp_path / "fit")
    loaded, errors, z = sepda.load_fit(tmp_path / "fit"), [], []
    near = bump(SHAPE, PLACES["rate"], 5)[1] > 0.6
    probes = np.array(
        [np.gradient(fit.template)[axis] * (bump(SHAPE, p, 5)[1] > 0.5) for p in PLACES.values() for axis in (0, 1)]
    )
    for i in range(16):
        *past, last = np.flatnonzero(subjects == f"p{i}")
        arguments = images[past], times[past], times[last], 40, 3, {"group": ("slow", "quick")[i % 2]}
        drawn = loaded.forecast(*arguments)
        errors.append([np.square(x - images[last])[near].mean() for x in (drawn.images.mean(0), images[past[-1]])])
        seen, true = np.tensordot(drawn.images, probes, ([1, 2], [1, 2])), (probes * images[last]).sum((1, 2))
        z.append((true - seen.mean(0)) / seen.std(0))
    assert np.mean(errors, 0)[0] < 0.75 * np.mean(errors, 0)[1]  # both include the pixel noise
    assert 0.75 < np.sqrt(np.mean(np.square(z))) < 1.4
    assert fit.forecast(*arguments).maps == pytest.approx(drawn.maps, abs=1e-4)
    assert loaded.effects["time"].log_jacobian == pytest.approx(fit.effects["time"].log_jacobian, abs=1e-5)


def test_volumes_change_too():
    shape = (26, 26, 26)
    images, subjects, times = visits(
        shape, 8, 0, times=(0, 1, 2), sizes=SIZES | {"rate": 0, "brownian": 0}, growth=lambda i: 0.1
    )
    fit = sepda.estimate(None, torch.from_numpy(images), subjects=subjects, times=times)
    assert float(fit.effects["time"].log_jacobian[at(shape, GROWING[0])]) == pytest.approx(0.1, rel=0.35)
    assert fit.forecast(torch.from_numpy(images[:1]), [0], 2, 3, 0).maps.shape == (3, 3, *shape)


def test_strays_and_single_visits_are_named(study):
    images, subjects, times = (x[:33].copy() for x in study)
    images[3] = images[3].max() - images[3]
    fit = sepda.estimate(None, images, subjects=subjects, times=times)
    assert list(fit.left_out) == [3, 32] and fit.count == 31
    assert "another contrast" in fit.left_out[3] and "no other visit" in fit.left_out[32]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": None}, "subjects and times go together"),
        ({"times": [0.0] * 8}, r"images\[0\] and images\[1\] are both of p0 at time 0"),
        ({"subjects": ["a", None] * 4}, r"images\[1\]: its subject is missing"),
        ({"times": [np.nan] * 8}, "times"),
        ({}, "Too few people"),
    ],
)
def test_bad_visits_are_refused(study, change, message):
    images, subjects, times = (x[:8] for x in study)
    with pytest.raises(sepda.InputError, match=message):
        sepda.estimate(None, images, **{"subjects": subjects, "times": times} | change)


def test_bad_forecasts_are_refused(fit, study):
    images, group = study[0][:2], {"group": "slow"}
    with pytest.raises(sepda.InputError, match="must lie after them all"):
        fit.forecast(images, [0, 2], 1, 5, covariates=group)
    with pytest.raises(sepda.InputError, match="needs the subjects' covariates: group"):
        fit.forecast(images, [0, 2], 3, 5)
    with pytest.raises(sepda.InputError, match=r"images\[1\] is not of the kind"):
        fit.forecast([images[0], 1 - images[1]], [0, 2], 3, 5, covariates=group)


def test_pairs_that_contradict_one_another_are_refused(study):
    baselines, images = (ImageStack(study[0][rows], "images") for rows in ([0, 1, 0], [1, 2, 2]))
    with pytest.raises(sepda.InputError, match="its interval is"):
        Visits.of_pairs(baselines, images, [1, 1, 3], "abc")


@given(st.lists(st.lists(st.floats(0.3, 3), min_size=2, max_size=4), min_size=2, max_size=5), st.integers(0, 2))
def test_minque_is_unbiased_for_any_intervals(intervals, part):
    timing = Timing.of([np.cumsum([0, *own]).tolist() for own in intervals], torch.empty(0))
    forms = timing.quadratics(torch.tensor([0.2, 0.5, 0.1]).double())
    assume(forms is not None)
    expected = (forms * timing.kernels[:, part, None]).sum((0, 2, 3))
    assert expected.numpy() == pytest.approx(np.eye(3)[part], abs=1e-6)


def test_mermaids_model_learns_the_change_of_pairs(study):
    images, _, times = (x[:32] for x in study)
    later = np.flatnonzero(np.arange(32) % 4)
    intervals = (times[later] - times[later - 1]).tolist()
    params = mermaid_cases.settings("sepda_moment", estimation={"intervals": intervals})
    pair = mermaid_cases.register(images[later - 1], images[later], np.array(Grid(SHAPE).step), params)
    ours, theirs = sepda.estimate(images[later - 1], images[later], intervals=intervals), sepda.noise_fit(pair)
    assert len(theirs.change.people) == 8
    assert theirs.effects["time"].log_jacobian[CENTRE] == pytest.approx(
        ours.effects["time"].log_jacobian[CENTRE], rel=0.1
    )
    assert sepda.fitted_noise(pair).amplitudes[:3] == pytest.approx(ours.noise.amplitudes[:3], rel=0.1)
