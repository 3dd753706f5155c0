"""A likelihood and a prior that are defined outside the package, each as one class."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.stats import chi2

import mermaid_sepda as sepda
from tests.registration_cases import DEFORMATIONS, FLAT, known, rms, voxels
from tests.test_posterior import distances


@dataclass(frozen=True)
class Student(sepda.Likelihood):
    """Each voxel's gap to a straight line follows Student's t with 4 degrees of freedom."""

    offset: float = 0.0
    gain: float = 1.0
    variance: float = 1.0

    def __call__(self, at):
        gap = self.gain * at.warped + self.offset - at.target
        spread = 4 * self.variance + gap**2
        loss = 2.5 * (at.weight * spread.log()).flatten(1).sum(1).double()
        return sepda.Misfit(
            loss, 5 * self.gain * at.weight * gap / spread, 5 / 7 * self.gain**2 * at.weight / self.variance
        )

    def fitted(self, at, degrees):
        gain, offset = map(float, np.polyfit(at.warped.flatten(), at.target.flatten(), 1))
        gaps = (gain * at.warped + offset - at.target)[at.leverage > at.leverage.median()]
        return replace(self, gain=gain, offset=offset, variance=2 * float(gaps.square().median()))


@dataclass(frozen=True)
class LongWaves(sepda.Spectrum):
    """Waves with more than `cutoff` periods across the image are all but ruled out."""

    cutoff: float

    def variances(self, modes):
        return np.where(modes.radius <= self.cutoff, 1e-5, 1e-14)


@pytest.mark.parametrize("transform", DEFORMATIONS)
def test_a_likelihood_from_outside_is_fitted_and_has_a_posterior(transform):
    case = known()
    match = sepda.register(case.source, case.target, similarity=Student(), transform=transform)
    assert match.converged and match.similarity == "Student"
    assert match.stage.likelihood.variance**0.5 * case.target.std() == pytest.approx(0.02, rel=0.3)
    assert case.error(match.map) < 0.15
    assert (distances(sepda.posterior(match), case.truth, case.inside) < chi2.ppf(0.95, 2)).mean() > 0.85


def test_a_prior_from_outside_decides_what_can_be_fitted():
    case = known()
    stiff, loose = (
        sepda.register(case.source, case.target, spectrum=LongWaves(x), affine=False, transform="stationary")
        for x in (0, 4)
    )
    moves = voxels(stiff.map, case.grid) - np.indices(FLAT)
    assert rms(moves - moves.mean((1, 2), keepdims=True)) < 0.01
    assert case.error(loose.map) < 0.2
    assert 0.01 < np.median(sepda.posterior(loose).sd[case.inside]) < 0.3
