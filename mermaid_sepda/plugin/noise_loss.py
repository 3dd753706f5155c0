"""The loss of the noise models."""

from typing import Any

import torch
from mermaid.registration_networks import RegistrationImageLoss
from torch import Tensor

from ..estimation.stack import ImageStack
from ..geometry.gaps import filled
from .inputs import Inputs, mean_of
from .noise_net import NoiseNet
from .objectives import Point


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
        norm: Tensor = (model.smoother.apply_smooth(model.m) * model.m).sum()
        return norm * float(self.spacing_model.prod() * self.reg_factor)

    def get_energy(
        self,
        I1_warped: Tensor,
        I0_source: Tensor,
        I1_target: Tensor,
        variables_from_forward_model: Any = None,
        variables_from_optimizer: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        model: NoiseNet = variables_from_forward_model["model"]
        regularity, mean = (
            self.compute_regularization_energy(I0_source, variables_from_forward_model),
            I1_warped.mean(0)[0],
        )
        if model.round is None:  # by hand, outside mermaid's optimizers
            target = mean_of(ImageStack(Inputs.of(I0_source, I1_target, self.spacing_sim).targets, "targets", mean))
            similarity = self.similarity(*(torch.where(target.isnan(), filled(target), x) for x in (mean, target)))
            return similarity + regularity, similarity, regularity
        objective = model.round.objective
        similarity = self.similarity(objective.compared(mean), objective.target)
        return (
            model.round.energy(Point(model.amplitudes, model.momentum), similarity, regularity),
            similarity,
            regularity,
        )
