"""The geodesic that comes nearest to a given map, for those who need a momentum: `simulate`, and mermaid's models."""

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel
from ..solvers.descent import Evaluation, dot, minimise
from ..solvers.lbfgs import Lbfgs
from .affine import Affine, identity
from .modes import Modes, Synthesis
from .shooting import Shooting
from .stage import Stage

SIZE = 0.02
"""In units: the prior's standard deviation of the longest wave, as of an anatomical deformation."""
ACCURACY = 0.03
"""In voxels. A mode is used as far as it brings the geodesic this much nearer. Less is ill-conditioned."""
BACKGROUND = 0.001
"""The weight of places without edges, where the map is only an extrapolation and need not be periodic."""
ROUNDS, STEPS = 2, 25
"""The gap to the finely traced geodesic is measured before each round."""


def nearest_momentum(stage: Stage, kernel: Kernel) -> Float[Tensor, "d *grid"]:
    """Minimises the mean of |shooting(m) - map|^2 / accuracy^2 + <m, K m> / size^2, without the affine part."""
    grid: Grid = stage.deformation.grid
    modes, like = Modes(grid, kernel), stage.unknowns
    synthesis = Synthesis.of(modes, len(modes), like)
    cells = tuple(min(n, 3 * m // 2) for m, n in zip(synthesis.band.nodes, grid.shape, strict=True))
    shooting = Shooting(Affine(grid, grid.cells(cells), identity(grid.dim, like), "none"), synthesis)
    wanted = stage.deformation.at(shooting.affine.axes)(like).landed
    edges = stage.state.warp.gathered(stage.state.slopes[0].square().sum(0, keepdim=True), cells)  # type: ignore[attr-defined]
    edges = separable.blurred(edges, [1.0] * grid.dim)
    weight = edges / (edges + edges.mean() / 4 + 1e-30) + BACKGROUND
    weight /= weight.sum() * (ACCURACY * min(grid.step)) ** 2
    precision = (synthesis.symbol[0] / synthesis.symbol.abs() / SIZE**2).repeat(grid.dim)

    def objective(unknowns: Tensor) -> Evaluation:
        shot = shooting(unknowns)
        gaps = shot.landed - wanted
        value = (gaps.square() * weight).sum(dtype=torch.float64) + dot(unknowns, unknowns * precision)
        return Evaluation(unknowns, value / 2, shot.vjp((gaps * weight)[None]) + unknowns * precision)

    unknowns, diagonal = like.new_zeros(1, shooting.size), precision + weight.sum()
    first_order = objective(unknowns).gradient / -diagonal
    shooting = shooting.with_stable_steps(first_order)
    for _ in range(ROUNDS):
        there, back = shooting(unknowns).carriers()

        def precondition(rows: Tensor) -> Tensor:
            halfway = there(shooting.split(rows)[1]).reshape(len(rows), -1) / diagonal  # noqa: B023
            return back(shooting.split(halfway)[1]).reshape(len(rows), -1)  # noqa: B023

        unknowns = minimise(objective, objective(unknowns), Lbfgs(precondition, STEPS), 0.1, STEPS, 1).at.point
        shooting = shooting.traced(unknowns)
    return shooting.momentum(unknowns, grid.shape)
