"""A new family of noise is one class, defined here outside the package, and works wherever the others do."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytest
import torch

import mermaid_sepda as sepda
from benchmarks.cases import relative_error
from mermaid_sepda.geometry.grid import Grid, mesh
from mermaid_sepda.plugin.settings import Settings
from tests.mermaid_cases import case, drawn, mean_image, register, settings


@dataclass(frozen=True, eq=False)
class Stripes(sepda.Noise):
    """Gaussian ridges at `places` along the first axis, or across the image if `order` is 0."""

    places: Any
    thickness: float = 0.2
    order: int = 0
    amplitudes: Any = None
    duration: float = 1.0

    name = "stripes"

    def count(self, dim):
        return len(self.places)

    def lengths(self, grid):
        return np.full(len(self.places), self.thickness)

    def profiles(self, grid, axes, like):
        x = mesh(axes, like)[self.order]
        return torch.stack([torch.exp(-(((x - place) / self.thickness) ** 2) / 2) for place in self.places])


@dataclass(frozen=True, eq=False)
class Swelling(sepda.Noise):
    """Growth and shrinkage about each of `centres`."""

    centres: Any
    radius: float
    amplitudes: Any = None
    duration: float = 1.0

    vectors = True

    def count(self, dim):
        return len(self.centres)

    def lengths(self, grid):
        return np.full(len(self.centres), self.radius / 2**0.5)

    def profiles(self, grid, axes, like):
        centres = like.new_tensor(np.array(self.centres)).view(-1, grid.dim, *[1] * grid.dim)
        offsets = (mesh(axes, like) - centres) / self.radius
        return offsets * torch.exp(-offsets.square().sum(1, keepdim=True) / 2)


SECTIONS = {
    "stripes": {"places": [0.3, 0.7], "order": 0},
    "Swelling": {"centres": [[0.3, 0.3], [0.7, 0.55]], "radius": 0.2},
}
TRUTHS = {
    "stripes": Stripes([0.3, 0.7], amplitudes=[0.01, 0.018]),
    "Swelling": Swelling([[0.3, 0.3], [0.7, 0.55]], 0.2, [0.025, 0.04]),
}
each_family = pytest.mark.parametrize("name", TRUTHS)


@cache
def cohort(name):
    return drawn(case().template, TRUTHS[name], case().momentum, 120)


@each_family
def test_the_sampler_and_the_moments_agree_with_the_independent_sampler(name):
    c, expected = case(), cohort(name).var(0)
    found = sepda.moments(c.template, TRUTHS[name], c.momentum)
    draws = sepda.simulate(c.template, TRUTHS[name], c.momentum, count=400, seed=0)
    assert relative_error(found.variance, expected) < 0.25
    assert relative_error(draws.images.var(0), found.variance) < 0.15


@each_family
def test_a_fit_is_found_saved_and_named_in_the_settings(name, tmp_path):
    c = case()
    fit = sepda.estimate(c.template, cohort(name), TRUTHS[name].layout(), c.momentum)
    assert relative_error(fit.noise.amplitudes, TRUTHS[name].amplitudes) < 0.15
    fit.save(tmp_path)
    again = sepda.load_fit(tmp_path)
    assert type(again.noise) is type(TRUTHS[name])
    assert np.allclose(again.sample(2, seed=1).images, fit.sample(2, seed=1).images, atol=1e-5)
    named = Settings.parse({"noise": {"folder": str(tmp_path)}}).noise.build(c.grid)
    assert type(named) is type(TRUTHS[name]) and named.amplitudes == pytest.approx(fit.noise.amplitudes)


@each_family
def test_sepda_moment_fits_it_and_writes_settings_that_load_again(name, tmp_path):
    c, out = case(), tmp_path / "out.json"
    params = c.settings("sepda_moment", noise={"type": name} | SECTIONS[name])
    fitted = sepda.fitted_noise(c.run(params, cohort(name), json_config_out_filename=str(out)))
    assert relative_error(fitted.amplitudes, TRUTHS[name].amplitudes) < 0.15
    written = Settings.parse(json.loads(out.read_text())["model"]["registration_model"]).noise.build(c.grid)
    assert type(written) is type(fitted) and written.amplitudes == pytest.approx(fitted.amplitudes)


@each_family
@pytest.mark.parametrize("model", ["sepda_moment", "sepda_moment_image", "sepda_stochastic"])
def test_every_model_matches_its_mean_image(model, name):
    c, section = case(), {"type": name} | SECTIONS[name]
    small = {"sampling": {"count": 4}, "forward_model": {"number_of_time_steps": 3}}
    target = mean_image(model, c, TRUTHS[name], **small)
    pair = register(
        c.template[None],
        target,
        c.spacing,
        settings(model, noise=section, momentum={"freeze": True}, **small),
        c.momentum,
    )
    assert relative_error(sepda.fitted_noise(pair).amplitudes, TRUTHS[name].amplitudes) < 0.02


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "stripes"}, 'type "stripes" needs "places"'),
        ({"type": "stripes", "places": [0.5], "thicknes": 1}, 'Did you mean "thickness"'),
        ({"type": "stripes", "places": [0.5], "pitch": 0.2}, '"pitch" does not apply to type "stripes"'),
        ({"type": "stripes", "places": 3}, "noise: .*has no len"),
        ({"type": "stripe"}, 'Did you mean "stripes"'),
        ({"places": [0.5]}, 'unknown key "places"'),
    ],
)
def test_a_mistake_in_its_keys_is_named(section, message):
    with pytest.raises(sepda.InputError, match=message):
        Settings.parse({"noise": section}).noise.build(Grid((16, 16)))
