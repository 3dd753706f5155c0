"""Tells pose from anatomy, which moves rigidly too.

A smooth random field has a rigid part, whose size follows from how much it bends. So the velocities' polynomial part is
fitted as stationary Gaussian fields of a few widths, plus a pose. Only rigid motion beyond what those fields account
for is pose. Any fields that are known to act, such as a layout's, stand beside the stationary ones.
"""

from itertools import combinations_with_replacement

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..geometry.basis import Basis
from ..geometry.grid import mesh
from ..registration.affine import Motion
from .components import Components
from .pose import Poses, pose_fields, undone

DEGREE = 3
"""Of the polynomials. Two degrees above a turn show how the variance falls with the bending."""
WIDTHS = (0.25, 0.5, 0.75)
"""Of the fields' correlation, in rms radii of the anatomy. A wider field could hardly be told from a pose."""
MOST_POINTS = 400
"""Twenty or more for each polynomial, which is all that is kept of them."""
LEAST_GAIN = 5.0
"""In nats, by which a pose must raise the likelihood. Stationary fields alone do that for one cohort in 400."""


def separate_pose(
    velocities: Float[Tensor, "n d points"],
    fields: Float[Tensor, "m d points"],
    positions: Float[Tensor, "d points"],
    known: Float[Tensor, "w d points"] | None = None,
) -> tuple[Float[Tensor, "n m"], Float[Tensor, "m m"], Float[Tensor, " 2"]]:
    """How much of each pose field each subject has, a root of the covariance of that, and the pose's two variances.

    The `velocities` have mean zero. All three results are zero if the cohort shows no more than anatomy would.
    """
    stride, dim = 1 + positions.shape[1] // MOST_POINTS, len(positions)
    velocities, fields, positions = (x[..., ::stride].double() for x in (velocities, fields, positions))
    centred = positions - positions.mean(1, keepdim=True)
    centred = centred / centred.square().sum(0).mean().sqrt().clamp_min(1e-12)
    powers = [p for degree in range(DEGREE + 1) for p in combinations_with_replacement(range(dim), degree)]
    polynomials = torch.linalg.qr(torch.stack([centred[list(p)].prod(0) for p in powers], 1))[0]
    values, pose = ((x @ polynomials).flatten(1) for x in (velocities, fields))
    none = values.new_zeros(len(values), len(fields)), values.new_zeros(len(fields), len(fields)), values.new_zeros(2)
    if not values.any() or polynomials.shape[1] < len(powers):
        return none

    squared, eye = torch.cdist(centred.T, centred.T).square(), torch.eye(dim).to(values)
    kernels = [torch.kron(eye, polynomials.T @ (squared / (-2 * w**2)).exp() @ polynomials) for w in WIDTHS]
    if known is not None and known.any():
        rows = (known[..., ::stride].double() @ polynomials).flatten(1)
        kernels.append(rows.T @ rows)
    white = torch.diag(torch.ones_like(values[0]))
    parts = torch.stack([pose[:dim].T @ pose[:dim], pose[dim:].T @ pose[dim:], *kernels, white])
    scatter, counts = values.T @ values, values.new_tensor([len(values) - 1])
    even = scatter.trace() / counts / parts.diagonal(0, 1, 2).sum(1) / len(parts)
    start = Components(parts[None], (1e-6 * even[-1] * white)[None], scatter[None], counts, even)
    anatomy, posed = (start.fitted(torch.arange(len(parts), device=values.device) >= first) for first in (2, 0))
    if not anatomy.value - posed.value > LEAST_GAIN:
        return none
    variances = posed.variances[:2]
    prior = torch.diag(torch.cat([variances[:1].expand(dim), variances[1:].expand(len(pose) - dim)]))
    gain = prior @ pose @ posed.precision[0]
    left, axes = torch.linalg.eigh(prior - gain @ pose.T @ prior)
    return values @ gain.T, (axes * left.clamp_min(0).sqrt()).T, variances


def without_pose(
    basis: Basis,
    velocities: Float[Tensor, "n size"],
    poses: Poses,
    motion: Motion,
    inside: Bool[Tensor, "*knots"],
    centre: bool = True,
    known: Float[Tensor, "w size"] | None = None,
) -> tuple[Float[Tensor, "n size"], Float[Tensor, "m size"], Float[Tensor, " 2"]]:
    """The anatomy's part of the velocities, fields for what the pose hides of it, and the pose's variances.

    Unless they are to be centred, a pose that all share counts too. An affine pose is asked for in order to ignore
    size, so all of it is taken out.
    """
    if motion == "none":
        return velocities - centre * velocities.mean(0), velocities[:0], velocities.new_zeros(2)
    fields, total = pose_fields(basis, motion), velocities + undone(poses, basis, motion)
    total -= centre * total.mean(0)
    moves, motions = (basis.vectors(x, basis.at_knots)[..., inside] for x in (total, fields))
    if motion == "affine":
        shares = moves.flatten(1) @ torch.linalg.pinv(motions.flatten(1))
        variances = [x.var(0).mean() for x in shares.tensor_split([basis.grid.dim], 1)]
        return total - shares @ fields, fields[:0], torch.stack(variances)
    known = None if known is None else basis.vectors(known.to(total), basis.at_knots)[..., inside]
    shares, root, pose = separate_pose(moves, motions, mesh(basis.lattice(basis.knots), total)[:, inside], known)
    return total - shares.to(total) @ fields, root.to(total) @ fields, pose
