"""Turns fitted variances into the result that users see."""

from dataclasses import replace

import torch
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.moments import MapLaw
from .cohort import intensity_levels
from .design import Freedom
from .fit import Fit
from .intervals import Variances, displacement_maps
from .study import Study


def summarise(study: Study, model: Model, template: Tensor, fitted: Variances, freedom: Freedom, law: MapLaw) -> Fit:
    errors, limits = fitted.amplitude_errors()
    covariance, deviation, deviation_limits = displacement_maps(law, fitted, freedom, study.time)
    contrast = intensity_levels(template[None], study.images.inside)[0, 1]
    fields = {
        "amplitudes": study.out(freedom.shaped(fitted.values.sqrt())),
        "duration": freedom.duration if freedom.phases > 1 else 1.0,
    }
    return Fit(
        noise=replace(model.noise, **fields),  # type: ignore[type-var]
        standard_errors=study.out(freedom.shaped(errors)),
        amplitude_intervals=study.out(torch.stack([freedom.shaped(x) for x in limits.T.contiguous()], -1)),
        constrained=study.out(freedom.shaped(fitted.constrained)),
        displacement_covariance=study.out(covariance),
        displacement_sd=study.out(deviation),
        displacement_sd_interval=study.out(deviation_limits),
        momentum=study.out(
            template.new_zeros(study.grid.dim, *template.shape) if model.momentum is None else model.momentum
        ),
        template=study.out(template),
        grid=study.grid,
        count=len(study.images),
        observed_variance=None if study.baselines else study.out(study.images.variance * contrast**2),
        law=law,
    )
