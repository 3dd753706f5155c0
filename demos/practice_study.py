"""Makes the simulated study of docs/tutorial.md from the shipped MNI152 slice.

    python demos/practice_study.py FOLDER

Forty people have three visits each. The patients' ventricles are larger, and grow faster. A new patient has a swelling.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from mermaid_sepda.cli.demo import SLICE
from mermaid_sepda.plugin import image_io

PEOPLE, YEARS = 40, (0.0, 1.5, 3.0)


def main(folder):
    folder, scan, rng = Path(folder), image_io.read_image(SLICE), np.random.default_rng(0)
    (folder / "scans").mkdir(parents=True)
    pixels = np.indices(scan.data.shape).astype(float)

    def swelling(centre, width):
        offsets = pixels - np.reshape(centre, (2, 1, 1))
        return offsets * np.exp(-(offsets**2).sum(0) / (2 * width**2)) / 2

    def wobble(size):
        field = ndimage.gaussian_filter(rng.standard_normal(pixels.shape), (0, 9, 9), mode="wrap")
        return size * field / field.std()

    def write(name, velocity):
        points = pixels
        for _ in range(4):
            points = points - [ndimage.map_coordinates(x / 4, points, order=1, mode="nearest") for x in velocity]
        image = ndimage.map_coordinates(scan.data, points, mode="nearest") + rng.normal(0, 3, scan.data.shape)
        image_io.write_image(folder / name, np.float32(image), scan.geometry)

    ventricles, rows = swelling((46, 64), 9) + swelling((78, 64), 12), [("file", "subject", "years", "group")]
    for i in range(PEOPLE):
        patient = i % 2
        own = wobble(1.0) + rng.normal(0.3 * patient, 0.15) * ventricles
        growth = rng.normal(0.02 + 0.04 * patient, 0.015) * ventricles
        for visit, years in enumerate(YEARS, 1):
            write(name := f"scans/s{i:02}_v{visit}.nii.gz", own + years * growth + wobble(0.1))
            rows.append((name, f"s{i:02}", years, ("control", "patient")[patient]))
    with open(folder / "visits.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    own = wobble(1.0) + 0.3 * ventricles
    write("new_v1.nii.gz", own + 1.2 * swelling((45, 85), 8))
    write("new_v2.nii.gz", own + 1.2 * swelling((45, 85), 8) + 0.2 * ventricles)
    middle = ((pixels - 63) ** 2 * np.reshape([1, 2], (2, 1, 1))).sum(0) < 30**2
    image_io.write_image(folder / "ventricles.nii.gz", np.int16(middle & (scan.data < 100)), scan.geometry, labels=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
