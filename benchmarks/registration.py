"""2D registration against mermaid, the Hessian against autograd, and the low-rank covariance against a dense one.

MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=1000000000 python -m benchmarks.registration
"""

import time
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy.stats import chi2

import mermaid_sepda as sepda
from mermaid_sepda.geometry import separable
from mermaid_sepda.plugin.quiet import quiet
from mermaid_sepda.uncertainty.hessian import Hessian

from .cases import data_folder

HAND_SPACING = 25 / 128, 20 / 128


def timed(job, repeats=1):
    """The last result and the shortest time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return result, min(times)


def brain_pair():
    case = np.load(data_folder() / "brain_pair/case.npz")
    return case["template"], case["target"]


def fair_pair(name):
    return [np.asarray(Image.open(data_folder() / f"fair/{name}-{role}.jpg"), np.float32) for role in "TR"]


def hand_landmarks():
    """In voxel indices: in the source, and in the target."""
    table = np.loadtxt(data_folder() / "fair/hands_landmarks.csv", delimiter=",", skiprows=1)
    return table[:, 4:6], table[:, 6:8]


def mismatch(warped, target):
    """mermaid's SSD / 0.1^2."""
    return float(np.square(warped - target).sum() / (max(target.shape) - 1) ** target.ndim / 0.01)


def in_mermaid(source, target, iterations):
    """The warped image and the seconds of `lddmm_shooting_image` under mermaid's defaults."""
    with quiet():
        from mermaid.simple_interface import RegisterImagePair

        pair, spacing = RegisterImagePair(), np.full(source.ndim, 1 / (max(source.shape) - 1))
        images = source[None, None], target[None, None]
        options = {"nr_of_iterations": iterations, "optimizer_name": "lbfgs_ls", "visualize_step": None}
        _, seconds = timed(lambda: pair.register_images(*images, spacing, "lddmm_shooting_image", **options))
    return pair.get_warped_image()[0, 0].detach().numpy(), seconds


def mermaid_product_seconds(source, momentum):
    """One Gauss-Newton product by autograd through mermaid's EPDiff equations, with its default 20 steps of RK4."""
    with quiet():
        from torchdiffeq import odeint

        from .baseline.paper_method import Equations

        equations = Equations(source.shape, [1 / 127] * 2)
    m = torch.from_numpy(momentum)[None].requires_grad_()
    state, times = (m, torch.from_numpy(source)[None, None]), torch.tensor([0.0, 1.0])
    image = odeint(lambda _, x: tuple(equations.drift(x)), state, times, method="rk4", options={"step_size": 0.05})[1][
        -1
    ]
    dummy = torch.zeros_like(image, requires_grad=True)
    (pulled,) = torch.autograd.grad(image, m, dummy, create_graph=True)

    def product():
        (pushed,) = torch.autograd.grad(pulled, dummy, torch.randn_like(m), retain_graph=True)
        return torch.autograd.grad(image, m, pushed, retain_graph=True)

    return timed(product, 3)[1]


def dense_covariance(post):
    """`post.covariance` without a low-rank step or probes: the Hessian in full, inverted in float64."""
    hessian, scale = post.woodbury.hessian, post.woodbury.prior_scale
    matrix = (hessian @ torch.eye(hessian.size).to(hessian.stage.unknowns)).double()
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    root = (vectors * ((scale + values).sqrt() / (1 + values))).mT.contiguous().to(hessian.stage.unknowns)
    cells = sum(torch.einsum("ni...,nj...->ij...", part, part).double() for part in hessian.fields(root))
    voxels = separable.apply([m.double() for m in hessian.to_points], cells).movedim((0, 1), (-2, -1))
    return voxels.cpu().numpy() * post.grid.scale**2


def worst_sd_error(post, foreground):
    """Over the foreground and the axes, of the low-rank part alone: the other parts would only dilute it."""
    ours = np.diagonal(post.covariance, 0, -2, -1) - (post.unresolved_sd**2 + post.model_sd**2)[..., None]
    return float(abs(np.sqrt(ours / np.diagonal(dense_covariance(post), 0, -2, -1)) - 1)[foreground].max())


def brain():
    source, target = brain_pair()
    warped, theirs = in_mermaid(source, target, 40)
    print(f"brain, mermaid, 40 iterations  {theirs:6.2f} s  SSD {mismatch(warped, target):.3f}")
    for solver in ("gauss_newton", "lbfgs"):
        match, ours = timed(partial(sepda.register, source, target, solver=solver), 3)
        print(f"brain, register, {solver:13} {ours:6.2f} s  SSD {mismatch(match.warped, target):.3f}", end="")
        print(f"  least determinant {match.jacobian.min():.2f}  {theirs / ours:.0f}x")

    post, seconds = timed(lambda: sepda.posterior(match))
    print(f"brain, posterior               {seconds:6.2f} s  rank {len(post.eigenvalues)}", end="")
    print(f"  worst SD error against dense {worst_sd_error(post, target > 0.1):.1%}")
    hessian = Hessian(match.stage)
    vectors = torch.randn(128, hessian.size)
    ours = timed(lambda: hessian @ vectors, 3)[1] / len(vectors)
    theirs = mermaid_product_seconds(source, np.load(data_folder() / "brain_pair/case.npz")["momentum"])
    print(f"Hessian product  ours {1e3 * ours:.2f} ms  autograd through mermaid {1e3 * theirs:.0f} ms", end="")
    print(f"  {theirs / ours:.0f}x")


def hands(spacing):
    truth, points = hand_landmarks()
    match, seconds = timed(partial(sepda.register, *fair_pair("hands"), spacing))
    error, post = np.linalg.norm(match.transform(points) - truth, axis=1).mean(), sepda.posterior(match)
    inside = []
    for placement in (0, max(spacing)):
        found = post.ellipses(points, placement_sd=placement)
        gaps = found.centres - truth * spacing
        distances = np.einsum("ni,nij,nj->n", gaps, np.linalg.inv(found.covariances), gaps)
        inside.append((distances < chi2.ppf(0.95, 2)).sum())
    print(f"hands, spacing {spacing[0]:.2f} x {spacing[1]:.2f}     {seconds:6.2f} s  landmarks {error:.2f} px", end="")
    print(f"  least determinant {match.jacobian.min():.2f}", end="")
    print(f"  inside the ellipses {inside[0]} of 7, and {inside[1]} with 1 px for placing them")


if __name__ == "__main__":
    brain()
    hands(HAND_SPACING)
    hands((1.0, 1.0))
