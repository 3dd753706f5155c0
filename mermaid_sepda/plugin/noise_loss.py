"""The loss of the noise models."""

from typing import Any

import torch
from mermaid.registration_networks import RegistrationImageLoss
from torch import Tensor

from .inputs import Inputs
from .noise_net import NoiseNet


class NoiseLoss(RegistrationImageLoss):
    """Gives the model's objective, then mermaid's similarity of the mean images and mermaid's norm of the momentum."""

    def __init__(self, first: Tensor, sz_sim: Any, spacing_sim: Any, sz_model: Any, spacing_model: Any, params: Any):
        super().__init__(sz_sim, spacing_sim, sz_model, spacing_model, params)

    def similarity(self, image: Tensor, target: Tensor) -> Tensor:
        """The measure that the settings name, between two single images."""
        # One less a correlation keeps few digits in float32, and the noise shows in the last of them.
        is_correlation = self.params.ext.get("similarity_measure", {}).get("type", "").startswith(("ncc", "lncc"))
        shape, dtype = (1, 1, *map(int, self.sz_sim[2:])), torch.float64 if is_correlation else image.dtype
        value: Tensor = self.compute_similarity_energy(*(x.to(dtype).reshape(shape) for x in (image, target)))
        return value.to(image).reshape(())

    def compute_regularization_energy(
        self, I0_source: Tensor, variables_from_forward_model: Any, variables_from_optimizer: Any = None
    ) -> Tensor:
        model: NoiseNet = variables_from_forward_model["model"]
        return model.momentum_norm() * float(self.spacing_model.prod() * self.reg_factor)

    def get_energy(
        self,
        I1_warped: Tensor,
        I0_source: Tensor,
        I1_target: Tensor,
        variables_from_forward_model: Any = None,
        variables_from_optimizer: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        model: NoiseNet = variables_from_forward_model["model"]
        objective = model.objective
        # There is no objective when the loss is called by hand, outside mermaid's optimizers.
        target = Inputs(I0_source, I1_target, self.spacing_sim).mean if objective is None else model.target
        mean = model.mean_image(I1_warped)
        if objective is not None and model.mask is not None:
            mean = torch.lerp(target, mean, model.mask)
        similarity = self.similarity(mean, target)
        regularity = self.compute_regularization_energy(I0_source, variables_from_forward_model)
        if objective is None:
            return similarity + regularity, similarity, regularity
        return objective(model.amplitudes, model.m, similarity, regularity), similarity, regularity
