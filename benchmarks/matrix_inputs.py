"""The images, noise and cohorts of the matrix. They are made once, in a scratch folder, and never timed."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.plugin.image_io import Cohort, Geometry, read_image, write_image, write_vectors

from .cases import data_folder
from .mermaid_loop import described

SIZES = {"64": (64, 64), "128": (128, 128), "512": (512, 512), "64x3": (64, 64, 64), "1mm": (189, 233, 197)}
LABELS = {"64": "64^2", "128": "128^2", "512": "512^2", "64x3": "64^3", "1mm": "1 mm"}
PART_VOXELS = 2**23
YEARS = (0.5, 1.0, 1.5)


def _resized(image, shape):
    factors = np.array(shape) / image.shape
    smooth = ndimage.gaussian_filter(image, (0.5 / factors - 0.5).clip(0))
    return ndimage.zoom(smooth, factors, order=1)


def _real_pair(size, folder):
    """FAIR's two histological sections at 512^2. Else Colin27 and MNI152 on the latter's grid, or a slice of each."""
    if size == "512":
        from PIL import Image

        sections = [Image.open(data_folder() / f"fair/HNSP-{side}.jpg").convert("L") for side in "TR"]
        return [np.pad(np.asarray(x, np.float32), ((128, 128), (0, 0)), "edge") for x in sections]
    if not (stored := folder / "volumes.npy").exists():
        (path,) = (data_folder() / "mni152").glob("*.nii*")
        mni, colin = read_image(path), data_folder() / "colin27/ch2.nii.gz"
        np.save(stored, [Cohort([colin], mni).placements[0].image(read_image(colin).data), mni.data])
    chosen = {"64": np.s_[:, 110], "128": np.s_[88]}.get(size, ...)
    return [x[chosen] if size == "1mm" else _resized(x[chosen], SIZES[size]) for x in np.load(stored)]


@dataclass(frozen=True)
class Inputs:
    """`count` subjects of one size, drawn by `simulate` from the pair's source with `profiles` Gaussian profiles."""

    scratch: Path
    size: str
    count: int
    profiles: int

    @property
    def geometry(self):
        return Geometry.of(SIZES[self.size])

    @property
    def folder(self):
        return self.scratch / f"{self.size}-{self.count}-{self.profiles}"

    def pair(self):
        if not (path := self.scratch / f"{self.size}.npy").exists():
            np.save(path, np.float32([x / np.quantile(x, 0.99) for x in _real_pair(self.size, self.scratch)]))
        return np.load(path)

    def template(self):
        return self.pair()[0].copy()

    def momentum(self):
        """Two smooth pushes, which move points by up to about 2% of the side."""
        grid = Grid(SIZES[self.size])
        momentum = np.zeros((grid.dim, *grid.shape), np.float32)
        for axis, place in enumerate((0.4, 0.6)):
            bumps = [np.exp(-((x / x.max() - place) ** 2) / 0.02) for x in np.ix_(*grid.axes)]
            momentum[axis] = 0.025 * grid.dim * np.prod(np.broadcast_arrays(*bumps), 0)
        return momentum

    def noise(self):
        """The points of a square lattice that are nearest the middle; amplitudes are about a tenth of the width."""
        extent = np.array(Grid(SIZES[self.size]).extent)
        side = int(np.ceil(self.profiles ** (1 / len(extent)) - 1e-9))
        offsets = (np.indices([side] * len(extent)).reshape(len(extent), -1).T - (side - 1) / 2) * 0.7 / side
        centres = (0.5 + offsets[np.argsort(np.square(offsets).sum(1), kind="stable")[: self.profiles]]) * extent
        width = 0.35 / side
        return sepda.GaussianNoise(centres, width, width * np.random.default_rng(0).uniform(0.06, 0.12, self.profiles))

    def layout(self):
        return self.noise().with_amplitudes(None)

    def parts(self):
        """The index of the first subject and the count, for each part of the cohort."""
        size = max(4, PART_VOXELS // int(np.prod(SIZES[self.size])))
        return [(first, min(size, self.count - first)) for first in range(0, self.count, size)]

    def stream(self):
        for first, _ in self.parts():
            yield from np.load(self.folder / f"{first}.npy")

    def images(self):
        return np.stack(list(self.stream()))

    def visits(self):
        """Baselines, follow-ups and the years between them."""
        baselines, years = self.images(), np.resize(YEARS, self.count)
        return baselines, np.load(self.folder / "follow-ups.npy"), years

    def file(self, name):
        return self.folder / name


def prepare(watch, inputs, needs):
    """Makes those of "cohort", "visits" and "files" that `needs` names, unless they are there."""
    folder, pair, geometry = inputs.folder, inputs.pair(), inputs.geometry
    folder.mkdir(exist_ok=True)
    noise, momentum = inputs.noise(), inputs.momentum()
    if "cohort" in needs and not (folder / f"{inputs.parts()[-1][0]}.npy").exists():
        for first, count in inputs.parts():
            drawn = sepda.simulate(pair[0], noise, momentum, count=count, seed=1, first=first)
            np.save(folder / f"{first}.npy", drawn.images)
    if "visits" in needs:
        visits = enumerate(zip(inputs.stream(), np.resize(YEARS, inputs.count), strict=True))
        later = [sepda.simulate(x, noise, momentum, seed=2, first=i, time=t).images[0] for i, (x, t) in visits]
        np.save(folder / "follow-ups.npy", later)
    if "files" in needs and not (folder / "settings.json").exists():
        for name, image in zip(("source", "target"), pair, strict=True):
            write_image(folder / f"{name}.nii", image, geometry)
        write_vectors(folder / "momentum.nii", momentum, geometry)
        settings = {"model": {"registration_model": {"noise": described(noise)}}}
        (folder / "settings.json").write_text(json.dumps(settings))
    if {"files", "cohort"} <= set(needs) and not (folder / "scans").exists():
        (folder / "scans").mkdir()
        for i, image in enumerate(inputs.stream()):
            write_image(folder / f"scans/{i:04}.nii.gz", image, geometry)
