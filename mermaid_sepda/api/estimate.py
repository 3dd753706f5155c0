"""The function `estimate`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

from ..errors import InputError
from ..estimation.covariates import Covariates
from ..estimation.dataset import read_dataset
from ..estimation.estimate import Options, fit_cohort
from ..estimation.visits import Visits
from ..geometry.kernel import GaussianKernel, Kernel
from ..noise.base import Noise
from ..parallel import Client
from ..registration.affine import Motion
from ..registration.likelihood import Likelihood
from .fit import Fit


def estimate(
    template: Any,
    images: Any,
    noise: Noise | None = None,
    momentum: Any = None,
    spacing: Any = None,
    mask: Any = None,
    *,
    covariates: Any = None,
    subjects: Any = None,
    times: Any = None,
    intervals: Any = None,
    kernel: Kernel | None = None,
    method: Literal["likelihood", "mean", "variance"] = "likelihood",
    loss: Literal["ssd", "ncc"] = "ncc",
    learn: str | Collection[str] = (),
    anisotropic: bool = False,
    phases: int = 1,
    pose: Motion = "rigid",
    similarity: Likelihood | None = None,
    names: Sequence[str] | None = None,
    progress: Callable[[float], object] | None = None,
    client: Client | None = None,
) -> Fit:
    """Finds where, and by how much, `images` are randomly deformed from `template`.

    Args:
        template: An image, or None to estimate it. With `intervals`, one baseline for each image.
        images: `[n, *grid]`, or any iterable of images, which is read once. NaN stands for no data.
        noise: The layout; any amplitudes in it are ignored. None learns vector fields from the cohort.
        momentum: The drift `[d, *grid]`, or None to estimate it. Give zeros for no drift.
        spacing: The physical voxel size.
        mask: Only voxels of the images where this is not zero count.
        covariates: A dict of columns or a DataFrame, numeric or categorical, with a row for each image.
        subjects: For longitudinal data, the person of each image. Each may have any number of visits.
        times: With `subjects`, when each image was taken. Results are for a unit of this time.
        intervals: In place of those, the time from each baseline to its image. Pairs that share a scan are one person.
        kernel: Turns momentum into velocity; mermaid's default smoother unless given.
        method: "likelihood" registers each subject. "mean" matches the mean image, as the paper does, and
            "variance" the variance image; those two need a template and give no diagnostics.
        loss: How method "mean" compares images.
        learn: "centres", "width" or both, to learn them from the given layout, or from a lattice.
        anisotropic: Fit an amplitude for each axis.
        phases: Fit amplitudes for this many equal parts of the longest interval.
        pose: What is position in the scanner, and so no variability: "rigid", "affine" or "none".
        similarity: A likelihood for the registrations, in place of Cauchy residuals.
        names: Of the images, for messages.
        progress: Called now and then with the share of the work that is done.
        client: A Dask client, or any executor, to register the subjects on.

    Returns:
        The noise in units, maps `[*grid]` of the displacement's size in physical units with their limits, the
        template and the drift.
    """
    options = Options(noise, method, loss, frozenset([learn] if isinstance(learn, str) else learn), anisotropic, phases)
    dataset = read_dataset(
        template, images, momentum, spacing, mask, intervals, kernel or GaussianKernel(), pose, names
    )
    dataset = replace(
        dataset, progress=progress or dataset.progress, client=client, likelihood=similarity or dataset.likelihood
    )
    if covariates is not None:
        dataset = replace(dataset, covariates=Covariates.of(covariates, dataset.names))
    if subjects is not None or times is not None:
        if intervals is not None:
            raise InputError("Give either subjects and times, or baselines and intervals.")
        dataset = replace(dataset, visits=Visits.of_table(dataset.images, subjects, times, dataset.names))
    return Fit.of(fit_cohort(dataset, options))
