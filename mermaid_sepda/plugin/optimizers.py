"""What mermaid's optimizers do differently for the noise models. Every other model runs as before.

A noise model sees the whole cohort, even when it is optimised scale by scale or batch by batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from ..errors import InputError
from .factory import NOISE_MODELS
from .patches import FULL_SIZE, at_full_resolution, make_ready, model_name, wraps
from .sections import check_places

_OUTER: ContextVar[Any] = ContextVar("outer_optimizer", default=None)
"""The multi-scale, batch or consensus optimizer that is running."""


def _is_ours(optimizer: Any) -> bool:
    return model_name(optimizer) in NOISE_MODELS


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _run_of(inner: Any, outer: Any) -> Any:
    from .run import Run

    run = getattr(outer, "sepda_run", None)
    if run is None or (outer is inner and not run.is_current(inner)):
        run = outer.sepda_run = Run.begin(inner, outer)
    return run


def _use_images(optimizer: Any) -> None:
    """The noise models give images, not maps, whatever mermaid's default or a script written for maps says."""
    optimizer.useMap = optimizer.compute_inverse_map = optimizer.compute_similarity_measure_at_low_res = False
    optimizer.mapLowResFactor = None
    optimizer.params["model"]["deformation"]["use_map"] = False


def _adapt_single_scale(single: Any) -> None:
    @wraps(single, "set_model")
    def _(original: Any, self: Any, modelName: str) -> None:
        if modelName in NOISE_MODELS:
            check_places(self.params.ext)
            if self.weight_clipping_type is not None:
                raise InputError(f'Setting optimizer.weight_clipping_type: {modelName} has no weights, so give "none".')
            _use_images(self)
            at_full_resolution(self)
        original(self, modelName)

    @wraps(single, "optimize")
    def _(original: Any, self: Any) -> None:
        if not _is_ours(self):
            original(self)
            return
        self.sepda_start = None
        make_ready(self)
        run = _run_of(self, _OUTER.get() or self)
        run.optimize(self, lambda: original(self))
        self.sepda_start = run.start  # of a run that has finished

    @wraps(single, "set_model_state_dict")
    def _(original: Any, self: Any, sd: Any) -> None:
        if self.optimizer_has_been_initialized and _is_ours(self):
            self.model.set_registration_parameters(sd, self.sz, self.spacing)
            self.delayed_model_state_dict_still_to_be_set = False
        else:
            original(self, sd)


def _adapt_multi_scale(multi_scale: Any) -> None:
    @wraps(multi_scale, "_set_all_still_missing_parameters")
    def _(original: Any, self: Any) -> None:
        """Coarse scales could add nothing to a warm start, and the likelihood goes down a pyramid of its own."""
        original(self)
        if not _is_ours(self) or self.ITarget is None:
            return
        from .settings import Settings
        from .start import default_method

        settings = Settings.parse(self.params.ext.get("model", {}).get("registration_model", {}))
        net = getattr(import_module(".noise_models", __package__), NOISE_MODELS[self.model_name][0])
        if default_method(settings, len(self.ITarget), net.METHODS) == "likelihood":
            self.scaleFactors, self.scaleIterations = [1.0], [sum(self.scaleIterations)]
        elif settings.estimation.warm_start:
            self.scaleFactors, self.scaleIterations = self.scaleFactors[:1], self.scaleIterations[:1]

    @wraps(multi_scale, "optimize")
    def _(original: Any, self: Any) -> None:
        with _holding(FULL_SIZE, None if self.ISource is None else (self.ISource.shape[2:], self.spacing)):
            original(self)


def adapt(module: Any) -> None:
    multi_scale = module.MultiScaleRegistrationOptimizer
    batch, consensus = module.SingleScaleBatchRegistrationOptimizer, module.SingleScaleConsensusRegistrationOptimizer
    _adapt_single_scale(module.SingleScaleRegistrationOptimizer)
    _adapt_multi_scale(multi_scale)

    def optimize(original: Any, self: Any) -> None:
        if _is_ours(self):
            _use_images(self)
            self.sepda_run = None
        with _holding(_OUTER, self):
            original(self)

    def set_model_parameters(original: Any, self: Any, p: Any) -> None:
        if _is_ours(self):
            self.sepda_parameters = p
        else:
            original(self, p)

    def create_for_batch(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """The one drift belongs to all images too. All batches have the same energy, so no penalty need join them."""
        inner = original(self, *args, **kwargs)
        if _is_ours(self):
            inner.model._shared_states.add("m")
            inner.set_external_optimizer_parameter_loss(None)
            _run_of(inner, self).place(inner.model)
        return inner

    for outer in (multi_scale, batch, consensus):
        wraps(outer, "optimize")(optimize)
        wraps(outer, "set_model_parameters")(set_model_parameters)
    for outer in (batch, consensus):
        wraps(outer, "_create_single_scale_optimizer")(create_for_batch)
