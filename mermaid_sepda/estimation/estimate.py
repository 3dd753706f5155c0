"""Fits noise fields to a cohort of images."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import whole
from ..dynamics.moments import MapLaw
from ..dynamics.response import respond
from ..errors import InputError
from ..geometry.kernel import GaussianKernel, Kernel
from ..noise.families import Noise, RadialNoise, as_noise
from ..parallel import Client, torch_has_the_cores
from .amplitudes import most_likely
from .calibration import calibration
from .design import Freedom, carry
from .diagnostics import atypicality, explained_variance
from .fit import Fit, Objective
from .layout import choose_layout
from .learning import learn_layout
from .likelihood import Likelihood
from .matching import match_moments
from .observation import Observation, observe
from .rehearsal import rehearsal
from .study import Study, read_study
from .summary import summarise

METHODS, LOSSES, LEARNABLE = ("likelihood", "mean", "variance"), ("ssd", "ncc"), ("centres", "width")
MAX_PHASES = 8
LEARNING_HEADROOM = 0.65
"""Learning may find narrower profiles, so the basis is made for this share of the given width."""


@torch.inference_mode(False)
@torch.enable_grad()
@torch_has_the_cores()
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
    client: Client | None = None,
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
        client: A Dask client, or any executor, to register the subjects on.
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
    study = replace(study, progress=progress or study.progress, client=client)
    freedom = _freedom(study, bool(anisotropic), whole(phases, "phases", 1, MAX_PHASES))
    if noise is not None:
        freedom.check(noise)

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
    if method == "likelihood":
        fit = _by_likelihood(study, seen, model, freedom, chosen)
    else:
        law = MapLaw(respond(model))
        fit = summarise(
            study, model, reference, match_moments(study, reference, law, freedom, method, loss), freedom, law
        )
    study.progress(1.0)
    return fit


def _by_likelihood(study: Study, seen: Observation, model: Model, freedom: Freedom, chosen: bool) -> Fit:
    carried, basis = seen.carried, seen.view.basis
    if carried is None or carried.model.noise is not model.noise or carried.model.momentum is not model.momentum:
        carried = carry(model, basis, study.times)
    likelihood = Likelihood(seen.groups, carried.design(freedom))
    fitted, parameters = most_likely(likelihood, study.grid, study.time)
    free = torch.nn.functional.pad(fitted.constrained, (0, 2), value=True)
    explained = explained_variance(seen, likelihood, parameters, free)
    factors = calibration(likelihood, parameters, basis, study.time, chosen)
    if factors is None:
        factors = rehearsal(study, model, seen.template, fitted, freedom, explained)
    return replace(
        summarise(study, model, seen.template, fitted.scaled(factors), freedom, MapLaw(carried.response)),
        explained_variance=explained,
        history=tuple(seen.alignment.history),
        atypicality=study.out(atypicality(likelihood, parameters, seen.alignment.excess)),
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
