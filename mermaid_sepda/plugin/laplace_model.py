"""The mermaid model `epdiff_laplace`: an affine map after geodesic shooting, solved by `register`."""

from typing import Any

import torch
from mermaid.registration_networks import RegistrationMapLoss, RegistrationNet
from torch import Tensor

from ..dynamics.characteristics import Characteristics
from ..errors import InputError
from ..geometry.band import Band, resample
from ..geometry.grid import Grid
from ..geometry.spline_periodic import PeriodicSpline
from ..registration.affine import moved
from ..registration.modes import Modes, Synthesis
from ..registration.register import Registration, register
from .laplace_adapter import image_pairs, initial_affine, mermaid_kernel
from .laplace_settings import read_laplace
from .sections import ROOT, record_section


class LaplaceNet(RegistrationNet):
    """Its parameters, `m` and `affine`, and its maps are in the units of mermaid's spacing."""

    def __init__(self, sz: Any, spacing: Any, params: Any, compute_inverse_map: bool = False) -> None:
        super().__init__(sz, spacing, params)
        self.compute_inverse_map = compute_inverse_map
        self.grid, self.settings = Grid(sz[2:], spacing), read_laplace(params.ext)
        if self.settings.transform == "stationary":
            raise InputError(
                f"Setting {ROOT}.laplace.transform: this model's parameter is a momentum, so it cannot hold a "
                "stationary flow. Use sepda.register for that."
            )
        record_section(params, "laplace", self.settings)
        if self.settings.prior == "smoother":
            self.kernel = mermaid_kernel(self.grid, params)
        else:
            self.kernel = self.settings.kernel(params.ext, self.grid)
        self.m = self.create_registration_parameters()
        self.affine = torch.nn.Parameter(torch.eye(self.dim + 1).repeat(self.nrOfImages, 1, 1))
        self.matches: list[Registration] = []
        self._solved: list[Tensor] = []

    def create_registration_parameters(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.zeros(self.nrOfImages, self.dim, *self.grid.shape))

    @torch.no_grad()
    def solve(self, sources: Tensor, targets: Tensor, initial_maps: Tensor | None) -> None:
        """Registers each pair, from the current parameters if they have been set, and keeps the results."""
        options: dict[str, Any] = self.settings.model_dump(exclude={"prior", "operator"})
        shoots = self.settings.transform in ("auto", "geodesic")
        options["kernel"] = self.kernel if shoots else None
        scale, self.matches = self.grid.scale, []
        for i, (source, target) in enumerate(image_pairs(sources, targets, self.nrOfImages)):
            start = (
                _rescaled(self.affine[i], 1 / scale)
                if initial_maps is None
                else initial_affine(initial_maps[i], self.grid)
            )
            moved = not torch.equal(start, torch.eye(self.dim + 1).to(start))
            options |= {
                "momentum": self.m[i] / scale if shoots and self.m[i].any() else None,
                "start": start if moved else None,
            }
            match = register(source, target, self.grid.spacing, **options)
            self.m[i] = torch.as_tensor(match.momentum) * scale
            self.affine[i] = _rescaled(torch.as_tensor(match.affine), scale)
            self.matches.append(match)
        self._solved = [p.clone() for p in self.parameters()]

    @property
    def is_solved(self) -> bool:
        """Whether the parameters are still those of `matches`."""
        return bool(self._solved) and all(map(torch.equal, self._solved, self.parameters()))

    def forward(self, phi: Tensor, I0_source: Tensor, phi_inv: Any = None, variables_from_optimizer: Any = None) -> Any:
        """The maps, differentiable in the parameters. An initial map is already part of `affine`."""
        if self.is_solved and not torch.is_grad_enabled():
            maps = [(torch.as_tensor(match.map), torch.as_tensor(match.inverse_map)) for match in self.matches]
        else:
            maps = [self._shoot(m / self.grid.scale, a) for m, a in zip(self.m, self.affine, strict=True)]
        forward, inverse = (torch.stack(part).to(phi) * self.grid.scale for part in zip(*maps, strict=True))
        return (forward, inverse) if self.compute_inverse_map else forward

    def _shoot(self, momentum: Tensor, affine: Tensor) -> tuple[Tensor, Tensor]:
        grid, affine = self.grid, _rescaled(affine, 1 / self.grid.scale)
        modes = Modes(grid, self.kernel)
        band = Synthesis.of(modes, len(modes), momentum, oversampling=2).band
        paths, identity = Characteristics(band, band.restrict(momentum)), grid.identity(momentum)
        undone = moved(torch.linalg.inv(affine), identity, grid.dim)
        forward = moved(affine, identity + resample(paths.displacement(band.nodes), grid.shape), grid.dim)
        return forward, undone + PeriodicSpline(paths.displacement(band.nodes, inverse=True), grid)(undone)

    def get_variables_to_transfer_to_loss_function(self) -> dict[str, Any]:
        return {"model": self}

    def get_custom_optimizer_output_string(self) -> str:
        return " ".join(match.message for match in self.matches)

    def get_parameter_image_and_name_to_visualize(self, ISource: Any = None) -> tuple[Tensor, str]:
        return self.m.norm(dim=1), "|m|"


class LaplaceLoss(RegistrationMapLoss):
    """mermaid's usual energy, the similarity that the settings name plus <m, K m>, for comparison with other models."""

    def __init__(self, first: Tensor, sz_sim: Any, spacing_sim: Any, sz_model: Any, spacing_model: Any, params: Any):
        super().__init__(sz_sim, spacing_sim, sz_model, spacing_model, params)

    def compute_regularization_energy(
        self, I0_source: Tensor, variables_from_forward_model: Any, variables_from_optimizer: Any = None
    ) -> Tensor:
        model: LaplaceNet = variables_from_forward_model["model"]
        velocity = Band(model.grid, model.grid.shape, model.kernel, model.m).smooth(model.m)
        return (velocity * model.m).sum() * float(self.spacing_model.prod() * self.reg_factor)


def _rescaled(affine: Tensor, factor: float) -> Tensor:
    """The same affine map for lengths `factor` times as large."""
    weights = torch.ones_like(affine)
    weights[:-1, -1] = factor
    return affine * weights
