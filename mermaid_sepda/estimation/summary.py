"""Turns an estimator's findings into a fitted model, with a row for every image that was given."""

import math

import torch
from torch import Tensor

from ..geometry.foreground import foreground
from ..geometry.grid import Grid
from ..geometry.pyramid import Level
from ..noise.base import Noise
from .appearance import Appearance
from .atlas import Atlas, Registered
from .check import MOST_IMAGES, Check
from .dataset import LEAST_IMAGES, Dataset
from .findings import Findings
from .fit import FittedModel
from .origin import levels_of
from .pose import Thumbnails
from .screening import Screening
from .space import coverage

MOST_MODES, MODE_VALUES = 64, 2**28
"""`modes` are at full resolution, so only this many are given, and no more than a gigabyte of them."""
MODE_CELLS = {2: 48, 3: 20}
"""Along the longest side, on which a layout's modes are found."""
TEXTURE_VOXELS = {False: 2**17, True: 2**20}
"""Of the subjects whose residuals give the texture, by whether the noise is learned: about 2% of either fit's time."""


def summarise(
    dataset: Dataset, screening: Screening, found: Findings, names: list[str], atlas: Atlas | None = None
) -> FittedModel:
    """With the `atlas` of the registrations that were found, unless another is given."""
    grid, stack, out, state = dataset.grid, dataset.images, dataset.out, found.state
    counts, like = stack.counts, stack.like
    weights, shares, loadings = principal_modes(
        found.noise, found.template, grid, found.predictions, found.rank is not None
    )
    # Each image's row among those that were kept. Strays get one more, at the end.
    place = {image: row for row, image in enumerate(screening.kept)}
    rows = [place.get(screening.copies.get(i, i), len(place)) for i in range(len(screening.poses))]

    registered = appearance = check = None
    if state is not None and dataset.baselines is None:
        known = dataset.template is not None and dataset.momentum is not None
        thumbnails = Thumbnails.of(stack, grid, range(min(len(stack), MOST_IMAGES)))
        check = Check.of(thumbnails)
        atlas = Atlas.of(state, thumbnails, dataset.drift_model(found.momentum), centred=not known)
        poses = torch.cat([screening.poses[screening.kept], torch.eye(grid.dim + 1).to(like)[None]])[rows]
        registered = Registered(
            by_image(state.velocities - atlas.centre, rows), poses, by_image(found.excess, rows, math.inf)
        )
        appearance = Appearance.of(state, min(32, max(2, TEXTURE_VOXELS[found.rank is not None] // like.numel())))
    covered = None if atlas is None else coverage(stack, atlas.basis)
    shift, turn = (0.0, 0.0) if found.pose_sd is None else found.pose_sd.tolist()
    unmeasured = like.new_tensor([0.0, math.inf])
    return FittedModel(
        noise=_in_kind(found.noise, dataset),
        standard_errors=out(found.standard_errors),
        amplitude_intervals=out(found.amplitude_intervals),
        constrained=out(found.constrained),
        displacement_covariance=out(found.covariance),
        displacement_sd=out(found.covariance.diagonal(0, -2, -1).mean(-1).sqrt()),
        displacement_sd_interval=out(torch.where((counts >= LEAST_IMAGES)[..., None], found.limits, unmeasured)),
        subject_counts=out(counts.int()),
        momentum=out(like.new_zeros(grid.dim, *grid.shape) if found.momentum is None else found.momentum),
        template=out(found.template),
        grid=grid,
        kernel=dataset.kernel,
        count=len(stack),
        mode_shares=out(shares),
        mode_weights=out(weights),
        loadings=None if loadings is None else out(by_image(loadings, rows)),
        rank=found.rank,
        left_out=dict(
            sorted(({i: f"it is a copy of {names[j]}" for i, j in screening.copies.items()} | screening.strays).items())
        ),
        pose_sd=(shift * grid.scale, math.degrees(turn)),
        corrections=found.corrections,
        observed_variance=None
        if dataset.baselines
        else out(stack.moments()[1] * levels_of(found.template, dataset)[1] ** 2),
        explained_variance=found.explained_variance,
        atypicality=None if found.atypicality is None else out(by_image(found.atypicality, rows, math.inf)),
        history=() if state is None else state.history,
        negative_log_likelihood=found.objective,
        drift_objective=found.drift_objective,
        mean_displacement=found.mean_displacement,
        atlas=atlas,
        registered=registered,
        present=None if covered is None else covered > 0.5,
        appearance=appearance,
        check=check,
        covariates=dataset.covariates,
    )


def by_image(values: Tensor, rows: list[int], stray: float = 0.0) -> Tensor:
    """These `rows` of the values. The row past the last is that of the strays."""
    return torch.cat([values, torch.full_like(values[:1], stray)])[rows]


def principal_modes(
    noise: Noise, like: Tensor, grid: Grid, predictions: Tensor | None = None, learned: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Of the fields over the anatomy of the template `like`: their weights, shares, and the subjects' loadings."""
    sd = noise.weights(like, grid.dim).square().mean(0).sqrt()
    if learned:  # Learned fields are principal components already.
        variances, rotation = sd.square(), torch.diag(torch.ones_like(sd))
    else:
        level = Level.tiling(grid, MODE_CELLS[grid.dim])
        anatomy = torch.from_numpy(foreground(level.reduce(like).cpu().numpy())).to(like.device)
        rows = noise.vector_fields(grid, level.axes, like)[..., anatomy].flatten(1) * sd[:, None]
        variances, rotation = (x.flip(-1).to(like) for x in torch.linalg.eigh((rows @ rows.T).double()))
    shares = variances.clamp_min(0) / variances.sum().clamp_min(1e-30)
    endpoints = None if predictions is None else predictions.to(like) / sd.clamp_min(1e-20)
    shown = max(1, min(MOST_MODES, MODE_VALUES // (grid.dim * like.numel()), int((shares > 1e-6).sum())))
    rotation = rotation[:, :shown]
    return rotation.T * sd, shares[:shown], None if endpoints is None else endpoints @ rotation


def _in_kind(noise: Noise, dataset: Dataset) -> Noise:
    """With NumPy arrays in place of the tensors that were fitted, unless the images came as tensors."""
    terms = [
        type(term)(**{key: dataset.out(x) if isinstance(x, Tensor) else x for key, x in term.arguments().items()})
        for term in noise.terms
    ]
    return sum(terms[1:], terms[0])
