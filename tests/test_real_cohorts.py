import numpy as np

from benchmarks import cases
from mermaid_sepda import estimate


def test_halves_of_oasis_agree_and_the_cortex_varies_most(data):
    images = cases.oasis()
    first, second = estimate(None, images[:35]), estimate(None, images[35:])
    brain = images.mean(0) > 0.15
    assert np.corrcoef(first.displacement_sd[brain], second.displacement_sd[brain])[0, 1] > 0.85
    assert first.displacement_sd[54:74, 54:74].mean() < 0.8 * first.displacement_sd[brain].mean()
    assert first.explained_variance > 0.6


def test_the_papers_brain(data):
    scene, noise = cases.scene(), cases.true_noise("gaussian_hexagonal")
    sigma, step = cases.fields(noise, cases.Grid((128, 128))), (1 / 127,) * 2
    images, ends = cases.particle_sampler.sample(
        scene.template, cases.torch.tensor(scene.momentum), sigma, step, 100, 0, 16
    )
    realised = noise.amplitudes * np.sqrt(ends.var(0, ddof=1).reshape(-1, 2).mean(1))
    fit = estimate(scene.template, images, noise.with_amplitudes(None), scene.momentum)
    assert cases.relative_error(fit.noise.amplitudes, realised) < 0.025
