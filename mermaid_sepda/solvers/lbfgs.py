"""Limited-memory BFGS steps for a batch of problems, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S, changes of the gradient Y, R the upper triangle of S Y^T, D its diagonal and P the scaled preconditioner,

    a = R^-1 S g,    h = P (g - Y^T a),    step = -h - S^T R^-T (D a - Y h).

A step costs one product with the preconditioner. SciPy's and torch's L-BFGS take neither a preconditioner nor a batch.
"""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .descent import Evaluation, dot

Secants = tuple[Float[Tensor, "n m k"], Float[Tensor, "n m k"]]
"""Steps, and the changes of the gradient along them."""


class Lbfgs:
    """A `direction` for `minimise`. It learns from the points at which it is called, and from any known `secants`.

    The preconditioner is rescaled to the last step's curvature. With `scale` None it is the Hessian's inverse, which is
    only ever scaled up: one stiff direction would otherwise shorten all steps, and the descent would seem finished.
    """

    def __init__(
        self,
        precondition: Callable[[Tensor], Tensor],
        memory: int,
        secants: Secants | None = None,
        scale: float | None = 1.0,
    ) -> None:
        self.precondition, self.memory, self.scale = precondition, memory, torch.tensor(scale or 1.0)
        self.least_scale = 1.0 if scale is None else 0.0
        self.history = [] if secants is None else [*secants, precondition(secants[1].flatten(0, 1)).view_as(secants[1])]
        """S, Y and P Y."""
        self._last: list[Tensor] = []

    def __call__(self, at: Evaluation) -> Float[Tensor, "n k"]:
        self._last = self._seen(at)
        return self._step()

    def restart(self) -> None:
        """Keeps the curvature that was learnt, for an objective that has changed a little."""
        self._last = []

    def redirect(self, trial: Evaluation, accepted: Bool[Tensor, " n"]) -> Float[Tensor, "n k"]:
        """Learns from a `trial` even where it was rejected. The step of such a problem is from its last point."""
        pairs = zip(self._seen(trial), self._last, strict=True)
        everyone = bool(accepted.all())
        self._last = [new if everyone else torch.where(accepted[:, None], new, old) for new, old in pairs]
        return self._step()

    def _seen(self, at: Evaluation) -> list[Tensor]:
        now = [at.point, at.gradient, self.precondition(at.gradient)]
        if self._last:
            self._learn(*[new - old for new, old in zip(now, self._last, strict=True)])
        return now

    def _step(self) -> Float[Tensor, "n k"]:
        _, gradient, solved = self._last
        if not self.history:
            return -self.scale.view(-1, 1).to(solved) * solved
        steps, changes, solved_changes = self.history
        curvatures = steps @ changes.mT
        diagonal = curvatures.diagonal(dim1=1, dim2=2)
        diagonal += diagonal == 0
        shares = torch.linalg.solve_triangular(curvatures, (gradient[:, None] @ steps.mT).mT, upper=True).mT
        first = torch.baddbmm(solved[:, None], shares, solved_changes, alpha=-1).mul_(
            self.scale.view(-1, 1, 1).to(solved)
        )
        missed = torch.baddbmm(diagonal[:, None] * shares, first, changes.mT, alpha=-1)
        weights = torch.linalg.solve_triangular(curvatures.mT, missed.mT, upper=False).mT
        return torch.baddbmm(first, weights, steps)[:, 0].neg_()

    def _learn(self, step: Tensor, change: Tensor, solved_change: Tensor) -> None:
        """A problem that has not moved, or has met negative curvature, gets a pair of zeros."""
        curvature = dot(step, change)
        convex = (curvature > 0) & curvature.isfinite()
        suited = (curvature / dot(change, solved_change)).clamp_min(self.least_scale)
        self.scale = torch.where(convex, suited, self.scale.to(curvature))
        everyone = bool(convex.all())
        new = [(x if everyone else torch.where(convex[:, None], x, 0))[:, None] for x in (step, change, solved_change)]
        kept = (torch.cat([old[:, 1 - self.memory :], x], 1) for old, x in zip(self.history, new, strict=False))
        self.history = list(kept) or new
