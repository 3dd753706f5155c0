"""`sepda demo`: a cohort with known noise, fitted by mermaid's own optimizer with the model `sepda_moment`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api.results import fitted_noise, noise_fit
from ..dynamics.sampler import simulate
from ..errors import InputError
from ..geometry.foreground import foreground
from ..geometry.grid import Grid
from ..noise.base import Noise
from ..noise.covariance import field_covariance
from ..noise.families import GaussianNoise
from ..noise.lattices import hexagonal_lattice
from ..plugin.driving import run_in_mermaid
from ..plugin.image_io import Cohort, read_image, write_image, write_vectors
from ..plugin.sections import ROOT
from ..registration.register import register
from ..report.figures import plot_maps
from ..report.fit import profile_columns
from ..report.folder import ResultFolder
from ..report.record import describe, plain
from ..report.tables import aligned
from .console import finish
from .options import described, on_device
from .remarks import remarks
from .settings_file import SettingsFile
from .unused import SMOOTHER

SLICE = Path(__file__).parents[1] / "data/mni152_slice.nrrd"
PITCH = {2: 0.17, 3: 0.25}
MAX_VOXELS = 2**28  # in the whole cohort, which mermaid holds in memory


def true_noise(anatomy: NDArray[np.bool_], grid: Grid, given: Noise | None) -> Noise:
    """Unless `given`, a lattice over the anatomy, whose amplitudes rise along one axis and ripple along another."""
    if given is not None:
        if given.amplitudes is None or np.ndim(given.amplitudes) > 1:
            raise InputError(f"Setting {ROOT}.noise.amplitudes: the demo needs one, or one for each profile.")
        return given.with_amplitudes(np.full(given.count(grid.dim), given.amplitudes))
    centres = hexagonal_lattice(PITCH[grid.dim], grid.extent)
    inside = anatomy[tuple((centres / grid.step).round().astype(int).T)]
    centres = centres[inside] if inside.sum() >= 3 else centres
    amplitudes = 0.008 + 0.008 * centres[:, 0] + 0.003 * np.sin(9 * centres[:, -1])
    return GaussianNoise(centres, PITCH[grid.dim] / 2, amplitudes)


def run(
    folder: ResultFolder,
    source: Path | None,
    target: Path | None,
    count: int,
    settings: Path | None,
    seed: int | None,
    device: str,
) -> None:
    chosen = SettingsFile.read(settings)
    drift = None if target else "momentum.file"
    unused = chosen.unused("noise", SMOOTHER, drift, "sampling.seed" if seed is None else None)
    if not folder.begin([source, target, *chosen.files()], ["amplitudes.csv", f"template{folder.suffix}"]):
        return
    scan = read_image(source or SLICE)
    others = Cohort([target or source or SLICE], scan)
    geometry, grid, template = scan.geometry, scan.geometry.grid, scan.data
    seed, kernel, image = chosen.seed(seed), chosen.kernel(grid), on_device(template, device)
    if count * template.size > MAX_VOXELS:
        raise InputError(f"{count} images of {described(geometry)} are too many for the demo: lower --count.")
    anatomy = foreground(template)
    truth = true_noise(anatomy, grid, chosen.noise(None, geometry))
    momentum: Any = chosen.momentum(None, geometry)
    if target is not None:
        momentum = plain(register(image, others[0], grid.spacing, kernel=kernel, affine=False).momentum)
    if momentum is not None:
        write_vectors(folder.field("momentum", geometry), momentum, geometry)

    started = time.perf_counter()
    images = plain(simulate(image, truth, momentum, grid.spacing, count, seed, kernel=kernel).images)
    simulated = time.perf_counter()
    pair = run_in_mermaid(template, images, truth.with_amplitudes(None), momentum, grid, chosen.model)
    fit = replace(noise_fit(pair), noise=fitted_noise(pair))
    seconds = simulated - started, time.perf_counter() - simulated

    unit, true, fitted = geometry.unit, truth.amplitudes * grid.scale, plain(fit.noise.amplitudes) * grid.scale
    table = profile_columns(truth, geometry) | {f"true_{unit}": true, f"fitted_{unit}": fitted}
    table[f"standard_error_{unit}"] = plain(fit.standard_errors) * grid.scale
    folder.add_table("amplitudes.csv", table)
    noises = {"True noise": truth, "Fitted noise": fit.noise}
    fields = {name: field_covariance(noise, grid)[..., 0, 0].sqrt().numpy() for name, noise in noises.items()}
    caption = "The strength of the noise fields that made the cohort, and of those fitted to it."
    folder.add_figure("fields.png", plot_maps(fields, geometry, f"noise SD ({unit})", template, anatomy), caption)
    examples = {"template": template, "subject 0": plain(images[0]), "subject 1": plain(images[1])}
    figure = plot_maps(examples, geometry, "intensity", colours="gray")
    folder.add_figure("samples.png", figure, "The template and the first two simulated subjects.")
    write_image(folder.image("template"), template, geometry)

    error = float(np.linalg.norm(fitted - true) / np.linalg.norm(true))
    summary = {
        "Simulated": f"{count} images of {described(geometry)} in {seconds[0]:.1f} s",
        "Fitted": f"{len(true)} amplitudes through sepda_moment in {seconds[1]:.1f} s, start-up included",
        "Relative error": f"{error:.3f}",
    }
    inputs, figures = {"source": source, "target": target}, {"relative_error": error}
    print(aligned(table), end="\n\n")
    record = describe(
        "demo", geometry, fit.noise, inputs, settings=chosen.model, seed=seed, count=count, figures=figures
    )
    lines, entries = remarks({scan.name: scan.notes} | others.notes, unused)
    finish(folder, record | entries, "Noise recovered from a simulated cohort", summary | lines)
