"""What mermaid's optimizers do differently for the noise models. Every other model runs as before.

A noise model sees the whole cohort even when it is optimised scale by scale or batch by batch. The run ends on the
best parameters that it met, with the image and energies of those, and a non-finite energy is an error.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..errors import ConvergenceError
from .factory import NOISE_MODELS
from .patches import at_full_resolution, make_ready, model_name, wraps
from .sections import check_places

_OUTER: ContextVar[Any] = ContextVar("outer_optimizer", default=None)
"""The multi-scale, batch or consensus optimizer that is running."""


def _is_ours(optimizer: Any) -> bool:
    return model_name(optimizer) in NOISE_MODELS


class Descent:
    """Stands in for the closure of one single-scale run, and remembers the last and the best point."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.evaluate = optimizer, optimizer._closure
        self.parameters: dict[str, Tensor] = dict(optimizer.model.named_parameters())
        self.last: dict[str, Tensor] = {}
        self.best: dict[str, Tensor] = {}
        self.least = math.inf
        settings = optimizer.optimizer_instance.defaults
        self.searching = settings.get("line_search_fn") == "backtracking"
        if "line_search_fn" in settings:
            optimizer.clip_shared_gradient = False  # L-BFGS would learn a false curvature from clipped gradients

    def __call__(self) -> Tensor:
        """The energy, with its gradient in the parameters. `lbfgs_ls` asks three times at each point."""
        energy: Tensor = self.optimizer.rec_energy
        if self.last and all(torch.equal(p, self.last[name]) for name, p in self.parameters.items()):
            return energy
        self.last = {}
        try:
            energy = self._checked()
        except ConvergenceError:
            if not (self.best and self.searching):
                raise
            return torch.full_like(energy, math.inf)  # the line search will try a shorter step
        self.last = {name: p.detach().clone() for name, p in self.parameters.items()}
        if energy.item() < self.least:
            self.best, self.least = self.last, energy.item()
        return energy

    def _checked(self) -> Tensor:
        parameters = self.parameters.values()
        if self.best and self.searching and self.optimizer.model.is_far_from(self.best):
            raise ConvergenceError("The step is too long.")
        if all(p.isfinite().all() for p in parameters):
            energy: Tensor = self.evaluate()
            for p in parameters:  # `lbfgs_ls` needs a gradient even for a parameter that a script has frozen
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            if energy.isfinite().all() and all(p.grad is None or p.grad.isfinite().all() for p in parameters):
                return energy
        raise ConvergenceError("The energy became NaN or infinite: lower the learning rate, or use lbfgs_ls.")

    def finish(self) -> None:
        """Weighs the last update too, and leaves the model at the best point."""
        self()
        with torch.no_grad():
            for name, value in self.best.items():
                self.parameters[name].copy_(value)
        if self.optimizer.model.drop_stale_image():
            self.last = {}
        self()


@contextmanager
def _descending(optimizer: Any) -> Iterator[Descent]:
    descent = optimizer._closure = Descent(optimizer)
    try:
        yield descent
    finally:
        del optimizer._closure


def _prepare(inner: Any, outer: Any) -> None:
    """Shows the model of a single-scale optimizer the images of the `outer` one, which may be itself."""
    from .inputs import Inputs

    cohort = inner.model.cohort if outer is inner else outer.sepda_cohort
    if cohort is None or cohort.given[0] is not outer.ISource or cohort.given[1] is not outer.ITarget:
        cohort = outer.sepda_cohort = Inputs(outer.ISource, outer.ITarget, outer.spacing, outer.params)
    inner.model.prepare(cohort, inner.criterion.similarity, getattr(outer, "sepda_parameters", None))


def _adapt_single_scale(module: Any) -> None:
    single = module.SingleScaleRegistrationOptimizer

    @wraps(single, "set_model")
    def _(original: Any, self: Any, modelName: str) -> None:
        if modelName in NOISE_MODELS:
            check_places(self.params.ext)
            _use_images(self)
            at_full_resolution(self)
        original(self, modelName)

    @wraps(single, "optimize")
    def _(original: Any, self: Any) -> None:
        if not _is_ours(self):
            original(self)
            return
        self.sepda_finished, outer = False, _OUTER.get() or self
        make_ready(self)
        _prepare(self, outer)
        is_coarse = hasattr(outer, "scaleFactors") and self.n_scale != outer.scaleFactors[0]
        if is_coarse and self.model.settings.estimation.warm_start:
            self.nrOfIterations = 1  # every scale starts from the solution at full resolution
        with _descending(self) as descent:
            original(self)
            descent.finish()
        self.model.conclude()
        self.sepda_finished = True

    @wraps(single, "set_model_state_dict")
    def _(original: Any, self: Any, sd: Any) -> None:
        if self.optimizer_has_been_initialized and _is_ours(self):
            self.model.set_registration_parameters(sd, self.sz, self.spacing)
            self.delayed_model_state_dict_still_to_be_set = False
        else:
            original(self, sd)


def _use_images(optimizer: Any) -> None:
    """The noise models give images, not maps, whatever mermaid's default or a script written for maps says."""
    optimizer.useMap = optimizer.compute_inverse_map = optimizer.compute_similarity_measure_at_low_res = False
    optimizer.mapLowResFactor = None
    optimizer.params["model"]["deformation"]["use_map"] = False


def adapt(module: Any) -> None:
    _adapt_single_scale(module)
    multi_scale = module.MultiScaleRegistrationOptimizer
    batch, consensus = module.SingleScaleBatchRegistrationOptimizer, module.SingleScaleConsensusRegistrationOptimizer

    def optimize(original: Any, self: Any) -> None:
        if _is_ours(self):
            _use_images(self)
            self.sepda_cohort = None
        token = _OUTER.set(self)
        try:
            original(self)
        finally:
            _OUTER.reset(token)

    def set_model_parameters(original: Any, self: Any, p: Any) -> None:
        if _is_ours(self):
            self.sepda_parameters = p
        else:
            original(self, p)

    def create_for_batch(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = original(self, *args, **kwargs)
        if _is_ours(self):
            inner.model.share_momentum()
            _prepare(inner, self)
        return inner

    for outer in (multi_scale, batch, consensus):
        wraps(outer, "optimize")(optimize)
        wraps(outer, "set_model_parameters")(set_model_parameters)
    for outer in (batch, consensus):
        wraps(outer, "_create_single_scale_optimizer")(create_for_batch)
