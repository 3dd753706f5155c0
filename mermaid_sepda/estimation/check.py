"""What a fit keeps of its subjects' images, to hold drawn subjects against."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from .observations import held_out
from .pose import Thumbnails

COMPONENTS = 3
MOST_IMAGES = 96
"""The first subjects. Their held-out third gives a spread to an eighth."""


@dataclass(frozen=True)
class Check:
    """The leading principal components of some subjects' thumbnails, and the `scores` of the held-out ones on them.

    `weight` is where all of them have data. Each image is first brought to mean 0 and standard deviation 1 there.
    """

    weight: Float[Tensor, "*points"]
    components: Float[Tensor, "k *points"]
    scores: Float[Tensor, "m k"]

    @classmethod
    def of(cls, thumbnails: Thumbnails) -> Self:
        judges, weight = held_out(len(thumbnails)), thumbnails.weight.mean(0)
        images = torch.lerp(thumbnails.mean, thumbnails.values, thumbnails.weight)
        rows = _standardised(images[sorted(set(range(len(images))) - set(judges))], weight)
        rows -= rows.mean(0)
        leading = torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -min(COMPONENTS, len(rows) - 1) :].flip(1)
        components = torch.nn.functional.normalize(leading.T @ rows)
        return cls(weight, components.view(-1, *weight.shape), _standardised(images[judges], weight) @ components.T)

    def scores_of(self, thumbnails: Float[Tensor, "n *points"]) -> Float[Tensor, "n k"]:
        return _standardised(thumbnails, self.weight) @ self.components.flatten(1).T


def _standardised(images: Tensor, weight: Tensor) -> Float[Tensor, "n points"]:
    rows, weight = images.flatten(1), weight.flatten()
    return torch.nn.functional.normalize((rows - (rows @ weight / weight.sum())[:, None]) * weight.sqrt())
