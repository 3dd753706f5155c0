"""One pair, from its images to the files of its result folder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..geometry.foreground import foreground
from ..plugin.image_io.alignment import Align
from ..registration.register import Registration, register
from ..report.folder import Findings, ResultFolder
from ..report.labels import add_labels
from ..report.record import describe
from ..report.registration import add_landmarks, add_match, add_posterior
from ..uncertainty.posterior import Posterior, posterior
from .options import described, on_device
from .pair_inputs import PairFiles, PairInputs
from .remarks import remarks
from .settings_file import SettingsFile
from .unused import SMOOTHER

Progress = Callable[[str], AbstractContextManager[Callable[[float], None] | None]]
_WRITING = threading.Lock()  # a Dask worker runs tasks in threads, which neither matplotlib nor `quiet` can share


@dataclass(frozen=True)
class Outcome:
    """What `ResultFolder.finish` takes."""

    record: dict[str, Any]
    title: str
    summary: dict[str, str]


@dataclass(frozen=True)
class Job:
    """What all pairs of a command share. `overrides` are its options that replace `settings`."""

    command: str
    settings: SettingsFile
    overrides: dict[str, Any]
    align: Align
    seed: int
    device: str
    placement_sd: float
    unused: list[str]

    @classmethod
    def of(
        cls,
        command: str,
        settings: SettingsFile,
        options: dict[str, Any],
        align: Align,
        seed: int | None,
        device: str,
        placement_sd: float,
    ) -> Self:
        """`options` replace the settings of the same names, unless they are None."""
        overrides = {name: value for name, value in options.items() if value is not None}
        laplace: Any = settings.all_sections()["laplace"]
        shoots = overrides.get("transform", laplace.transform) in ("auto", "geodesic")
        sobolev = laplace.prior == "sobolev"
        passed = {*overrides, None if sobolev else "operator"}
        read = [f"laplace.{key}" for key in type(laplace).model_fields if key not in passed]
        others = SMOOTHER if shoots and not sobolev else None, "sampling.seed" if seed is None else None
        unused = settings.unused(*read, "similarity_measure.type", *others)
        return cls(command, settings, overrides, align, settings.seed(seed), device, placement_sd, unused)

    def read(self, files: PairFiles) -> tuple[PairInputs, dict[str, Any]]:
        """The images, and the keywords of `register`."""
        laplace: Any = self.settings.all_sections()["laplace"]
        inputs = PairInputs.read(files, self.align, self.overrides.get("affine", laplace.affine))
        grid = inputs.target.geometry.grid
        start = None if files.initial is None else np.eye(grid.dim + 1)
        return inputs, self.settings.registration(grid, self.overrides) | {"start": start}

    def run(
        self,
        folder: ResultFolder,
        inputs: PairInputs,
        options: dict[str, Any],
        progress: Progress = lambda _: nullcontext(),
    ) -> Outcome:
        """Registers, and writes all but the page and the record."""
        images = inputs.placement.image(inputs.source.data), inputs.target.data
        source, target = (on_device(image, self.device) for image in images)
        spacing, post = inputs.target.geometry.grid.spacing, None
        with progress("Registering") as report:
            match = register(
                source, target, spacing, inputs.mask, source_mask=inputs.source_mask, progress=report, **options
            )
        with _WRITING:  # before the posterior, so that the two do not need their memory at once
            anatomy = foreground(inputs.target.data, inputs.mask)
            parts = [add_match(folder, match, inputs.source, inputs.placement, inputs.mask, anatomy)]
        if self.command == "uncertainty" and match.converged:
            with progress("Posterior") as report:
                post = posterior(match, seed=self.seed, progress=report)
        with _WRITING:
            if post is not None:
                parts.append(add_posterior(folder, post, inputs.placement, anatomy))
            parts += self._add_measurements(folder, inputs, match, post)
        return self._outcome(inputs, match, post, parts)

    def _add_measurements(
        self, folder: ResultFolder, inputs: PairInputs, match: Registration, post: Posterior | None
    ) -> Iterator[Findings]:
        placement, marks = inputs.placement, inputs.landmarks
        if inputs.labels is not None:
            yield add_labels(folder, match, post, inputs.labels, inputs.target_labels, placement, self.seed)
        if marks is not None:
            points = marks.names, marks.target, marks.source
            yield add_landmarks(folder, match, post, placement, *points, self.placement_sd)

    def _outcome(
        self, inputs: PairInputs, match: Registration, post: Posterior | None, parts: list[Findings]
    ) -> Outcome:
        files, geometry = inputs.files, inputs.target.geometry
        lines, entries = remarks(inputs.notes, self.unused)
        summary = {"Images": f"{files.source.name} onto {files.target.name}, {described(geometry)}", **lines}
        summary["Solver"] = match.message
        figures = {"converged": match.converged, "alpha": match.alpha, "noise_sd": match.noise_sd}
        for findings, numbers in parts:
            summary |= findings
            figures |= numbers
        record = describe(
            self.command, geometry, None, vars(files), settings=self.settings.model, seed=self.seed, figures=figures
        )
        return Outcome(record | entries, "Registration" if post is None else "Uncertainty of a registration", summary)
