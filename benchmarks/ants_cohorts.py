"""ANTs on the real cohorts, for `benchmarks.real_cohorts` to stand beside. It needs antspyx, and nothing of ours.

    ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS=1 python -m benchmarks.ants_cohorts FOLDER

Times are CPU seconds. The template is `build_template` at its defaults, and each registration default SyN.
"""

import sys
import tempfile
import time
from pathlib import Path

import ants
import numpy as np

from . import anatomy


def _image(array):
    return ants.from_numpy(np.float32(array / np.quantile(array, 0.99)))


def _template(images):
    start = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        template = ants.build_template(image_list=list(map(_image, images)), output_dir=scratch)
    return template, time.process_time() - start


def _maps(template, images):
    """From the template's voxels to each image's, in voxels; and the seconds that one registration takes."""
    maps, seconds = [], 0.0
    for image in images:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.process_time()
            found = ants.registration(template, _image(image), "SyN", outprefix=f"{scratch}/")
            seconds += time.process_time() - start
            field = ants.apply_transforms(template, template, found["fwdtransforms"], compose=f"{scratch}/")
            maps.append(np.moveaxis(ants.image_read(field).numpy(), -1, 0) + np.indices(image.shape))
    return np.float32(maps), seconds / len(maps)


TIMED = {
    "196 slices of oasis1": lambda: _template(anatomy.oasis1()[0])[1],
    "60 hippocampi": lambda: _template(anatomy.hippocampi()[0][0])[1],
    "one slice": lambda: _maps(_image(anatomy.oasis1()[0][::2].mean(0)), anatomy.oasis1()[0][1:40:2])[1],
}
"""For `benchmarks.real_speed`."""


def main(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    images = anatomy.oasis1()[0]
    template = _template(images[::2])[0]
    maps = _maps(template, images)[0]
    planted = _maps(template, [anatomy.enlarge(x, *anatomy.GROUP_EFFECT) for x in images[1::2]])[0]
    np.savez(f"{folder}/oasis1.npz", template=template.numpy(), maps=maps, planted=planted)


if __name__ == "__main__":
    main(*sys.argv[1:])
