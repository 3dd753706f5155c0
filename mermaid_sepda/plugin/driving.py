"""Runs `sepda_moment` as a mermaid script would, for the demo."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from ..geometry.grid import Grid
from ..noise.base import Noise
from .quiet import quiet
from .settings import NoiseSettings


def run_in_mermaid(template: Any, images: Any, layout: Noise, momentum: Any, grid: Grid, model: dict[str, Any]) -> Any:
    """The finished `RegisterImagePair` that has fitted the amplitudes of `layout`, with the drift known.

    `model` is the JSON value of `model.registration_model`, of which the smoother counts.
    """
    with quiet():
        from mermaid.module_parameters import ParameterDict
        from mermaid.simple_interface import RegisterImagePair

        noise = NoiseSettings.describing(layout).model_dump(exclude_none=True)
        params, pair = ParameterDict(), RegisterImagePair()
        ours = {"noise": noise, "momentum": {"freeze": True}, "forward_model": deepcopy(model.get("forward_model", {}))}
        params.ext = {"model": {"registration_model": ours}}
        if momentum is not None:
            pair.set_model_parameters({"m": torch.as_tensor(momentum).float()[None]})
        source, targets = template[None, None], images[:, None]
        pair.register_images(source, targets, np.array(grid.step), "sepda_moment", params=params, visualize_step=None)
        return pair
