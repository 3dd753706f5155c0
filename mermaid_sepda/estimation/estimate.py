"""Fits noise fields to a cohort of images."""

from dataclasses import dataclass

import torch

from ..dynamics.inputs import whole
from ..errors import InputError
from ..noise.base import Noise, as_noise
from ..noise.families import RadialNoise
from ..parallel import torch_has_the_cores
from .centres import first_lattice
from .dataset import Dataset
from .design import VarianceStructure
from .fit import FittedModel
from .layout import fit_layout
from .learned import learn_noise
from .origin import first_reference, structure_of
from .preparation import prepare
from .summary import summarise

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
    if options.method != "likelihood" and given.template is None:
        raise InputError(f"method '{options.method}' needs one template and no intervals: use 'likelihood'.")
    structure = _structure(given, options)
    if options.noise is not None:
        structure.check(options.noise)
        options.noise.lengths(given.grid)
    dataset, screening = prepare(given)
    poses = screening.poses[screening.kept]
    if options.learns_fields and dataset.baselines is None:
        found = learn_noise(dataset, poses)
    else:
        noise = _lattice(dataset) if options.noise is None else options.noise.layout()
        found = fit_layout(dataset, poses, noise, structure, options.method, options.loss, options.learn)
    fit = summarise(dataset, screening, found, list(given.names))
    dataset.progress(1.0)
    return fit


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
