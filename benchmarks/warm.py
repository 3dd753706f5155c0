"""Importing this loads and uses the libraries once, so that processes forked afterwards pay no first-call costs."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import mermaid_sepda as sepda
from mermaid_sepda.plugin.image_io import Geometry, read_image, write_image
from mermaid_sepda.plugin.quiet import quiet

from .mermaid_loop import fit_noise


def _warm_up():
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for shape in ((10, 10, 10), (24, 24)):
        image = gaussian_filter(np.random.default_rng(0).random(shape, np.float32), 1)
        noise = sepda.GaussianNoise([[0.5] * len(shape)], 0.3, 0.02)
        images = sepda.simulate(image, noise, count=8, seed=0).images
    fit_noise(image, images, noise.with_amplitudes(None), np.zeros((2, *shape), np.float32))
    sepda.register(image, images[0])
    with tempfile.TemporaryDirectory() as folder:
        write_image(Path(folder, "image.nii.gz"), image, Geometry.of(shape))
        read_image(Path(folder, "image.nii.gz"))


with quiet():
    _warm_up()
