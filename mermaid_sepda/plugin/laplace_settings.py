"""The settings of `epdiff_laplace`, under `model.registration_model.laplace`. Only the kernel needs mermaid."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from ..errors import InputError
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel, SobolevKernel
from .sections import ROOT, Section, read_sections
from .smoothers import check_smoother, kernel_from_settings

MEASURES = ("ssd", "ncc", "ncc_positive")


class LaplaceSettings(Section):
    """Shooting registration with a posterior. What is left out is estimated from the images."""

    prior: Literal["smoother", "sobolev"] = Field(
        "smoother", description="the kernel: forward_model.smoother, or the inverse of the operator L"
    )
    operator: tuple[float, float, float] = Field(
        (0.1, 1.0, 1.0), description="the weights of the squared Laplacian, the Laplacian and the identity in L"
    )
    alpha: float | None = Field(None, gt=0, description="the weight of the deformation's energy")
    noise_sd: float | None = Field(None, gt=0, description="the standard deviation of white noise in the target")
    similarity: Literal["auto", "ssd", "robust", "lncc", "mi", "multimodal"] = Field(
        "auto", description="the likelihood; auto chooses it from the images"
    )
    transform: Literal["auto", "rigid", "affine", "stationary", "geodesic"] = Field(
        "auto", description="auto is a geodesic in mermaid; the commands take a stationary flow unless a kernel is set"
    )
    affine: bool = Field(True, description="fit an affine part too")
    solver: Literal["lbfgs", "gauss_newton"] = Field("lbfgs", description="the descent method")
    iterations: int = Field(1000, ge=1, le=100_000, description="the most steps of the solver, over all stages")
    tolerance: float = Field(0.004, gt=0, description="the gain in nats for each degree of freedom at which it stops")

    def kernel(self, model: Mapping[str, Any], grid: Grid) -> Kernel:
        """The kernel for images of this grid; `model` is the JSON value of `model.registration_model`."""
        if self.prior == "smoother":
            return smoother_kernel(model, grid)
        try:
            return SobolevKernel(*self.operator)
        except InputError as error:
            raise InputError(f"Setting {ROOT}.laplace.operator: {error}") from None


def smoother_kernel(model: Mapping[str, Any], grid: Grid) -> Kernel:
    """The kernel that `forward_model.smoother` names, with its widths in units where the longest side is 1."""
    check_smoother(model)
    if (model.get("forward_model") or {}).get("smoother"):
        return kernel_from_settings(model, grid)
    return GaussianKernel()


def read_laplace(model: Mapping[str, Any]) -> LaplaceSettings:
    """From the JSON value of `model.registration_model`."""
    measure = (model.get("similarity_measure") or {}).get("type") or "ssd"
    if measure not in MEASURES:
        raise InputError(
            f'Setting {ROOT}.similarity_measure.type: "{measure}" is not one of {", ".join(MEASURES)}, which set the '
            "energy that mermaid reports. Choose the likelihood of the fit with laplace.similarity."
        )
    settings: LaplaceSettings = read_sections(model, {"laplace": LaplaceSettings})["laplace"]
    return settings


def register_keywords(model: Mapping[str, Any], grid: Grid, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `register` that the JSON value of `model.registration_model` stands for."""
    settings = read_laplace(model).model_copy(update=overrides)
    smoother = settings.transform in ("auto", "geodesic") and (model.get("forward_model") or {}).get("smoother")
    kernel = settings.kernel(model, grid) if smoother or settings.prior == "sobolev" else None
    return settings.model_dump(exclude={"prior", "operator"}) | {"kernel": kernel}
