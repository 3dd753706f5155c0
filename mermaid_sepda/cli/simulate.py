"""`sepda simulate`."""

from pathlib import Path
from typing import Any

import numpy as np

from ..dynamics.sampler import simulate
from ..errors import InputError
from ..plugin.image_io import read_image, write_image, write_map
from ..plugin.image_io.cohort import Levels
from ..report.figures import foreground, plot_maps
from ..report.folder import ResultFolder
from ..report.record import RECORD, describe, plain, read_record
from ..uncertainty.reading import nearest
from .console import finish, progress
from .options import SettingsFile, described, on_device, read_labels

BATCH_VOXELS = 2**24


def run(
    folder: ResultFolder,
    template: Path,
    count: int | None,
    noise_file: Path | None,
    momentum_file: Path | None,
    labels_file: Path | None,
    maps: bool,
    time: float,
    seed: int | None,
    settings_file: Path | None,
    device: str,
) -> None:
    settings = SettingsFile.read(settings_file)
    if (template / RECORD).is_file():
        fit, record = template, read_record(template / RECORD)
        files = {str(name).split(".")[0]: fit / str(name) for name in record.get("files", [])}
        if "template" not in files:
            raise InputError(f"{fit} holds the results of sepda {record.get('command')}, which have no template.")
        template, noise_file, momentum_file = (
            files["template"],
            noise_file or fit,
            momentum_file or files.get("momentum"),
        )
        settings = settings if settings_file else SettingsFile(fit / RECORD, record.get("settings", {}))
    sampling = settings.sections().sampling
    count, seed = count or sampling.count, sampling.seed if seed is None else seed

    scan = read_image(template)
    Levels.of(scan)
    geometry, grid, image = scan.geometry, scan.geometry.grid, on_device(scan.data, device)
    noise = settings.noise(noise_file, geometry)
    if noise is None or noise.amplitudes is None:
        raise InputError(
            "simulate needs amplitudes: give --noise with a result of estimate or with settings that have them."
        )
    momentum = settings.momentum(momentum_file, geometry)
    labels = None if labels_file is None else on_device(read_labels(labels_file, scan), device)
    options: dict[str, Any] = {"kernel": settings.kernel(grid), "time": time, "steps": sampling.steps}

    batch, digits = max(1, BATCH_VOXELS // image.numel()), max(4, len(str(count - 1)))
    shifts, squares, shown = np.zeros((grid.dim, *grid.shape)), np.zeros(grid.shape), {"template": scan.data}
    with progress("Simulating") as report:
        for first in range(0, count, batch):
            drawn: Any = simulate(
                image, noise, momentum, grid.spacing, min(batch, count - first), seed, first=first, **options
            )
            for i, (sample, map) in enumerate(zip(drawn.images, drawn.maps, strict=True), first):
                name = f"sample_{i:0{digits}}"
                write_image(folder.image(f"images/{name}"), plain(sample), geometry)
                if maps:
                    write_map(folder.field(f"displacements/{name}", geometry), plain(map), geometry)
                if labels is not None:
                    moved = plain(nearest(labels, grid.to_index(map)))
                    write_image(folder.image(f"labels/{name}"), moved, geometry, labels=True)
                if i < 2:
                    shown[name] = plain(sample)
                shift = plain(map - grid.identity(map))
                shifts += shift
                squares += np.square(shift).sum(0)
                report((i + 1) / count)

    summary = {"Images": f"{count} of {described(geometry)}, seed {seed}"}
    figure = plot_maps(shown, geometry, "intensity", colours="gray")
    folder.add_figure("samples.png", figure, "The template and the first images drawn from it.")
    if count > 1:
        variance = (squares - np.square(shifts).sum(0) / count).clip(0) / (count - 1) / grid.dim
        sd, region = np.sqrt(variance) * grid.scale, foreground(scan.data)
        figure = plot_maps({"Variability of the drawn maps": sd}, geometry, f"SD ({geometry.unit})", scan.data, region)
        folder.add_figure("variability.png", figure, "The standard deviation of the displacement along an axis.")
        summary["Displacement SD"] = f"median {np.median(sd[region]):.3g} {geometry.unit} over the anatomy"
    inputs = {"template": template, "noise": noise_file, "momentum": momentum_file, "labels": labels_file}
    record = describe("simulate", geometry, noise, inputs, settings=settings.model, seed=seed, count=count, time=time)
    finish(folder, record, "Simulated cohort", summary)
