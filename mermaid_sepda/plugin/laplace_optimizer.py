"""Makes mermaid's optimizers hand `epdiff_laplace` to its own solver. Every other model runs as before."""

import warnings
from typing import Any

import torch

from ..errors import InputError
from .patches import at_full_resolution, make_ready, model_name, wraps
from .sections import check_places

NAME = "epdiff_laplace"


def _is_ours(optimizer: Any) -> bool:
    return model_name(optimizer) == NAME


def _solve(optimizer: Any) -> None:
    """Leaves the optimizer as one of its own runs would: with maps, energies and a history."""
    make_ready(optimizer)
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

    @wraps(single, "set_model")
    def _(original: Any, self: Any, modelName: str) -> None:
        if modelName == NAME:  # The model has a coarse grid of its own, and always gives a map.
            check_places(self.params.ext)
            self.useMap = True
            at_full_resolution(self)
        original(self, modelName)

    @wraps(single, "optimize")
    def _(original: Any, self: Any) -> None:
        (_solve if _is_ours(self) else original)(self)

    @wraps(module.MultiScaleRegistrationOptimizer, "_set_all_still_missing_parameters")
    def _(original: Any, self: Any) -> None:
        original(self)
        if _is_ours(self):  # The solver goes from coarse to fine by itself, so only the finest scale is run.
            self.scaleFactors, self.scaleIterations = self.scaleFactors[:1], self.scaleIterations[:1]

    def refuse(original: Any, self: Any) -> None:
        if _is_ours(self):
            raise InputError(f"{NAME} shares nothing between pairs: use it without batch or consensus optimisation.")
        original(self)

    for outer in (module.SingleScaleBatchRegistrationOptimizer, module.SingleScaleConsensusRegistrationOptimizer):
        wraps(outer, "optimize")(refuse)
