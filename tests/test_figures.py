"""What the figures show: where volumes are cut, their colours, and where there is nothing to show."""

import numpy as np
import pytest

import mermaid_sepda as sepda
from mermaid_sepda.plugin.image_io import Geometry
from mermaid_sepda.report.figures import plot_maps, plot_volume_change
from tests.registration_cases import SOLID, known
from tests.study_cases import at, people, swelling

SHAPE, PLACE = (20, 20, 20), (0.3, 0.7, 0.3)


@pytest.fixture(scope="module")
def fit():
    images = people(SHAPE, 24, 0, lambda i: 0.8 * (i % 2) * swelling(SHAPE, PLACE, 3), lambda i: 0.3)
    return sepda.estimate(None, images, covariates={"group": [i % 2 for i in range(24)]})


def test_an_effect_in_a_volume_is_cut_where_it_is_and_shown_on_the_template(fit):
    panels = sepda.plot_effect(fit.effects["group"]).axes[3:6]
    assert [int(panel.texts[0].get_text().split()[-1]) for panel in panels] == pytest.approx(at(SHAPE, PLACE), abs=2)
    for anatomy, effect in (panel.images for panel in panels):
        assert 0 < effect.get_array().count() < anatomy.get_array().count()


def test_a_score_has_no_colour_where_the_scan_has_no_data(fit):
    image = people(SHAPE, 1, 1, lambda i: swelling(SHAPE, (0.6, 0.4, 0.6), 3), lambda i: 0.3)[0]
    image[:, :, :5] = np.nan
    figure = sepda.plot_score(fit.score([image], {"group": 0}), 0, image)
    anatomy, z = (shown.get_array() for shown in figure.axes[0].images)
    assert anatomy.mask.any() and z.mask[anatomy.mask].all() and z.count() > 100


def test_a_change_of_volume_is_labelled_in_per_cent_above_minus_100():
    logs = np.log(np.linspace(0.9, 4, 400)).reshape(20, 20)
    bar = plot_volume_change({"age": logs}, Geometry.of((20, 20)), "", None, None).axes[-1]
    labels = [float(text.get_text().replace("\u2212", "-")) for text in bar.get_yticklabels()]
    assert labels == pytest.approx(100 * np.expm1(bar.get_yticks())) and -100 < min(labels) < -50 < 150 < max(labels)


def test_an_image_far_from_zero_uses_the_whole_grey_scale():
    image = np.linspace(1000, 1050, 400).reshape(20, 20)
    (shown,) = plot_maps({"scan": image}, Geometry.of((20, 20)), "intensity", colours="gray").axes[0].images
    assert shown.get_clim() == pytest.approx((1000, 1050), abs=0.5)


def test_ellipses_of_a_sagittal_file_stand_upright_on_one_grey_scale():
    case = known(SOLID)
    post = sepda.posterior(sepda.register(case.source, case.target, transform="affine"))
    sagittal = Geometry(case.target.shape, np.ones(3), np.eye(3)[:, [0, 2, 1]])
    panels = sepda.plot_ellipses(post, geometry=sagittal).axes
    x, z, y = case.target.shape
    assert [panel.images[0].get_array().shape for panel in panels] == [(y, x), (z, x), (z, y)]
    assert [panel.yaxis_inverted() for panel in panels] == [True, False, False]
    assert len({panel.images[0].get_clim() for panel in panels}) == 1
