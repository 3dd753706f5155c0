import numpy as np

from benchmarks import anatomy, cases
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


def test_drawn_ventricles_vary_as_unseen_ones_do_and_a_swollen_one_is_found(data):
    images = anatomy.oasis1()[0]
    fit, unseen = estimate(None, images[::2]), images[1::2]
    found = anatomy.resemblance(fit.sample(300, 0, tolerance=0.3).images, unseen)
    assert 0.85 < found["spread"] < 1.2 and abs(found["left_right"] - found["real_left_right"]) < 0.1
    assert (fit.score(unseen).p_values < 0.05).mean() < 0.09
    swollen = [anatomy.enlarge(x, *anatomy.ABNORMALITIES["strong horn"]) for x in unseen[:20]]
    assert (fit.score(swollen).p_values < 0.05).mean() >= 0.95


def test_ventricles_grow_and_the_background_does_not(data):
    images, rows = anatomy.oasis2()
    subjects, days = (np.array([row[key] for row in rows]) for key in ("subject", "days"))
    seen = np.isin(subjects, sorted(set(subjects))[1::2])
    fit = estimate(None, images[seen], subjects=subjects[seen], times=days[seen].astype(float) / 365.25)
    ventricles = np.zeros(images.shape[1:], int)
    ventricles[30:74, 30:98] = fit.template[30:74, 30:98] < 0.35
    assert fit.regions(ventricles).loc[1, "time_percent_low"] > 2
    assert abs(fit.effects["time"].log_jacobian).max() < 0.2  # a few scans keep some skull, which the template lacks
