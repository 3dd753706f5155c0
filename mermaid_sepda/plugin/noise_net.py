"""What the noise models share: their parameters, and how a run sets them up."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from mermaid.data_wrapper import AdaptVal
from mermaid.registration_networks import RegistrationNet
from torch import Tensor
from torch.nn import Parameter

from ..errors import InputError
from ..geometry.arrays import as_tensor
from ..noise.base import Noise
from ..noise.covariance import field_covariance
from .forward import Forward
from .inputs import Inputs, read_array, rescaled
from .objectives import CohortLikelihood, MeanMismatch, Similarity
from .sections import ROOT
from .settings import NoiseSettings, Settings
from .start import Problem, Start, as_drift, with_first_amplitudes

LONGEST_STEP = 0.1
"""The largest change of velocity, in units, that a line search may try."""


class NoiseNet(RegistrationNet):
    """The momentum `m` `[1, d, *grid]`, as in mermaid's shooting models, and the amplitudes `noise * noise_unit`.

    `noise` is the parameter, and is shared among batches. A frozen `m` is a buffer, which no optimizer sees.
    """

    FORWARD: ClassVar[type[Forward]]
    MEAN: ClassVar[type[Forward]]
    """Gives the mean of what `FORWARD` gives."""
    METHODS: ClassVar[tuple[str, ...]] = ("mean",)

    def __init__(self, sz: Any, spacing: Any, params: Any) -> None:
        super().__init__(sz, spacing, params)
        self.settings = Settings.parse(params.ext)
        self.settings.record(params)
        self.solver = self.FORWARD([int(n) for n in sz[2:]], spacing, params, self.settings.sampling)
        self.grid, self.smoother = self.solver.grid, self.solver.smoother
        self.layout = with_first_amplitudes(self.settings.noise.build(self.grid), self.grid)
        self.cohort: Inputs | None = None
        self.objective: MeanMismatch | CohortLikelihood | None = None
        self.template: Tensor | None = None
        """Stands in for the source during a run: smoothed as the target is on coarse scales, or estimated."""
        self.given: dict[str, Any] = {}
        self._norm: tuple[Tensor, Tensor] | None = None
        self._shared_states = {"noise", "noise_unit"}
        self.create_registration_parameters()

    def create_registration_parameters(self) -> None:
        momentum = AdaptVal(torch.zeros(1, self.grid.dim, *self.grid.shape))
        if self.settings.momentum.freeze:
            self.register_buffer("m", momentum)
        else:
            self.m = Parameter(momentum)
        self.noise = Parameter(momentum.new_empty(0))
        self.register_buffer("noise_unit", momentum.new_empty(0))
        self._set_noise(self.layout, momentum.new_tensor(0.01))
        if (path := self.settings.momentum.file) is not None:
            self.given["m"] = read_array(path, "momentum", f"{ROOT}.momentum.file")
            if self.given["m"].shape[-self.grid.dim :] == self.grid.shape:  # else it waits for a finer scale
                self.set_registration_parameters(self.given, self.sz, self.spacing)

    @property
    def amplitudes(self) -> Tensor:
        """In units where the longest side is 1. Their signs have no meaning."""
        amplitudes: Tensor = self.noise * self.noise_unit
        ceiling = None if self.cohort is None else self.start.ceiling
        return amplitudes if ceiling is None else amplitudes.clamp(-ceiling, ceiling)

    @property
    def momentum(self) -> Tensor:
        """`m` as the core takes it."""
        momentum: Tensor = self.m[0] / self.grid.scale
        return momentum

    def current_noise(self) -> Noise:
        return self.layout.with_amplitudes(self.amplitudes.detach().abs().double().cpu().numpy())

    def forward(self, I: Tensor, variables_from_optimizer: Any = None) -> Tensor:  # noqa: E741
        return self.draw(I if variables_from_optimizer is None or self.template is None else self.template.expand_as(I))

    def draw(self, sources: Tensor, **options: Any) -> Tensor:
        """The model's images for `sources` `[n, channels, *grid]`. `options` go to the forward model."""
        if sources.shape[2:] != self.grid.shape:
            raise InputError(f"The source has shape {tuple(sources.shape)}, but the model is for {self.grid.shape}.")
        images = as_tensor(sources, "The source image", self.m).flatten(0, 1)
        distinct = images[:1] if all(torch.equal(image, images[0]) for image in images[1:]) else images
        result = self.solver(distinct, self.momentum, self.layout.with_amplitudes(self.amplitudes), **options)
        return self._arranged(result, sources)

    def _arranged(self, images: Tensor, sources: Tensor) -> Tensor:
        return images.expand(sources.shape[:2].numel(), *self.grid.shape).reshape(sources.shape)

    def mean_image(self, images: Tensor) -> Tensor:
        """The estimate `[1, 1, *grid]` of the mean image, from what `forward` gave."""
        return images.mean(0, keepdim=True)

    @property
    def start(self) -> Start:
        assert self.cohort is not None and self.cohort.start is not None
        return self.cohort.start

    def prepare(self, cohort: Inputs, similarity: Similarity, given: Mapping[str, Any] | None = None) -> None:
        """Sets the objective and the starting point for `cohort`, unless that is done."""
        if cohort is self.cohort:
            return
        inherited = cohort.start is not None and not self.settings.estimation.warm_start and "noise" in self.given
        if cohort.start is None:
            similarity(*[rescaled(cohort.source, self.grid.shape)] * 2)  # a wrong measure fails before the long solve
            cohort.start = self._problem(cohort, self.given | dict(given or {})).solve()
        start, frozen = cohort.start, not self.m.requires_grad
        if frozen or not inherited or start.method == "likelihood":
            self.m.data = rescaled(start.momentum, self.grid.shape)[None].to(self.m) * self.grid.scale
        noise = (
            start.noise.with_amplitudes(self.given["noise"] * self.given["noise_unit"]) if inherited else start.noise
        )
        self.target = rescaled(cohort.mean, self.grid.shape)[None, None].to(self.m)
        self.template = None if cohort.paired else rescaled(start.template, self.grid.shape).to(self.m)
        self.mask = None if start.mask is None else rescaled(start.mask, self.grid.shape).clamp(0, 1).to(self.m)
        if start.fit is not None and start.method == "likelihood":
            self.objective = CohortLikelihood(start.fit, None if frozen else self.m.detach().clone(), self.m)
        else:
            self.objective = MeanMismatch(similarity, self.target[0, 0], noise, self.grid, frozen)
        self._set_noise(noise, self.objective.unit)
        self.cohort = cohort

    def drop_stale_image(self) -> bool:
        """Whether the last image was one kept from other parameters. If so, the next one is drawn anew."""
        return False

    def conclude(self) -> None:
        """Called when a run ends. Leaves no parameter past its ceiling, and says if any has reached it."""
        if (ceiling := self.start.ceiling) is not None and (
            count := int((self.amplitudes.abs() > 0.99 * ceiling).sum())
        ):
            self._set_noise(self.current_noise(), self.noise_unit)
            warnings.warn(
                f"{count} amplitudes stopped at their upper bound: the target differs from the source by more than "
                f"drift and noise explain. If the noise is this strong, start it higher in {ROOT}.noise.amplitudes.",
                stacklevel=2,
            )

    def _problem(self, cohort: Inputs, given: Mapping[str, Any]) -> Problem:
        self._check_names(given)
        grid = cohort.grid
        same = self.MEAN is self.FORWARD and grid.shape == self.grid.shape
        mean = self.solver if same else self.MEAN(grid.shape, grid.spacing, self.params, self.settings.sampling)
        momentum = as_drift(given["m"], "The momentum", grid, cohort.source) if "m" in given else None
        if momentum is None and self.m.any():  # written into `m` in place
            momentum = rescaled(self.momentum.detach(), grid.shape).to(cohort.source)
        measure = self.params.ext.get("similarity_measure", {}).get("type", "ssd")
        noise = self.current_noise()
        if "noise" in given and not self.settings.noise.automatic:
            noise = noise.with_amplitudes((given["noise"] * given.get("noise_unit", self.noise_unit)).detach().abs())
        return Problem(
            self.settings, cohort, self.METHODS, mean, noise, momentum, not self.m.requires_grad, "ncc" in measure
        )

    def _set_noise(self, noise: Noise, unit: Tensor) -> None:
        amplitudes = torch.as_tensor(noise.amplitudes).detach().to(self.m)
        self.layout, self.noise_unit = noise, unit.detach().to(self.m).expand_as(amplitudes).clone()
        self.noise.grad, self.noise.data = None, torch.where(self.noise_unit > 0, amplitudes / self.noise_unit, 0)

    def _check_names(self, parameters: Mapping[str, Any]) -> None:
        for key in parameters.keys() - self.state_dict().keys():
            raise InputError(f'Unknown parameter "{key}". The valid ones are {", ".join(self.state_dict())}.')

    @torch.no_grad()
    def is_far_from(self, known: Mapping[str, Tensor]) -> bool:
        """Whether the parameters are too far from `known` ones for a step between them to be worth solving for."""
        reach = 3 * (known["noise"] * self.noise_unit).abs().max() + min(self.grid.step)
        step = self.m - known.get("m", self.m)
        moved = self.smoother.apply_smooth(step).abs().max() / self.grid.scale if step.any() else 0
        return bool(self.amplitudes.abs().max() > reach or moved > LONGEST_STEP)

    def momentum_norm(self) -> Tensor:
        """The sum of m K m over the voxels. Where no gradient needs it, it is kept for as long as `m` stands still."""
        traced = self.m.requires_grad and not isinstance(self.objective, CohortLikelihood)
        if not traced and self._norm is not None and torch.equal(self._norm[0], self.m):
            return self._norm[1]
        m = self.m if traced else self.m.detach().clone()
        norm: Tensor = (self.smoother.apply_smooth(m) * m).sum()
        self._norm = None if traced else (m, norm.detach())
        return norm

    def share_momentum(self) -> None:
        """In batches, the one drift belongs to all images too."""
        self._shared_states.add("m")

    def get_registration_parameters(self) -> OrderedDict[str, Tensor]:
        return OrderedDict(m=self.m, noise=self.noise, noise_unit=self.noise_unit)

    def set_registration_parameters(self, pars: Mapping[str, Any], sz: Any, spacing: Any) -> None:
        self._check_names(pars)
        self.given |= {key: as_tensor(value, key, self.m).detach().clone() for key, value in pars.items()}
        if "m" in pars:
            self.m.data = as_drift(pars["m"], "The momentum", self.grid, self.m)[None] * self.grid.scale
        # Amplitudes of a layout that a cohort chose wait for that layout.
        if not self.settings.noise.automatic or all(self.given[k].shape == self.noise.shape for k in pars if k != "m"):
            for key in pars.keys() - {"m"}:
                getattr(self, key).data = as_tensor(self.given[key], key, shape=self.noise.shape).clone()
        self.cohort = self.objective = None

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
        replace(self.settings, noise=NoiseSettings.describing(self.current_noise())).record(self.params)
