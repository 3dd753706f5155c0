"""Registers the pairs of an .npz file with a peer, and saves its maps in voxels and its processor seconds.

    python peer_pairs.py METHOD PAIRS.npz FOUND.npz

`real_pairs` runs this with an interpreter that has ANTsPy, ITKElastix or FireANTs. Each pair is `source_i`, `target_i`.
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np


def syn(source, target, **options):
    import ants

    fixed, moving = ants.from_numpy(target), ants.from_numpy(source)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        found = ants.registration(fixed, moving, "SyN", outprefix=f"{folder}/a", random_seed=1, **options)
        seconds = time.process_time() - start
        field = ants.apply_transforms(fixed, moving, found["fwdtransforms"], compose=f"{folder}/b")
        return np.indices(target.shape) + np.moveaxis(ants.image_read(field).numpy(), -1, 0), seconds


def elastix(source, target, knots=16):
    """Its default affine and B-spline stages, with `knots` voxels between the last control points."""
    import itk

    fixed, moving, stages = itk.image_from_array(target), itk.image_from_array(source), itk.ParameterObject.New()
    stages.AddParameterMap(stages.GetDefaultParameterMap("affine"))
    stages.AddParameterMap(stages.GetDefaultParameterMap("bspline", 4, float(knots)))
    method = itk.ElastixRegistrationMethod.New(fixed, moving, parameter_object=stages, log_to_console=False)
    start = time.process_time()
    method.Update()
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        field = itk.transformix_deformation_field(moving, method.GetTransformParameterObject(), output_directory=folder)
    return np.indices(target.shape) + np.moveaxis(np.asarray(field), -1, 0)[::-1], seconds


def fireants(source, target):
    """Its affine and greedy stages with local correlation, at three scales."""
    import SimpleITK as sitk
    from fireants.io import BatchedImages, Image
    from fireants.registration.affine import AffineRegistration
    from fireants.registration.greedy import GreedyRegistration

    fixed, moving = (BatchedImages([Image(sitk.GetImageFromArray(x), device="cpu")]) for x in (target, source))
    shared = {"fixed_images": fixed, "moving_images": moving, "cc_kernel_size": 5, "progress_bar": False}
    start = time.process_time()
    affine = AffineRegistration([2, 1], [30, 5], optimizer_lr=3e-3, **shared)
    affine.optimize()
    matrix = affine.get_affine_matrix().detach()
    greedy = GreedyRegistration([4, 2, 1], [40, 30, 10], optimizer_lr=0.5, init_affine=matrix, **shared)
    greedy.optimize()
    seconds = time.process_time() - start
    where = greedy.get_warped_coordinates(fixed, moving)[0].detach().numpy()[..., ::-1]
    return np.moveaxis((where + 1) / 2 * (np.array(source.shape) - 1), -1, 0), seconds


METHODS = {
    "SyN": syn,
    "SyN-CC": partial(syn, syn_metric="CC", syn_sampling=2, reg_iterations=(40, 20, 10)),
    "elastix": elastix,
    "FireANTs": fireants,
}

if __name__ == "__main__":
    pairs, found = np.load(sys.argv[2]), {}
    for i in range(len(pairs.files) // 2):
        found[f"map_{i}"], found[f"seconds_{i}"] = METHODS[sys.argv[1]](pairs[f"source_{i}"], pairs[f"target_{i}"])
    np.savez(sys.argv[3], **found)
