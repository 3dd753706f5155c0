"""The template and the drift: the reference that they give, and what a learned reference says of them."""

import torch
from torch import Tensor

from ..errors import InputError
from ..geometry.gaps import filled
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..registration.register import Registration, register
from .dataset import Dataset
from .drift import Drifter
from .objective import TemplateMatch
from .space import edge_strength, structured
from .stack import intensity_levels
from .template import complete_images

DRIFT_TOLERANCE = 1e-3
"""In nats for each degree of freedom: tighter than for a pair, since other optimizers take this as the minimum."""


def first_reference(
    dataset: Dataset, drifter: Drifter | None, subjects: list[int] | None = None
) -> tuple[Tensor, bool]:
    """The drifted template if both are known, or else the plain mean of `subjects`; and whether they are."""
    if dataset.template is None or dataset.momentum is None:
        return filled(dataset.images.moments(subjects)[0]), False
    template = dataset.template
    moved = template if drifter is None else drifter.carry(template[None], drifter.displacement(1)[None])[0]
    mean, deviation = levels_of(moved, dataset)
    return (moved - mean) / deviation, True


def structure_of(dataset: Dataset, reference: Tensor | None = None, strength: bool = False) -> Tensor:
    """Where the `reference`, or else the baselines, show edges that subjects have data for; or their `strength`."""
    if reference is not None:
        edges = edge_strength(reference[None], dataset.grid)[0]
    else:
        assert dataset.baselines is not None
        images = (complete_images(dataset.baselines, batch) for batch in dataset.baselines.batches())
        edges = sum((edge_strength(x, dataset.grid).square().sum(0) for x in images), 0 * dataset.images.counts).sqrt()
    known = dataset.images.counts > 0
    return edges * known if strength else structured(edges, known)


def template_and_drift(
    dataset: Dataset, reference: Tensor, momentum: Tensor | None
) -> tuple[Tensor, Tensor | None, TemplateMatch | None]:
    """Whichever of the two is unknown, from the standardised `reference` to which the drift takes the template.

    Also what a drift that was unknown minimises.
    """
    if dataset.template is None:
        mean, deviation = dataset.images.levels.median(0).values
        undone = (
            reference
            if momentum is None or not momentum.any()
            else Drifter(dataset.drift_model(momentum)).undo(reference)
        )
        return mean + deviation * undone, momentum, None
    if momentum is None:
        known = dataset.images.counts > 0
        mask = None if known.all() else known
        match = register_drift(dataset.template, reference, dataset.grid, mask, dataset.kernel)
        return dataset.template, torch.as_tensor(match.momentum), TemplateMatch.of(match, mask)
    return dataset.template, momentum, None


def register_drift(
    template: Tensor, mean: Tensor, grid: Grid, mask: Tensor | None, kernel: Kernel, momentum: Tensor | None = None
) -> Registration:
    """A cohort's mean has the template's contrast and no outliers, so squared differences are its likelihood."""
    return register(
        template,
        mean,
        grid.spacing,
        mask,
        similarity="ssd",
        kernel=kernel,
        affine=False,
        tolerance=DRIFT_TOLERANCE,
        momentum=momentum,
    )


def levels_of(template: Tensor, dataset: Dataset) -> Tensor:
    """Its mean and standard deviation within the mask."""
    mask = dataset.images.mask
    levels = intensity_levels(template[None], None if mask is None else mask > 0)[0]
    if not levels[1] > 0:
        raise InputError("template is constant inside the mask, so it shows no deformation.")
    return levels
