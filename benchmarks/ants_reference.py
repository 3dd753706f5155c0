"""The displacement standard deviation of a cohort from registering each subject with ANTs, for validation only.

    python benchmarks/ants_reference.py FOLDER OUT.npz

It needs ANTsPy (`pip install antspyx`) and nothing of this project. Its template is its own: three rounds of SyN to
the running mean, each followed by a shift to the mean shape.
"""

import sys
import tempfile
import time
from pathlib import Path

import ants
import numpy as np


def register_all(template, images, folder):
    """Each image on the template's grid, and each displacement in voxels, affine part included."""
    warped, fields = [], []
    for image in images:
        found = ants.registration(template, image, "SyN", reg_iterations=(60, 40, 20), outprefix=f"{folder}/a")
        whole = ants.apply_transforms(template, image, found["fwdtransforms"], compose=f"{folder}/b")
        warped.append(found["warpedmovout"].numpy())
        fields.append(ants.image_read(whole).numpy())
    return np.array(warped), np.array(fields)


def main(source, out):
    images = [
        ants.from_numpy(ants.image_read(str(path)).numpy().squeeze()) for path in sorted(Path(source).glob("*.nrrd"))
    ]
    template = ants.from_numpy(np.mean([image.numpy() for image in images], 0))
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            warped, fields = register_all(template, images, folder)
            back = ants.transform_from_displacement_field(ants.from_numpy(-fields.mean(0), has_components=True))
            template = back.apply_to_image(ants.from_numpy(warped.mean(0)), template)
        last = time.perf_counter()
        _, fields = register_all(template, images, folder)
    end = time.perf_counter()
    np.savez(
        out, template=template.numpy(), sd=np.sqrt(fields.var(0, ddof=1).mean(-1)), seconds=[end - start, end - last]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
