"""Makes mermaid's optimizers hand `epdiff_laplace` to its own solver. Every other model runs as before."""

import warnings
from typing import Any

import torch

from ..errors import InputError
from .repairs import _wraps

NAME = "epdiff_laplace"


def _is_ours(optimizer: Any) -> bool:
    named = optimizer.params.ext.get("model", {}).get("registration_model", {}).get("type")
    return bool((getattr(optimizer, "model_name", None) or named) == NAME)


def _solve(optimizer: Any) -> None:
    """Leaves the optimizer as one of its own runs would: with maps, energies and a history."""
    optimizer._set_all_still_missing_parameters()
    if optimizer.delayed_model_parameters_still_to_be_set:
        optimizer.set_model_parameters(optimizer.delayed_model_parameters)
    if optimizer.delayed_model_state_dict_still_to_be_set:
        optimizer.set_model_state_dict(optimizer.delayed_model_state_dict)
    model, source, target = optimizer.model, optimizer.ISource, optimizer.ITarget
    model.solve(source, target, optimizer.map0_external)
    with torch.no_grad():
        maps = model(optimizer.initialMap, source)
        optimizer.rec_phiWarped, optimizer.rec_phiInverseWarped = maps if model.compute_inverse_map else (maps, None)
        variables = model.get_variables_to_transfer_to_loss_function()
        total, *parts = optimizer.criterion(
            optimizer.initialMap, optimizer.rec_phiWarped, source, target, None, variables
        )
    energies = total.reshape(1), *parts, total.new_zeros(1)
    names = "rec_energy", "rec_similarityEnergy", "rec_regEnergy", "rec_opt_par_loss_energy"
    vars(optimizer).update(zip(names, energies, strict=True))
    optimizer.analysis(*energies, optimizer.rec_phiWarped, model.get_custom_optimizer_output_string())
    for match in model.matches:
        if not match.converged:
            warnings.warn(f"{NAME} has not converged. {match.message}", stacklevel=2)


def adapt(module: Any) -> None:
    single = module.SingleScaleRegistrationOptimizer

    @_wraps(single, "set_model")
    def _(original: Any, self: Any, modelName: str) -> None:
        if modelName == NAME:  # The model has a coarse grid of its own, and always gives a map.
            self.useMap, self.mapLowResFactor, self.compute_similarity_measure_at_low_res = True, None, False
            self.mf.sz_sim = self.mf.sz_model = self.sz
            self.mf.spacing_sim = self.mf.spacing_model = self.spacing
        original(self, modelName)

    @_wraps(single, "optimize")
    def _(original: Any, self: Any) -> None:
        (_solve if _is_ours(self) else original)(self)

    @_wraps(module.MultiScaleRegistrationOptimizer, "_set_all_still_missing_parameters")
    def _(original: Any, self: Any) -> None:
        original(self)
        if _is_ours(self):  # The solver goes from coarse to fine by itself, so only the finest scale is run.
            self.scaleFactors, self.scaleIterations = self.scaleFactors[:1], self.scaleIterations[:1]

    def refuse(original: Any, self: Any) -> None:
        if _is_ours(self):
            raise InputError(f"{NAME} shares nothing between pairs: use it without batch or consensus optimisation.")
        original(self)

    for outer in (module.SingleScaleBatchRegistrationOptimizer, module.SingleScaleConsensusRegistrationOptimizer):
        _wraps(outer, "optimize")(refuse)
