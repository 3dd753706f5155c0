"""Selects the model `sepda_moment` in a JSON file, and fits the noise of a cohort with mermaid's simple interface.

    python demos/noise_from_json.py

The cohort is made up here, so that the answer is known. Put your own template and images in its place.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
from mermaid.fileio import ImageIO
from mermaid.simple_interface import RegisterImagePair

import mermaid_sepda as sepda

# mermaid's images are [batch, channel, X, Y].
name = str(files(sepda) / "data/mni152_slice.nrrd")
source, _, _, spacing = ImageIO().read_to_nc_format(name, intensity_normalize=True, squeeze_image=True)

truth = sepda.GaussianNoise([[0.35, 0.5], [0.62, 0.38], [0.62, 0.62]], 0.13, [0.008, 0.016, 0.012])
targets = sepda.simulate(source[0, 0], truth, count=100, seed=0).images[:, np.newaxis]

# One source and many targets. The file names the model and the layout of the noise.
pair = RegisterImagePair()
pair.register_images(source, targets, spacing, params=str(Path(__file__).with_suffix(".json")), visualize_step=None)

noise, fit = sepda.fitted_noise(pair), sepda.noise_fit(pair)
print("\n  true  fitted  95% limits")
for true, fitted, (low, high) in zip(truth.amplitudes, noise.amplitudes, fit.amplitude_intervals, strict=True):
    print(f"{true:.4f}  {fitted:.4f}  {low:.4f} to {high:.4f}")
