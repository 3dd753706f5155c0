"""What the networks of the noise models share: their parameters, and their images."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from mermaid.data_wrapper import AdaptVal
from mermaid.registration_networks import RegistrationNet
from torch import Tensor
from torch.nn import Parameter

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..geometry.gaps import filled, without_padding
from ..geometry.grid import DOUBLE, Grid
from ..noise.base import Noise
from ..noise.covariance import field_covariance
from .arrays import read_array
from .forward import Forward
from .inputs import alike, rescaled
from .objectives import Point, Round
from .patches import FULL_SIZE
from .recording import record_noise
from .sections import ROOT
from .settings import Settings

NOISE_UNIT = 0.01
"""A usual amplitude, so that by hand `noise` suits a usual learning rate."""
FIRST_AMPLITUDE = 0.1
"""Unless amplitudes are given, noise starts by moving points this share of its narrowest width, as the paper's does."""
PEAK_CELLS, LEAST_PEAK = 16, 0.5
"""Cells a side on which the profiles' peak is sought, and the least taken, since narrow ones fall between them."""


class NoiseNet(RegistrationNet):
    """The momentum `m` `[1, d, *grid]`, as in mermaid's shooting models, and the amplitudes `noise * noise_unit`.

    The amplitudes are those of `layout`, and are shared among batches. A frozen `m` is a buffer.
    """

    FORWARD: ClassVar[type[Forward]]
    MEAN: ClassVar[type[Forward]]
    """Gives the mean of what `FORWARD` gives."""
    METHODS: ClassVar[tuple[str, ...]] = ("mean",)

    round: Round | None = None
    """Set only while one of mermaid's optimizers evaluates the energy."""

    def __init__(self, sz: Any, spacing: Any, params: Any) -> None:
        super().__init__(sz, spacing, params)
        self.settings = Settings.parse(params.ext)
        self.settings.record(params)
        self.solver = self.FORWARD([int(n) for n in sz[2:]], spacing, params, self.settings.sampling)
        self.grid, self.smoother = self.solver.grid, self.solver.smoother
        self._shared_states = {"noise", "noise_unit"}
        self.create_registration_parameters()

    def create_registration_parameters(self) -> None:
        """As the settings give them. Their files are at full resolution, whichever scale this is."""
        full, momentum = Grid(*FULL_SIZE.get() or (self.grid.shape, self.spacing)), AdaptVal(torch.zeros(0))
        if self.settings.momentum.freeze:
            self.register_buffer("m", momentum)
        else:
            self.m = Parameter(momentum)
        self.noise = Parameter(momentum.clone())
        self.register_buffer("noise_unit", momentum.clone())
        drift = momentum.new_zeros(self.grid.dim, *self.grid.shape)
        if (path := self.settings.momentum.file) is not None:
            values = read_array(path, "momentum", f"{ROOT}.momentum.file")
            drift = _as_drift(values, f"The momentum in {path}", full, momentum)
        terms = [_with_amplitudes(term, full) for term in self.settings.noise.build(full).terms]
        self.place(sum(terms[1:], terms[0]), drift)

    @property
    def amplitudes(self) -> Tensor:
        """In units where the longest side is 1. Their signs have no meaning."""
        amplitudes: Tensor = self.noise * self.noise_unit
        return amplitudes

    @property
    def momentum(self) -> Tensor:
        """`m` as the core takes it."""
        momentum: Tensor = self.m[0] / self.grid.scale
        return momentum

    @property
    def point(self) -> Point:
        """A copy of both."""
        return Point(self.amplitudes.detach(), self.momentum.detach())

    def move_to(self, point: Point) -> dict[str, Tensor]:
        """Sets the parameters, and gives their values as functions of `point`."""
        values = {"noise": point.amplitudes / NOISE_UNIT, "m": point.momentum[None] * self.grid.scale}
        self.noise_unit = torch.full_like(values["noise"], NOISE_UNIT)
        for name, value in values.items():
            getattr(self, name).grad, getattr(self, name).data = None, value.detach()
        return values

    def place(self, noise: Noise, momentum: Tensor) -> None:
        """Takes this layout with its amplitudes, and a momentum in the core's units on any scale."""
        self.layout, amplitudes = noise, torch.as_tensor(noise.amplitudes).to(self.m)
        self.move_to(Point(amplitudes, rescaled(momentum, self.grid.shape).to(self.m)))

    def current_noise(self) -> Noise:
        return self.layout.with_amplitudes(self.amplitudes.detach().abs().double().cpu().numpy())

    def forward(self, I: Tensor, variables_from_optimizer: Any = None) -> Tensor:  # noqa: E741
        return self.draw(I) if self.round is None else self.round.objective.images(self.draw, I)

    def draw(self, sources: Tensor) -> Tensor:
        """The model's images for `sources` `[n, channels, *grid]`."""
        if sources.shape[2:] != self.grid.shape:
            raise InputError(f"The source has shape {tuple(sources.shape)}, but the model is for {self.grid.shape}.")
        images = as_tensor(sources, "The source image", self.m, gaps=True).flatten(0, 1)
        distinct = torch.stack([filled(x) for x in without_padding(images[:1] if alike(images) else images)])
        return self._arranged(
            self.solver(distinct, self.momentum, self.layout.with_amplitudes(self.amplitudes)), sources
        )

    def _arranged(self, images: Tensor, sources: Tensor) -> Tensor:
        return images.expand(sources.shape[:2].numel(), *self.grid.shape).reshape(sources.shape)

    def sampling_error(self, source: Tensor) -> Tensor | float:
        """The mean of the model's images of `source`, less the mean image."""
        return 0.0

    def get_registration_parameters(self) -> OrderedDict[str, Tensor]:
        return OrderedDict(m=self.m, noise=self.noise, noise_unit=self.noise_unit)

    def set_registration_parameters(self, pars: Mapping[str, Any], sz: Any, spacing: Any) -> None:
        for key in pars.keys() - self.state_dict().keys():
            raise InputError(f'Unknown parameter "{key}". The valid ones are {", ".join(self.state_dict())}.')
        amplitudes, momentum = self.point
        if "m" in pars:
            momentum = _as_drift(pars["m"], "The momentum", self.grid, self.m)
        if pars.keys() - {"m"}:
            noise = as_tensor(pars.get("noise", self.noise), "noise", self.m).detach()
            unit = pars.get("noise_unit", torch.full_like(noise, NOISE_UNIT))
            amplitudes = noise * as_tensor(unit, "noise_unit", self.m, noise.shape).detach()
            if not self.settings.noise.automatic:  # else they may belong to fields that are yet to be learned
                self.layout.with_amplitudes(amplitudes).weights(DOUBLE, self.grid.dim)
        self.move_to(Point(amplitudes if amplitudes.dim() else amplitudes.expand_as(self.noise), momentum))

    def load_shared_state_dict(self, sd: Mapping[str, Tensor]) -> None:
        """Batch mode loads whatever an earlier run left in its folder. That may belong to another cohort."""
        if not self.settings.estimation.warm_start and sd.get("noise", torch.empty(0)).shape == self.noise.shape:
            kept = {key: value for key, value in sd.items() if key != "m" or not self.settings.momentum.freeze}
            self.set_registration_parameters(kept, self.sz, self.spacing)

    def upsample_registration_parameters(self, desiredSz: Any) -> tuple[dict[str, Tensor], Any]:
        shape = [int(n) for n in desiredSz]
        spacing = np.asarray(self.spacing) * (np.array(self.grid.shape) - 1) / (np.array(shape) - 1)
        return self.state_dict() | {"m": rescaled(self.m.detach(), shape)}, spacing

    downsample_registration_parameters = upsample_registration_parameters

    def get_variables_to_transfer_to_loss_function(self) -> dict[str, Any]:
        return {"model": self, "smoother": self.smoother}

    def get_custom_optimizer_output_string(self) -> str:
        return f"rms amplitude={self.amplitudes.square().mean().sqrt().item():.5f}"

    def get_custom_optimizer_output_values(self) -> dict[str, Any]:
        return {"amplitudes": self.current_noise().amplitudes}

    def get_parameter_image_and_name_to_visualize(self, ISource: Any = None) -> tuple[Tensor, str]:
        variance = field_covariance(self.current_noise(), self.grid).diagonal(0, -2, -1).mean(-1)
        return variance.sqrt().expand(self.nrOfImages, *self.grid.shape), "noise sd"

    def write_parameters_to_settings(self) -> None:
        noise, given = self.current_noise(), self.settings.noise
        record_noise(self.params, noise, learned=noise.vectors and (given.automatic or given.learned))


def _as_drift(momentum: Any, name: str, grid: Grid, like: Tensor) -> Tensor:
    """A momentum `[d, *grid]` or `[1, d, *grid]` in the units of mermaid's spacing, as the core takes it."""
    given = as_tensor(momentum, name, like).detach()
    single = given[0] if given.dim() == grid.dim + 2 and len(given) == 1 else given
    return as_tensor(single, name, like, (grid.dim, *grid.shape)) / grid.scale


def _with_amplitudes(term: Noise, grid: Grid) -> Noise:
    """One family, with an amplitude for every profile."""
    if term.amplitudes is None:
        squares = term.profiles(grid, grid.cells([PEAK_CELLS] * grid.dim), DOUBLE).square()
        peak = max(float(squares.flatten(0, -grid.dim - 1).sum(0).max().sqrt()), LEAST_PEAK)
        term = term.with_amplitudes(FIRST_AMPLITUDE * term.lengths(grid).min() / peak)
    return term if term.amplitudes.ndim else term.with_amplitudes(term.table(DOUBLE, grid.dim)[0, :, 0].numpy())
