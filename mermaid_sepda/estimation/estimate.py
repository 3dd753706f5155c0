"""Fits noise fields to a cohort of images."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..dynamics.inputs import whole
from ..dynamics.moments import MapLaw
from ..dynamics.response import respond
from ..errors import InputError
from ..geometry.arrays import Array, same_kind
from ..geometry.kernel import GaussianKernel, Kernel
from ..noise.families import Noise, RadialNoise, as_noise
from .amplitudes import most_likely
from .calibration import calibration
from .design import Freedom, carry
from .diagnostics import atypicality, explained_variance
from .fit import Fit, Objective
from .intervals import Variances, displacement_maps
from .layout import choose_layout
from .learning import learn_layout
from .likelihood import Likelihood
from .matching import match_moments
from .observation import observe
from .study import Study, read_study

METHODS, LOSSES, LEARNABLE = ("likelihood", "mean", "variance"), ("ssd", "ncc"), ("centres", "width")
MAX_PHASES = 8
LEARNING_HEADROOM = 0.65
"""Learning may find narrower profiles, so the basis is made for this share of the given width."""


@torch.inference_mode(False)
@torch.enable_grad()  # type: ignore[no-untyped-call]
def estimate(
    template: Any,
    images: Any,
    noise: Noise | None = None,
    momentum: Any = None,
    spacing: Any = None,
    mask: Any = None,
    *,
    intervals: Any = None,
    kernel: Kernel | None = None,
    method: Literal["likelihood", "mean", "variance"] = "likelihood",
    loss: Literal["ssd", "ncc"] = "ncc",
    learn: str | Collection[str] = (),
    anisotropic: bool = False,
    phases: int = 1,
    progress: Callable[[float], object] | None = None,
) -> Fit:
    """Finds where, and by how much, `images` are randomly deformed from `template`.

    Args:
        template: An image, or None to estimate it. With `intervals`, one baseline for each image.
        images: `[n, *grid]`, or any iterable of images, which is read once.
        noise: The layout; any amplitudes in it are ignored. None chooses lattices over the foreground.
        momentum: The drift `[d, *grid]`, or None to estimate it. Give zeros for no drift.
        spacing: The physical voxel size.
        mask: Only voxels of the images where this is not zero count.
        intervals: For longitudinal data, the time from each baseline to its image.
        kernel: Turns momentum into velocity; mermaid's default smoother unless given.
        method: "likelihood" registers each subject. "mean" matches the mean image, as the paper does, and
            "variance" the variance image; those two need a template and give no diagnostics.
        loss: How method "mean" compares images.
        learn: "centres", "width" or both, to learn them from the given or chosen layout.
        anisotropic: Fit an amplitude for each axis.
        phases: Fit amplitudes for this many equal parts of the longest interval.
        progress: Called now and then with the share of the work that is done.
    """
    learn = {learn} if isinstance(learn, str) else set(learn)
    for name, values, choices in (("method", {method}, METHODS), ("loss", {loss}, LOSSES), ("learn", learn, LEARNABLE)):
        if unknown := values - set(choices):
            raise InputError(f"{name} cannot be {unknown.pop()!r}: choose from {', '.join(choices)}.")
    if noise is not None:
        noise = _bare(as_noise(noise))
        if learn and not isinstance(noise, RadialNoise):
            raise InputError("learn needs noise with centres and a width: Gaussian or B-spline.")
    if method != "likelihood" and (template is None or intervals is not None):
        raise InputError(f"method '{method}' needs one template and no intervals: use 'likelihood'.")
    study = read_study(template, images, momentum, spacing, mask, intervals, kernel or GaussianKernel())
    freedom = _freedom(study, bool(anisotropic), whole(phases, "phases", 1, MAX_PHASES))
    if progress is not None:
        study = replace(study, progress=progress)
    if noise is not None:
        freedom.check(noise)
    # `same_kind` looks only at whether this is a tensor.
    kind = (
        template
        if study.template is not None
        else study.times
        if (study.baselines or study.images).gives_tensors
        else None
    )

    reference, drift, chosen = study.template, study.momentum, noise is None and not learn
    if method == "likelihood" or noise is None or drift is None or learn:
        seen = observe(study, noise, LEARNING_HEADROOM if learn else 1.0)
        basis, reference, drift = seen.view.basis, seen.template, seen.momentum
        noise = noise or choose_layout(seen.groups, basis, seen.region, single=bool(learn))
        if learn:
            noise = learn_layout(study.model(noise, drift), seen.groups, basis, learn)
        freedom.check(noise)
    assert reference is not None
    model = study.model(noise, drift)
    study.progress(0.9)
    if method != "likelihood":
        law = MapLaw(respond(model))
        fitted = match_moments(study, reference, law, freedom, method, loss)
        return _result(study, noise, fitted, freedom, law, reference, drift, kind)

    carried = seen.carried
    if carried is None or carried.model.noise is not noise or carried.model.momentum is not model.momentum:
        carried = carry(model, basis, study.times)
    likelihood = Likelihood(seen.groups, carried.design(freedom))
    fitted, parameters = most_likely(likelihood, study.grid, study.time)
    factors = calibration(likelihood, parameters, basis, study.time) if chosen else torch.ones_like(fitted.values)
    free = torch.nn.functional.pad(fitted.constrained, (0, 2), value=True)
    return replace(
        _result(study, noise, fitted.scaled(factors), freedom, MapLaw(carried.response), reference, drift, kind),
        explained_variance=explained_variance(seen, likelihood, parameters, free),
        atypicality=same_kind(atypicality(likelihood, parameters, len(study.images)).to(reference), kind),
        negative_log_likelihood=Objective(likelihood, parameters, factors),
    )


def _bare(noise: Noise) -> Noise:
    """The layout alone, cut off from any autograd graph."""
    detached = {name: value.detach() for name, value in vars(noise).items() if isinstance(value, Tensor)}
    return replace(noise, **detached | {"amplitudes": None})  # type: ignore[type-var]


def _freedom(study: Study, anisotropic: bool, phases: int) -> Freedom:
    freedom = Freedom(study.grid.dim, anisotropic, phases, float(study.times.max()))
    exposures = torch.stack([freedom.exposure(time, study.times) for time in study.times.unique().tolist()])
    if torch.linalg.matrix_rank(exposures, rtol=1e-3) < phases:
        raise InputError(
            f"phases={phases} needs intervals of different lengths, ending in each of the {phases} phases."
        )
    return freedom


def _result(
    study: Study,
    noise: Noise,
    fitted: Variances,
    freedom: Freedom,
    law: MapLaw,
    template: Tensor,
    momentum: Tensor | None,
    kind: object,
) -> Fit:
    def each(values: Tensor) -> Array:
        return same_kind(freedom.shaped(values), kind)

    errors, limits = fitted.amplitude_errors()
    covariance, deviation, deviation_limits = displacement_maps(law, fitted, freedom, study.time)
    amplitudes = each(fitted.values.sqrt().to(template))
    study.progress(1.0)
    return Fit(
        noise=replace(noise, amplitudes=amplitudes, duration=freedom.duration if freedom.phases > 1 else 1.0),  # type: ignore[type-var]
        standard_errors=each(errors.to(template)),
        amplitude_intervals=same_kind(
            torch.stack([freedom.shaped(x) for x in limits.T.contiguous()], -1).to(template), kind
        ),
        constrained=each(fitted.constrained),
        displacement_covariance=same_kind(covariance, kind),
        displacement_sd=same_kind(deviation, kind),
        displacement_sd_interval=same_kind(deviation_limits, kind),
        momentum=same_kind(template.new_zeros(study.grid.dim, *template.shape) if momentum is None else momentum, kind),
        template=same_kind(template, kind),
        grid=study.grid,
        count=len(study.images),
        law=law,
    )
