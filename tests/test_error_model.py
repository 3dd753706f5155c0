"""Each correction of the Laplace covariance acts where it should, and the error bars fail without it."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.stats import chi2

import mermaid_sepda as sepda
from benchmarks import pair_cases
from benchmarks.real_pairs import calibration, in_voxels
from mermaid_sepda.geometry.overlap import label_overlap
from mermaid_sepda.uncertainty import posterior as laplace
from mermaid_sepda.uncertainty.woodbury import Woodbury
from tests.registration_cases import FLAT, believed, known, matched, read, voxels
from tests.test_posterior import distances


def covered(post, truth, inside):
    return (distances(post, truth, inside) < chi2.ppf(0.95, 2)).mean()


def test_white_noise_needs_no_correction():
    post, inside = believed(), known().inside
    assert post.shared_edges > 0.9
    assert np.median(post.model_sd[inside]) < 0.1 * np.median(post.sd[inside])


def test_edges_that_are_only_noise_do_not_count(monkeypatch):
    case, rng = known(), np.random.default_rng(1)
    match = sepda.register(case.source + rng.normal(0, 0.1, FLAT), case.target + rng.normal(0, 0.1, FLAT))
    post = sepda.posterior(match)
    monkeypatch.setattr(laplace, "shared_slopes", lambda state, _: state.slopes[0])
    ours, plain = (distances(x, case.truth, case.inside).mean() for x in (post, sepda.posterior(match)))
    assert post.shared_edges < 0.8 and ours < 0.9 * plain


def test_the_prior_is_widened_where_the_fit_has_followed_the_sources_noise(data, monkeypatch):
    case = pair_cases.hard_pairs()["lesion in the source"]
    match = sepda.register(case.source, case.target)
    post = sepda.posterior(match)
    monkeypatch.setattr(Woodbury, "calibrated", lambda self: self)
    assert post.prior_scale > 1.2
    assert covered(post, case.truth, case.where) > 0.85 > covered(sepda.posterior(match), case.truth, case.where)


def test_displacement_finer_than_the_modes_is_counted(monkeypatch):
    case, noise = known(), np.random.default_rng(0).normal(0, 0.005, FLAT)
    wobble = 0.25 * np.sin(np.indices(FLAT)[::-1] * 2.0) * np.sin(np.indices(FLAT) * 1.1)
    match = sepda.register(case.source, read(case.source, case.truth + wobble) + noise)
    post, unresolved = sepda.posterior(match), laplace.unresolved_variance
    assert np.median(post.unresolved_sd[case.inside]) == pytest.approx(wobble.std(), rel=0.3)
    assert covered(post, case.truth + wobble, case.inside) > 0.9
    monkeypatch.setattr(laplace, "unresolved_variance", lambda *given: 0 * unresolved(*given))
    assert covered(sepda.posterior(match), case.truth + wobble, case.inside) < 0.5


def test_stains_that_are_compared_as_two_contrasts_have_honest_ellipses(data):
    case = pair_cases.sections()[3]
    match = sepda.register(case.source, case.target, similarity="multimodal")
    found = sepda.posterior(match).ellipses(case.where, placement_sd=pair_cases.rater_scatter())
    assert calibration(case.misses(in_voxels(match)), found.covariances)[0] >= 0.88


def test_the_models_own_error_is_counted_on_real_tissue(data, monkeypatch):
    case, model = pair_cases.sections()[2], laplace.model_variance
    match = sepda.register(case.source, case.target)
    misses = case.misses(in_voxels(match))

    def judged():
        found = sepda.posterior(match).ellipses(case.where, placement_sd=pair_cases.rater_scatter())
        return calibration(misses, found.covariances)[0]

    assert np.linalg.norm(misses, axis=1).mean() < 6.9
    assert 0.88 <= judged() <= 0.98
    monkeypatch.setattr(laplace, "model_variance", lambda *given: 0 * model(*given))
    assert judged() < 0.5


def test_a_volumes_interval_follows_the_draws():
    labels = np.zeros(FLAT, np.uint8)
    labels[12:30, 10:28], labels[32:36, 15:25] = 3, 9
    post = sepda.posterior(
        matched(spacing=2.0),
        around=matched(spacing=2.0).map
        + np.float32([0.01, 0]).reshape(2, 1, 1) * np.linspace(-2, 2, 48, dtype=np.float32)[:, None],
    )
    table, draws = post.volumes(labels), voxels(post.sample(200, seed=0), post.grid)
    drawn = [4 * ndimage.map_coordinates(np.float32(labels == 3), x, order=1).sum() for x in draws]
    assert table["label"].tolist() == [3, 9] and table["source_volume"].tolist() == [4 * 18 * 18, 4 * 40]
    assert table["volume"][0] == pytest.approx(np.mean(drawn), rel=0.02)
    assert table["sd"][0] == pytest.approx(np.std(drawn), rel=0.25)
    assert (table["low"] < table["volume"] - 1.96 * table["sd"]).all()


def test_overlap_of_known_shapes():
    found, true = np.zeros((2, 30, 30), int)
    found[5:15, 5:15], true[7:17, 5:15], found[20:, 20:] = 1, 1, 4
    table = label_overlap(found, true, (3.0, 1.0))
    assert table["label"].tolist() == [1, 4] and table["dice"].tolist() == [0.8, 0]
    assert table["hausdorff_95"][0] == 6 and np.isnan(table["mean_distance"][1])
    # Of each square's 36 outer pixels, 10 lie 6 from the other's, 2 lie 3, and 8 lie 1 to 4 from its sides.
    assert table["mean_distance"][0] == pytest.approx((10 * 6 + 2 * 3 + 2 * (1 + 2 + 3 + 4)) / 36)
    labels = known().source > 0.6
    assert matched().overlap(labels, read(known().source, known().truth) > 0.6)["dice"][0] > 0.9
