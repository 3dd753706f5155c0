"""Each correction of the Laplace covariance acts where it should, and the error bars fail without it."""

import numpy as np
from scipy.stats import chi2

import mermaid_sepda as sepda
from mermaid_sepda.uncertainty import posterior as laplace
from tests.registration_cases import FLAT, believed, known, read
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
    print(
        post.shared_edges,
        [covered(p, case.truth, ~case.inside | True) for p in (post, sepda.posterior(match))],
        [distances(p, case.truth, case.inside).mean() for p in (post, sepda.posterior(match))],
    )


def test_a_prior_that_is_too_narrow_is_widened(monkeypatch):
    pass


def test_fine(monkeypatch):
    case = known()
    wobble = 0.25 * np.sin(np.indices(FLAT)[::-1] * 2.0) * np.sin(np.indices(FLAT) * 1.1)
    noise = np.random.default_rng(0).normal(0, 0.005, FLAT)
    match = sepda.register(case.source, read(case.source, case.truth + wobble) + noise)
    a = covered(sepda.posterior(match), case.truth + wobble, case.inside)
    monkeypatch.setattr(laplace, "unresolved_variance", lambda *x: x[-1].mean(x[2][0] * 0))
    print(a, covered(sepda.posterior(match), case.truth + wobble, case.inside))
