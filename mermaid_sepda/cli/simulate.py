"""`sepda simulate`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..analysis.sampling import with_appearance
from ..api.fit import load_fit
from ..dynamics.sampler import simulate
from ..errors import InputError
from ..geometry.foreground import foreground
from ..geometry.reading import nearest
from ..plugin.image_io import Scan, read_image, write_image, write_map
from ..plugin.image_io.levels import require_deformable
from ..report.checkpoints import load_arrays, save_arrays
from ..report.figures import plot_maps
from ..report.folder import UNFINISHED, ResultFolder
from ..report.record import RECORD, describe, plain
from ..report.result import Result, load_result
from .cluster import connected
from .console import finish, progress
from .covariates import given_covariates
from .options import described, labels_on, on_device
from .remarks import remarks
from .settings_file import SettingsFile
from .unused import SMOOTHER

BATCH_VOXELS = 2**25  # each batch pays for setting the sampler up
CLUSTER_BATCH_VOXELS = 2**27
CHECKPOINT_SECONDS = 0.5  # and this much again for each million voxels, since larger sums take longer to save


def run(
    folder: ResultFolder,
    template: Path,
    count: int | None,
    noise: Path | None,
    momentum: Path | None,
    labels: Path | None,
    covariates: list[str] | None,
    maps: bool,
    appearance: bool,
    time: float,
    settings: Path | None,
    seed: int | None,
    device: str,
    scheduler: str | None,
) -> None:
    chosen = SettingsFile.read(settings)
    unused = chosen.unused(
        SMOOTHER,
        "sampling.steps",
        None if count else "sampling.count",
        "sampling.seed" if seed is None else None,
        None if noise or chosen.sections().noise.automatic else "noise",
        None if momentum else "momentum.file",
    )
    template, fit = template.parent if template.name == RECORD else template, None
    if (template / RECORD).is_file() or (template / UNFINISHED).is_dir():
        fit, own = load_result(template), chosen.sections()
        template, chosen = fit.file("template"), _over_fit(chosen, fit)
        noise = noise or (fit.folder if own.noise.automatic else None)
        momentum = momentum or (None if own.momentum.file else fit.files.get("momentum"))
    whole = fit is not None and noise == fit.folder and momentum == fit.files.get("momentum")
    if (appearance and fit is None) or (covariates and not whole):
        raise InputError("--appearance and --covariates need the folder of an estimate, with its own noise and drift.")
    sampling = chosen.sections().sampling
    count, seed = count or sampling.count, chosen.seed(seed)
    names = [f"sample_{i:0{max(4, len(str(count - 1)))}}" for i in range(count)]
    kinds = ["images", *["labels"] * bool(labels), *["displacements"] * maps]
    read = [template, labels, fit.folder / RECORD if fit else None, *chosen.files(noise, momentum)]
    if not folder.begin(read, [f"{kind}/{names[0]}{folder.suffix}" for kind in kinds]):
        return

    scan = read_image(template)
    if fit is not None:  # which its image files cannot tell
        geometry = replace(scan.geometry, placed=fit.geometry.placed, declared=fit.geometry.declared)
        scan = replace(scan, geometry=geometry)
    notes = {scan.name: scan.notes}
    require_deformable(scan)
    geometry, grid, image = scan.geometry, scan.geometry.grid, on_device(scan.data, device)
    fields = chosen.noise(noise, geometry)
    if fields is None or fields.amplitudes is None:
        raise InputError(
            "simulate needs amplitudes: give --noise with a result of estimate or with settings that have them."
        )
    drift = chosen.momentum(momentum, geometry)
    regions = None if labels is None else on_device(labels_on(labels, scan, notes), device)
    options: dict[str, Any] = {"kernel": chosen.kernel(grid), "time": time, "steps": sampling.steps}
    model = (
        None if fit is None or (fit.record["version"] == 1 and not (appearance or covariates)) else load_fit(fit.folder)
    )
    if model is not None and not chosen.model.get("forward_model", {}).get("smoother"):
        options["kernel"] = model.kernel
    draw: Any = partial(simulate, image, fields, drift, grid.spacing, **options)
    if model is not None and whole and (covariates or model.covariates or model.change):
        draw = partial(model.sample, covariates=given_covariates(model, covariates), **options)
    inputs = {"template": template, "noise": noise, "momentum": momentum, "labels": labels}
    record = describe("simulate", geometry, fields, inputs, settings=chosen.model, seed=seed, count=count, time=time)
    if "file" in record["noise"]:  # the fields stay where they are
        del record["noise"]

    checkpoint = folder.progress(record, image, drift, regions, fields.weights(image, grid.dim)) / "sums.npz"
    begun = [np.zeros((), int), np.zeros((grid.dim, *grid.shape)), np.zeros(grid.shape)]
    done, shifts, squares = load_arrays(checkpoint) if checkpoint.exists() else begun
    batch = max(1, (CLUSTER_BATCH_VOXELS if scheduler else BATCH_VOXELS) // image.numel())
    start, saved, identity = int(done), monotonic(), grid.identity(image)
    with connected(scheduler) as client, progress("Simulating") as report:
        for first in range(start, count, batch):
            size = min(batch, count - first)
            drawn: Any = draw(size, seed, first=first, client=client)
            if model is not None and appearance:
                drawn = with_appearance(model, drawn, first)
            for i, (sample, map) in enumerate(
                zip(drawn.images, torch.as_tensor(drawn.maps).to(image), strict=True), first
            ):
                write_image(folder.image(f"images/{names[i]}"), plain(sample), geometry)
                if maps:
                    write_map(folder.field(f"displacements/{names[i]}", geometry), plain(map), geometry)
                if regions is not None:
                    moved = plain(nearest(regions, grid.to_index(map)))
                    write_image(folder.image(f"labels/{names[i]}"), moved, geometry, labels=True)
                shift = plain(map.sub_(identity))
                shifts += shift
                squares += np.einsum("i...,i...->...", shift, shift)
                if monotonic() - saved >= CHECKPOINT_SECONDS * (1 + image.numel() / 1e6):
                    folder.sync()
                    save_arrays(checkpoint, [i + 1, shifts, squares])
                    saved = monotonic()
                report((i + 1 - start) / (count - start))
            del drawn, sample, map, shift  # or two batches would be in memory at once

    shown = {"template": scan.data} | {name: read_image(folder.image(f"images/{name}")).data for name in names[:2]}
    figure = plot_maps(shown, geometry, "intensity", colours="gray")
    folder.add_figure("samples.png", figure, "The template and the first images drawn from it.")
    lines, entries = remarks(notes, unused)
    summary, figures = {"Images": f"{count} of {described(geometry)}, seed {seed}"} | lines, {}
    if count > 1:
        variance = (squares - np.square(shifts).sum(0) / count).clip(0) / (count - 1) / grid.dim
        figures["median_sd"] = median = _add_variability(folder, scan, np.sqrt(variance) * grid.scale)
        summary["Displacement SD"] = f"median {median:.3g} {geometry.unit} over the anatomy"
    finish(folder, record | {"figures": figures} | entries, "Simulated cohort", summary)


def _over_fit(chosen: SettingsFile, fit: Result) -> SettingsFile:
    """The user's settings, and where they give none the fit's own smoother and sampling."""
    fitted = fit.record.get("settings", {})
    model = {key: value for key, value in fitted.items() if key not in ("noise", "momentum")} | chosen.model
    if not (model.get("forward_model") or {}).get("smoother") and "forward_model" in fitted:
        model["forward_model"] = fitted["forward_model"]
    return replace(chosen, path=chosen.path or fit.folder / RECORD, model=model)


def _add_variability(folder: ResultFolder, scan: Scan, sd: NDArray[Any]) -> float:
    region, label = foreground(scan.data), f"SD ({scan.geometry.unit})"
    figure = plot_maps({"Variability of the drawn maps": sd}, scan.geometry, label, scan.data, region)
    folder.add_figure("variability.png", figure, "The standard deviation of the displacement along an axis.")
    return float(np.median(sd[region]))
