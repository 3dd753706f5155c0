"""Fits noise fields to a cohort of images."""

from dataclasses import dataclass, replace

import torch

from ..dynamics.inputs import whole
from ..errors import InputError
from ..noise.base import Noise, as_noise
from ..noise.families import RadialNoise
from ..parallel import torch_has_the_cores
from .centres import first_lattice
from .dataset import LEAST_IMAGES, Dataset
from .design import VarianceStructure
from .fit import FittedModel
from .layout import fit_layout
from .learned import learn_noise
from .origin import first_reference, structure_of
from .over_time import fit_over_time
from .preparation import prepare
from .summary import summarise
from .visits import Visits

METHODS, LOSSES, LEARNABLE = ("likelihood", "mean", "variance"), ("ssd", "ncc"), ("centres", "width")
MAX_PHASES = 8


@dataclass(frozen=True)
class Options:
    """The arguments of `estimate` that say what to fit, and how."""

    noise: Noise | None = None
    method: str = "likelihood"
    loss: str = "ncc"
    learn: frozenset[str] = frozenset()
    anisotropic: bool = False
    phases: int = 1

    def __post_init__(self) -> None:
        given = ("method", {self.method}, METHODS), ("loss", {self.loss}, LOSSES), ("learn", self.learn, LEARNABLE)
        for name, values, choices in given:
            if unknown := set(values) - set(choices):
                raise InputError(f"{name} cannot be {unknown.pop()!r}: choose from {', '.join(choices)}.")
        if self.noise is not None and not isinstance(as_noise(self.noise), RadialNoise) and self.learn:
            raise InputError("learn needs noise with centres and a width: Gaussian or B-spline.")
        whole(self.phases, "phases", 1, MAX_PHASES)

    @property
    def learns_fields(self) -> bool:
        return self.noise is None and self.method == "likelihood" and not self.learn and self.phases == 1


@torch.inference_mode(False)
@torch.enable_grad()
@torch_has_the_cores()
def fit_cohort(given: Dataset, options: Options) -> FittedModel:
    visits = given.visits
    if options.method != "likelihood" and (given.template is None or visits):
        raise InputError(f"method '{options.method}' needs one template and no visits: use 'likelihood'.")
    if given.baselines is not None:
        visits = Visits.of_pairs(given.baselines, given.images, given.times.tolist(), given.names)
    if visits and options.learns_fields:
        fit = fit_over_time(given, visits)
        given.progress(1.0)
        return fit
    given = given if visits is None else _as_pairs(given, visits)
    structure = _structure(given, options)
    if options.noise is not None:
        structure.check(options.noise)
        options.noise.lengths(given.grid)
    dataset, screening = prepare(given)
    poses = screening.poses[screening.kept]
    if options.learns_fields:
        found = learn_noise(dataset, poses)
    else:
        noise = _lattice(dataset) if options.noise is None else options.noise.layout()
        found = fit_layout(dataset, poses, noise, structure, options.method, options.loss, options.learn)
    fit = summarise(dataset, screening, found, list(given.names))
    dataset.progress(1.0)
    return fit


def _as_pairs(dataset: Dataset, visits: Visits) -> Dataset:
    """Each visit but a person's first, with the one before it as its baseline. Such steps are independent."""
    if dataset.covariates is not None:
        raise InputError("Covariates of visits need learned noise: leave out noise, learn and phases.")
    steps = visits.steps()
    if len(steps) < LEAST_IMAGES:
        raise InputError(f"Too few visits: a variance needs {LEAST_IMAGES} that follow an earlier one of their person.")
    return replace(
        dataset,
        images=visits.scans.picked([visits.rows[row] for row in steps]),
        baselines=visits.scans.picked([before for before, _ in steps.values()]),
        times=dataset.times.new_tensor([interval for _, interval in steps.values()]),
        template=None,
        names=[dataset.names[row] for row in steps],
        visits=None,
    )


def _lattice(dataset: Dataset) -> Noise:
    """For the options that need a layout of few profiles, when none is given."""
    reference = None if dataset.baselines else first_reference(dataset, None)[0]
    return first_lattice(structure_of(dataset, reference), dataset.grid)


def _structure(dataset: Dataset, options: Options) -> VarianceStructure:
    phases = options.phases
    structure = VarianceStructure(dataset.grid.dim, bool(options.anisotropic), phases, float(dataset.times.max()))
    exposures = torch.stack([structure.exposure(time, dataset.times) for time in dataset.times.unique().tolist()])
    if torch.linalg.matrix_rank(exposures, rtol=1e-3) < phases:
        raise InputError(
            f"phases={phases} needs intervals of different lengths, ending in each of the {phases} phases."
        )
    return structure
