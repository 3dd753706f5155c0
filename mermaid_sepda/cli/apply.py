"""`sepda apply`."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..plugin.image_io import read_images, read_labels, write_image
from ..plugin.image_io.formats import stem_of
from ..plugin.image_io.scan import AXES
from ..report.chain import FIELDS, Chain, Link
from ..report.figures import plot_maps
from ..report.folder import ResultFolder
from ..report.record import describe
from ..report.result import load_result
from .console import finish, tracked
from .landmarks import read_points
from .options import described
from .remarks import remarks

BACKWARDS = "inverse:"


def run(
    folder: ResultFolder,
    images: list[Path] | None,
    through: list[str],
    labels: list[Path] | None,
    points: Path | None,
    inverse: bool,
) -> None:
    steps = [(Path(text.removeprefix(BACKWARDS)), text.startswith(BACKWARDS) != inverse) for text in through]
    steps = steps[::-1] if inverse else steps
    files = [*((path, False) for path in images or ()), *((path, True) for path in labels or ())]
    stems = [stem_of(path) for path, _ in files]
    if repeated := [stem for stem in stems if list(map(str.casefold, stems)).count(stem.casefold()) > 1]:
        raise InputError(f"Two inputs are named {repeated[0]}, and so would their results be. Carry them in two runs.")
    fields = [load_result(result).file(name) for result, _ in steps for name in FIELDS]
    if not folder.begin([*(path for path, _ in files), points, *fields]):
        return
    chain = Chain([Link.read(*step) for step in steps])
    way = ", then ".join(f"{result}{' backwards' * backwards}" for result, backwards in steps)
    summary, notes = {"Through": way, "Onto": described(chain.end)}, {}
    if doubtful := [str(link.folder) for link in chain.links if not link.converged]:
        summary["Warning"] = f"the registration in {', '.join(doubtful)} has not converged"
    if points is not None:
        summary["Points"] = _add_points(folder, chain, points)
    for (path, discrete), stem in zip(tracked(files, "Carrying"), stems, strict=True):
        scans = [read_labels(path)] if discrete else read_images(path)
        notes[str(path)] = scans[0].notes
        for frame, scan in enumerate(scans):
            carried, name = chain.image(scan, discrete), stem if len(scans) == 1 else f"{stem}/frame_{frame:04}"
            write_image(folder.image(name), carried, chain.end, labels=discrete)
        if not folder.figures:
            figure = plot_maps({name: carried}, chain.end, "label" if discrete else "intensity", colours="gray")
            folder.add_figure("carried.png", figure, "The first image, where it has arrived.")
    if files:
        summary["Images"] = ", ".join(stems)
    lines, entries = remarks(notes, [])
    record = describe("apply", chain.end, None, {"points": points}, through=[[str(a), b] for a, b in steps])
    finish(folder, record | entries, "Carried through registrations", summary | lines)


def _add_points(folder: ResultFolder, chain: Chain, path: Path) -> str:
    names, index = read_points(path, chain.start)
    found = chain.points(index)
    columns: dict[str, Any] = {"name": names}
    columns |= {"xyz"[axis]: chain.end.to_world(found)[:, axis] for axis in chain.end.world_axes}
    folder.add_table("points.csv", columns | dict(zip(AXES[::-1], found.T[::-1], strict=False)))
    lost = int(np.isnan(found).any(1).sum())
    return f"{len(names) - lost} carried" + f"; {lost} left an image on the way, and are blank" * bool(lost)
