"""The paper's four noise cases, the real templates they are tried on, and cohorts from the independent sampler."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch

from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.noise.families import BSplineNoise, GaussianNoise, SinusoidalNoise
from mermaid_sepda.noise.lattices import square_lattice

from .baseline import particle_sampler

CASES = ("gaussian_hexagonal", "bspline_hexagonal", "gaussian_square", "sinusoidal")
CACHE = Path(os.environ.get("SEPDA_CACHE", "out/cohorts"))


def data_folder():
    if not os.environ.get("SEPDA_DATA"):
        raise SystemExit("Set SEPDA_DATA to the folder of real images.")
    return Path(os.environ["SEPDA_DATA"])


@dataclass(frozen=True)
class Scene:
    """A template and the drift that goes with it."""

    template: np.ndarray
    momentum: np.ndarray


def oasis():
    import nrrd

    return np.array([nrrd.read(str(path))[0].squeeze() for path in sorted((data_folder() / "oasis2d").glob("*.nrrd"))])


def scene(name="brain"):
    """The paper's brain, or an OASIS slice or a sagittal head under the same momentum; all 128 x 128."""
    case = np.load(data_folder() / "brain_pair/case.npz")
    if name == "brain":
        template = case["template"]
    elif name == "oasis":
        template = oasis()[7]
    else:
        from PIL import Image

        template = np.asarray(Image.open(data_folder() / "fair/MRIhead-R.jpg").convert("L")) / 255
    return Scene(np.ascontiguousarray(template, np.float32), case["momentum"].astype(np.float32))


def _mni152():
    (path,) = (data_folder() / "mni152").glob("*.nii.gz")
    return nibabel.load(path)


def volume_pair(voxel=2):
    """MNI152 and Colin27 on the latter's grid, reduced to `voxel` mm and scaled as mermaid scales images."""
    from nibabel.processing import resample_from_to
    from scipy.ndimage import gaussian_filter

    target = nibabel.load(data_folder() / "colin27/ch2.nii.gz")
    both = (x.get_fdata(dtype=np.float32).T for x in (resample_from_to(_mni152(), target, order=1), target))
    small = [gaussian_filter(x, (voxel - 1) * 0.7)[::voxel, ::voxel, ::voxel] for x in both]
    return [np.ascontiguousarray(x / np.quantile(x, 0.99), np.float32) for x in small]


def volume():
    """MNI152 reduced to 64^3, a drift of about two voxels, and 27 Gaussian profiles."""
    from scipy.ndimage import gaussian_filter, zoom

    full = np.asarray(_mni152().dataobj, np.float32).T / 255
    template = zoom(gaussian_filter(full, 1.2), 64 / np.array(full.shape), order=1)
    push = gaussian_filter(np.random.default_rng(0).normal(size=template.shape), 5)
    momentum = np.stack(np.gradient(template)) * push / push.std() * 3
    centres = np.indices((3, 3, 3)).reshape(3, -1).T * 0.22 + 0.28
    i = np.arange(1, 28)
    noise = GaussianNoise(centres, 0.1, 0.006 + 0.0004 * (i + 2 * np.sin(i)))
    return Scene(template, momentum.astype(np.float32)), noise


def true_noise(case):
    """A case of the paper's Table 1. A test holds these to the baseline's, which needs mermaid."""
    if case == "sinusoidal":
        x = np.linspace(0, 1, 128)
        sines = np.sin(np.pi * np.outer(np.arange(1, 5), x)) * (1 - x) * np.cos(5 * x) * 2 / 127
        return SinusoidalNoise(4, np.outer(sines @ x, sines @ x**2).ravel())
    if case == "gaussian_square":
        centres = square_lattice(0.2, margin=0.2)
    else:
        rows = zip(range(-2, 3), (2, 3, 4, 3, 2), strict=True)
        centres = 0.5 + 0.18 * np.array([(r * 3**0.5 / 2, k - (n - 1) / 2) for r, n in rows for k in range(n)])
    i = np.arange(1, len(centres) + 1)
    amplitudes = 0.005 + 0.000625 * (i + 2 * np.sin(i))
    if case == "bspline_hexagonal":
        return BSplineNoise(centres, 0.15, 6 * amplitudes / 5)
    return GaussianNoise(centres, 0.1 if case == "gaussian_square" else 0.008**0.5, amplitudes)


def three_gaussians():
    """The centres of the paper's Experiment B. It gives no width or amplitude; ours are narrower than the lattice's."""
    return GaussianNoise([(0.617, 0.447), (0.406, 0.681), (0.314, 0.251)], 0.07, [0.012] * 3)


def fields(noise, grid):
    """The noise as the independent sampler takes it: [processes, d, *grid]."""
    like = torch.empty(0)
    return torch.einsum("w...,w->w...", noise.vector_fields(grid, grid.axes, like), noise.weights(like, grid.dim)[0])


def traced_maps(momentum, noise, count, seed, spacing=None, steps=32):
    """Maps in voxel indices from the independent sampler, with the draws of its `sample`. Cached: it is slow."""
    grid = Grid(momentum.shape[1:], spacing)
    sigma = fields(noise, grid)
    key = repr((grid, count, seed, steps)).encode() + momentum.tobytes() + sigma.numpy().round(6).tobytes()
    path = CACHE / f"{hashlib.sha256(key).hexdigest()[:16]}.npy"
    if not path.exists():
        increments = torch.randn(count, steps, len(sigma), generator=torch.Generator().manual_seed(seed)) / steps**0.5
        with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
            drift, sigma, increments = (torch.as_tensor(x, device=device) for x in (momentum, sigma, increments))
            maps = [particle_sampler.inverse_maps(drift, sigma, grid.step, part).cpu() for part in increments.split(4)]
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, grid.to_index(torch.cat(maps)).numpy())
    return np.load(path)


def cohort(template, momentum, noise, count=500, seed=0, spacing=None, steps=32):
    """The images that `particle_sampler.sample` gives."""
    maps = traced_maps(momentum, noise, count, seed, spacing, steps)
    return np.array([particle_sampler.map_coordinates(template, x, order=3, mode="nearest") for x in maps], np.float32)


def follow_ups(baselines, times, momentum, noise, seed):
    """Each baseline after its own time. Running for time t is running for 1 with t m and sqrt(t) sigma."""
    images = np.empty_like(baselines)
    for k, time in enumerate(np.unique(times).tolist()):
        (subjects,) = np.nonzero(times == time)
        scaled = noise.with_amplitudes(noise.amplitudes * time**0.5)
        for i, points in zip(
            subjects, traced_maps(momentum * time, scaled, len(subjects), 100 * seed + k), strict=True
        ):
            images[i] = particle_sampler.map_coordinates(baselines[i], points, order=3, mode="nearest")
    return images


def corrupted(images, seed, gain=0.1, bias=0.05, pixel=0.03):
    """Gives each image its own gain, smooth multiplicative bias field and white noise, of these standard deviations."""
    rng = np.random.default_rng(seed)
    count, *shape = images.shape
    field = rng.normal(size=(count, *[3] * len(shape)))
    for n in shape:
        field = np.tensordot(field, np.cos(np.pi * np.outer(np.arange(3), np.linspace(0, 1, n))), ([1], [0]))
    gains = 1 + gain * rng.normal(size=(count, *[1] * len(shape)))
    noisy = images * gains * (1 + bias * field / field.std()) + pixel * rng.normal(size=images.shape)
    return noisy.astype(np.float32)


def relative_error(fitted, true):
    return float(np.linalg.norm(np.abs(fitted) - np.abs(true)) / np.linalg.norm(true))
