import numpy as np
import pytest

from benchmarks.cases import relative_error
from mermaid_sepda import GaussianNoise, estimate, simulate
from mermaid_sepda.geometry.grid import Grid
from tests.phantoms import corners, independent_cohort, phantom, swirl, voxel_rms

GRID = Grid((44, 40))
TIMES = np.repeat([0.5, 1.0, 2.0], 20)


def subjects(noise, momentum, variances):
    """Each has its own anatomy. `variances` is what each interval accrues, as a multiple of the noise's."""
    baselines = np.array([phantom(GRID.shape, seed) for seed in range(len(TIMES))])
    images = [
        independent_cohort(baseline, noise.with_amplitudes(noise.amplitudes * v**0.5), momentum * float(t), 2, seed)[0][
            0
        ]
        for seed, (baseline, t, v) in enumerate(zip(baselines, TIMES, variances, strict=True))
    ]
    return baselines, np.array(images)


@pytest.mark.parametrize("unit", [1, 365])
def test_shared_drift_and_variance_that_grows_with_time(unit):
    noise, momentum = corners(GRID), swirl(GRID.shape)
    baselines, images = subjects(noise, momentum, TIMES)
    fit = estimate(baselines, images, noise, intervals=TIMES * unit)
    assert (abs(fit.noise.amplitudes - noise.amplitudes / unit**0.5) < 3 * fit.standard_errors).all()
    assert relative_error(fit.noise.amplitudes * unit**0.5, noise.amplitudes) < 0.1
    inside = baselines[0] > 0.1
    found, true = (
        simulate(baselines[0], noise.with_amplitudes(0.0), m).maps[0] for m in (fit.momentum * unit, momentum)
    )
    assert voxel_rms((found - true) * inside, GRID) < 0.15


def test_amplitudes_that_change_with_time():
    noise, still = GaussianNoise([(0.5, 0.45)], 0.2, [0.008]), 0 * swirl(GRID.shape)
    baselines, images = subjects(noise, still, np.minimum(TIMES, 1) + 9 * np.maximum(TIMES - 1, 0))
    fit = estimate(baselines, images, noise, still, intervals=TIMES, phases=2)
    assert fit.noise.duration == 2
    assert fit.noise.amplitudes.ravel() == pytest.approx([0.008, 0.024], rel=0.25)
    assert fit.amplitude_intervals[0, 0, 0, 1] < fit.amplitude_intervals[1, 0, 0, 0]
