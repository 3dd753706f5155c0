"""Adds noise estimation to an existing shooting run: its momentum is the drift, and the noise is what varies about it.

    python demos/noise_after_shooting.py

The cohort is made up here, so that the answer is known. Put your own template and images in its place.
"""

import numpy as np
from mermaid.module_parameters import ParameterDict
from mermaid.simple_interface import RegisterImagePair

import mermaid_sepda as sepda

x, y = np.indices((48, 48)) / 47
template = np.float32(0.5 + 0.25 * np.sin(14 * x) * np.sin(11 * y) + 0.25 * np.cos(9 * x + 13 * y))
drift = np.float32([0.12 * np.exp(-((x - 0.5) ** 2 + (y - 0.5) ** 2) / 0.05), 0 * x])
truth = sepda.GaussianNoise([[0.3, 0.3], [0.7, 0.6]], 0.2, [0.008, 0.014])
cohort = sepda.simulate(template, truth, drift, count=100, seed=0).images
source, targets, spacing = template[np.newaxis, np.newaxis], cohort[:, np.newaxis], np.array([1 / 47, 1 / 47])

# The run as it was: the template is shot to the cohort's mean.
shooting, mean = RegisterImagePair(), targets.mean(0, keepdims=True)
shooting.register_images(source, mean, spacing, "lddmm_shooting_map", nr_of_iterations=10, visualize_step=None)

# What is added: that momentum is kept, and the noise is fitted to all the targets.
params = ParameterDict()
params["model"]["registration_model"]["momentum"]["freeze"] = True
params["model"]["registration_model"]["noise"]["centres"] = truth.centres.tolist()
params["model"]["registration_model"]["noise"]["width"] = 0.2

pair = RegisterImagePair()
pair.set_model_parameters(shooting.get_model_parameters())
pair.register_images(source, targets, spacing, "sepda_moment", params=params, visualize_step=None)

noise = sepda.fitted_noise(pair)
print("\n  true  fitted")
for true, fitted in zip(truth.amplitudes, noise.amplitudes, strict=True):
    print(f"{true:.4f}  {fitted:.4f}")
