"""Noise that is learned from a cohort, against known fields driven by the independent sampler."""

import json
import zipfile
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

import mermaid_sepda as sepda
from benchmarks.baseline import particle_sampler
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.registration.likelihood import Misfit
from tests.cli_cases import sepda_command
from tests.mermaid_cases import register
from tests.phantoms import corners, independent_cohort, phantom, pooled, swirl, voxel_rms

FLAT, SOLID, SMALL = (48, 44), (32, 30, 28), (22, 20, 18)
"""The last is too coarse to learn these fields from, and serves where they are given or do not matter."""


@dataclass(frozen=True)
class Truth:
    """A swelling of the middle, and a weaker slide along a diagonal. `maps` are in voxels."""

    grid: Grid
    template: np.ndarray
    fields: np.ndarray
    momentum: np.ndarray
    ends: np.ndarray
    maps: np.ndarray
    images: np.ndarray

    @property
    def inside(self):
        return self.template > 0.2

    def moves(self, maps):
        """Of maps in voxels, at some points of the anatomy, less their mean: `[n, values]`."""
        rows = maps[..., self.inside][..., ::7].reshape(len(maps), -1)
        return rows - rows.mean(0)

    def covariance_error(self, drawn):
        """Between all pairs of points, against the subjects' own true maps."""
        return relative_error_of(*(np.cov(self.moves(x).T) for x in (drawn / self.grid.step[0], self.maps)))

    @property
    def tensors(self):
        moved = self.maps - self.maps.mean(0)
        return np.einsum("ni...,nj...->...ij", moved, moved) / (len(moved) - 1)


def relative_error_of(found, true):
    """With the signs."""
    return np.linalg.norm(found - true) / np.linalg.norm(true)


@cache
def truth(shape=FLAT, drift=0.0):
    grid, template, count = Grid(shape), phantom(shape), 40 if len(shape) == 2 else 18
    offsets = (grid.identity(torch.empty(0)).numpy().T - np.array(grid.extent) / 2).T
    swelling = 0.2 * offsets * np.exp(-np.square(offsets).sum(0) / (2 * 0.2**2))
    slide = 0.014 * np.exp(-np.square(offsets - 0.12).sum(0) / (2 * 0.15**2)) * np.ones_like(offsets)
    fields, momentum = np.float32([swelling, slide]) * (grid.dim - 1), swirl(shape, drift)
    increments = torch.randn(count, 8, 2, generator=torch.Generator().manual_seed(0)) / 8**0.5
    maps = particle_sampler.inverse_maps(torch.from_numpy(momentum), torch.from_numpy(fields), grid.step, increments)
    maps = grid.to_index(maps).numpy()
    images = np.float32([ndimage.map_coordinates(template, x, mode="nearest") for x in maps])
    images += np.random.default_rng(0).normal(0, 0.01, images.shape)
    return Truth(grid, template, fields, momentum, increments.sum(1).numpy(), maps, images)


@cache
def learned(shape=FLAT):
    return sepda.estimate(None, truth(shape).images)


@pytest.mark.parametrize("shape", [FLAT, SOLID])
def test_a_known_covariance_is_recovered_with_true_tensors(shape):
    t, fit = truth(shape), learned(shape)
    found, true = fit.displacement_covariance[t.inside], t.tensors[t.inside]
    assert relative_error_of(found, true) < 0.15 and relative_error_of(found[:, 0, 1], true[:, 0, 1]) < 0.15


def test_further_rounds_do_not_lock_in_the_errors_of_the_coarse_levels(monkeypatch):
    monkeypatch.setattr("mermaid_sepda.estimation.groupwise.SETTLED", np.inf)
    t = truth()
    found = sepda.estimate(None, t.images).displacement_covariance
    assert relative_error_of(found[t.inside], t.tensors[t.inside]) < 0.11


def test_draws_have_the_true_covariance_between_points():
    assert truth().covariance_error(learned().sample(400, seed=0).maps) < 0.25


def test_an_affine_pose_takes_size_out_of_a_volume():
    t = truth(SMALL)
    raw, posed = (sepda.estimate(None, t.images[:6], pose=x).displacement_sd[t.inside] for x in ("none", "affine"))
    assert 0.3 < np.linalg.norm(posed) / np.linalg.norm(raw) < 0.85


def test_the_modes_their_shares_and_the_loadings_are_the_true_ones():
    t, fit = truth(), learned()
    values, axes = np.linalg.svd(t.moves(t.maps), full_matrices=False)[1:]
    assert fit.mode_shares[:2] == pytest.approx(values[:2] ** 2 / np.sum(values**2), abs=0.06)
    for mode, loading, axis in zip(fit.modes[:2], fit.loadings.T, axes, strict=False):
        assert abs(np.corrcoef(mode[:, t.inside][:, ::7].ravel(), axis)[0, 1]) > 0.97
        assert abs(np.corrcoef(loading, t.moves(t.maps) @ axis)[0, 1]) > 0.98
        assert loading.std(ddof=1) == pytest.approx(1, abs=0.1)


def test_a_template_and_its_drift_are_told_from_the_noise():
    t = truth(drift=0.25)
    fit = sepda.estimate(t.template, t.images)
    drawn = fit.sample(400, seed=0).maps
    mean = t.maps.mean(0) * t.grid.step[0]
    drift = voxel_rms((mean - t.grid.identity(torch.empty(0)).numpy()) * t.inside, t.grid)
    assert voxel_rms((drawn.mean(0) - mean) * t.inside, t.grid) < 0.2 * drift and drift > 0.5
    assert t.covariance_error(drawn) < 0.25
    assert relative_error_of(fit.displacement_covariance[t.inside], t.tensors[t.inside]) < 0.15
    assert np.array_equal(
        sepda.simulate(fit.template, fit.noise, fit.momentum, seed=0, tolerance=0.1).maps[0], drawn[0]
    )


@pytest.mark.parametrize(
    ("noise", "shape"),
    [("learned", FLAT), ("fields", FLAT), ("sum", FLAT), ("learned", SOLID), ("fields", SMALL), ("sum", SMALL)],
)
def test_sepda_moment_fits_it_from_a_json_file(noise, shape, tmp_path):
    t, file = truth(shape), tmp_path / "settings.json"
    np.save(tmp_path / "fields.npy", t.fields)
    fields, idle = {"file": str(tmp_path / "fields.npy")}, {"centres": [[0.3] * len(shape)], "width": 0.2}
    sections = {"learned": {}, "fields": {"noise": fields}, "sum": {"noise": {"terms": [fields, idle]}}}[noise]
    model = {"type": "sepda_moment", "momentum": {"freeze": True}} | sections
    file.write_text(json.dumps({"model": {"registration_model": model}}))
    pair = register(t.template[None], t.images, np.array(t.grid.step), str(file))
    if noise == "learned":
        found = sepda.noise_fit(pair).displacement_covariance / t.grid.step[0] ** 2
        assert relative_error_of(found[t.inside], t.tensors[t.inside]) < 0.15
    else:
        amplitudes = sepda.fitted_noise(pair).amplitudes
        assert amplitudes[:2] == pytest.approx(t.ends.std(0, ddof=1), rel=0.08) and (amplitudes[2:] < 0.002).all()


def test_a_saved_fit_holds_no_pickles_and_draws_and_registers_as_before(tmp_path):
    fit, images = learned(), truth().images
    fit.save(tmp_path)
    assert {file.suffix for file in tmp_path.rglob("*.*")} <= {".json", ".csv", ".html", ".png", ".gz", ".npz"}
    for archive in tmp_path.rglob("*.npz"):
        with np.load(archive, allow_pickle=False) as arrays, zipfile.ZipFile(archive) as members:
            assert len(dict(arrays)) == len([name for name in members.namelist() if name.endswith(".npy")]) > 10
    again = sepda.load_fit(tmp_path)
    for name in ("template", "displacement_covariance", "displacement_sd_interval", "modes", "loadings"):
        assert np.array_equal(getattr(again, name), getattr(fit, name)), name
    for options in ({}, {"appearance": True}):
        assert np.array_equal(again.sample(3, 5, **options).images, fit.sample(3, 5, **options).images)
    assert again.score(images[:2]).maps == pytest.approx(fit.subjects[:2].maps, abs=0.05 * fit.grid.step[0])


def test_draws_with_appearance_have_the_cohorts_gains_and_texture():
    t, rng = truth(), np.random.default_rng(1)
    gains, rough = np.exp(rng.normal(0, 0.3, (len(t.images), 1, 1))), rng.normal(0, 0.04, t.images.shape)
    rough[:, :24] = 0
    images = np.float32((t.images + rough) * gains)
    fit = sepda.estimate(None, images)
    plain, varied = (fit.sample(100, seed=0, appearance=x) for x in (False, True))
    assert np.array_equal(plain.maps, varied.maps)

    def spread(x):
        return np.log(x.std((1, 2))).std()

    def graininess(x):
        """Of the background, in the quiet half and in the noisy one."""
        x = x / x.std((1, 2), keepdims=True)
        return [np.diff(corner).std() for corner in (x[:, :4, :6], x[:, -4:, :6])]

    assert spread(varied.images) == pytest.approx(spread(images), rel=0.2) and spread(plain.images) < 0.05
    assert graininess(varied.images) == pytest.approx(graininess(images), rel=0.35)
    assert graininess(plain.images)[1] < 0.3 * graininess(images)[1]


@pytest.mark.parametrize("shape", [FLAT, SMALL])
def test_itk_applies_the_subjects_maps(shape, tmp_path):
    t, dim = truth(shape), len(shape)
    turned = np.array([[0.0, 0.6, -0.8], [0, 0.8, 0.6], [1, 0, 0]] if dim == 3 else [[0.6, -0.8], [0.8, 0.6], [0, 0]])
    geometry = io.Geometry(shape, np.array([7.0, -3, 5 * (dim - 2)]), 2 * turned)
    (tmp_path / "scans").mkdir()
    for i, image in enumerate(t.images[:6]):
        io.write_image(tmp_path / f"scans/s{i}.nii.gz", image, geometry)
    sepda_command("estimate", tmp_path / "scans", "--subject-maps", "--out", tmp_path / "fit")
    i = int(abs(t.ends[:6, 0] - t.ends[:6, 0].mean()).argmax())
    home, scan = tmp_path / f"fit/subjects/{i}_s{i}", sitk.ReadImage(tmp_path / f"scans/s{i}.nii.gz")
    template, values = sitk.ReadImage(tmp_path / "fit/template.nii.gz"), sitk.GetArrayFromImage

    def transform(name):
        return sitk.DisplacementFieldTransform(sitk.ReadImage(home / f"{name}.nii.gz", sitk.sitkVectorFloat64))

    def mismatch(a, b):
        return 1 - np.corrcoef(values(a)[t.inside], values(b)[t.inside])[0, 1]

    warped = sitk.Resample(scan, template, transform("displacement"), sitk.sitkBSpline)
    back = sitk.Resample(template, scan, transform("inverse_displacement"), sitk.sitkBSpline)
    assert max(mismatch(warped, template), mismatch(back, scan)) < 0.1 * mismatch(scan, template)
    assert values(sitk.ReadImage(home / "warped.nii.gz"))[t.inside] == pytest.approx(values(warped)[t.inside], abs=2e-3)

    # ITK's own determinant ignores the image's direction, so it is taken from the points that ITK maps.
    move, middle = transform("displacement"), [n // 2 for n in template.GetSize()]
    centre = np.array(template.TransformIndexToPhysicalPoint(middle))
    columns = [
        np.subtract(move.TransformPoint(centre + h), move.TransformPoint(centre - h)) / 4 for h in 2 * np.eye(dim)
    ]
    written = sitk.ReadImage(home / "log_jacobian.nii.gz")[middle]
    assert written == pytest.approx(np.log(np.linalg.det(columns)), abs=0.03)
    assert written * np.sign(t.ends[i, 0]) > 0.2


@dataclass(frozen=True, eq=False)
class Huber(sepda.Likelihood):
    """Defined outside the package, with a fixed scale. Past `blind` along the first axis it sees nothing."""

    blind: float | None = None
    sd: float = 0.1

    def __call__(self, at):
        residual, weight = (at.warped - at.target) / self.sd, at.weight.clone()
        if self.blind is not None:
            weight[:, torch.as_tensor(at.level.axes[0]) > self.blind] = 0
        loss = torch.nn.functional.huber_loss(residual, 0 * residual, reduction="none")
        return Misfit((loss * weight).flatten(1).sum(1), residual.clamp(-1, 1) * weight / self.sd, weight / self.sd**2)


def test_a_likelihood_from_outside_the_package_registers_the_cohort():
    t = truth()
    fit = sepda.estimate(None, t.images, similarity=Huber())
    assert relative_error_of(fit.displacement_covariance[t.inside], t.tensors[t.inside]) < 0.2
    noise = corners(t.grid, 0.08)
    images, realised = independent_cohort(t.template, noise, count=30)
    fit = sepda.estimate(t.template, images, noise, t.momentum, similarity=Huber(blind=0.42))
    assert fit.noise.amplitudes[:2] == pytest.approx(pooled(realised)[:2], rel=0.1)
    assert fit.standard_errors[2:].min() > 3 * fit.standard_errors[:2].max()
