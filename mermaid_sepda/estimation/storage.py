"""A fitted model as named arrays, which `numpy.savez` stores without pickles.

Nested parts have dotted names. Whatever is not an array stands in one JSON text, named "description".
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..dynamics.flow import Model
from ..dynamics.inputs import drift_of
from ..errors import InputError
from ..geometry.basis import Basis
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel, SobolevKernel, TabulatedKernel
from ..geometry.pyramid import Level
from ..noise.base import FAMILIES, Noise
from ..noise.families import SinusoidalNoise
from ..registration.cauchy import Cauchy
from ..registration.prior import LowRankPrior
from ..registration.shading import Shading
from ..registration.spline_velocity import SplineVelocity
from .appearance import Appearance
from .atlas import Atlas, Registered
from .batch import Sweep
from .change import Change
from .check import Check
from .covariates import Covariates
from .fit import FittedModel
from .space import Scale

Arrays = Mapping[str, NDArray[Any]]

KERNELS: dict[str, Any] = {"gaussian": GaussianKernel, "sobolev": SobolevKernel}
PLAIN = (
    "standard_errors", "amplitude_intervals", "constrained", "displacement_covariance", "displacement_sd",
    "displacement_sd_interval", "subject_counts", "template", "count", "mode_shares", "mode_weights", "loadings",
    "rank", "corrections", "observed_variance", "explained_variance", "atypicality",
)  # fmt: skip
RECORDS: dict[str, Any] = {"registered": Registered, "appearance": Appearance, "check": Check}
"""The parts that are dataclasses of tensors and numbers."""


def to_arrays(fit: FittedModel) -> dict[str, NDArray[Any]]:
    tree = {name: getattr(fit, name) for name in (*PLAIN, "history", "pose_sd", "mean_displacement", "present")}
    tree |= {name: _record(getattr(fit, name)) for name in RECORDS}
    tree |= {
        "grid": [fit.grid.shape, fit.grid.spacing],
        "momentum": fit.momentum if fit.momentum.any() else None,
        "covariates": _record(fit.covariates),
        "left_out": list(fit.left_out.items()),
        "noise": [{"family": term.name, "arguments": term.arguments()} for term in fit.noise.terms],
        "kernel": _kernel(fit.kernel, fit.grid),
        "atlas": None if fit.atlas is None else _atlas(fit.atlas),
        "change": fit.change and {**vars(fit.change), "sweeps": _sweeps(fit.change.sweeps)},
    }
    arrays: dict[str, NDArray[Any]] = {}
    return {"description": np.array(json.dumps(_split(tree, "", arrays))), **arrays}


def from_arrays(arrays: Arrays) -> FittedModel:
    """With NumPy results, on the CPU."""
    tree = _joined(json.loads(arrays["description"].item()), arrays)
    grid, template, kind = Grid(*tree["grid"]), torch.from_numpy(tree["template"]), tree["kernel"].pop("type")
    kernel = KERNELS.get(kind, _tabulated)(**tree["kernel"])
    momentum = (
        np.zeros((grid.dim, *grid.shape), tree["template"].dtype) if tree["momentum"] is None else tree["momentum"]
    )
    # A drift over time does not stand between the template and the people.
    drift = Model(
        grid, kernel, SinusoidalNoise(1), None if tree["change"] else drift_of(torch.from_numpy(momentum)), template
    )
    atlas = tree["atlas"] and _restored_atlas(_tensors(tree["atlas"]), drift)
    return FittedModel(
        **{name: tree[name] for name in PLAIN},
        **{name: tree[name] and kind(**_tensors(tree[name])) for name, kind in RECORDS.items()},
        noise=noise_from(arrays),
        grid=grid,
        kernel=kernel,
        momentum=momentum,
        covariates=tree["covariates"] and Covariates(**tree["covariates"]),
        left_out=dict(tree["left_out"]),
        history=tuple(tree["history"]),
        pose_sd=tuple(tree["pose_sd"]),
        mean_displacement=_tensors(tree["mean_displacement"]),
        present=_tensors(tree.get("present")),
        atlas=atlas,
        change=tree["change"] and _restored_change(tree["change"], atlas.basis),
    )


def noise_from(arrays: Arrays) -> Noise:
    terms = []
    for term in _joined(json.loads(arrays["description"].item())["noise"], arrays):
        if term["family"] not in FAMILIES:
            raise InputError(f"its noise is of the family {term['family']}: import the module that defines it first.")
        terms.append(FAMILIES[term["family"]](**term["arguments"]))
    return sum(terms[1:], terms[0])


def _record(part: Any) -> dict[str, Any] | None:
    return None if part is None else {field.name: getattr(part, field.name) for field in fields(part)}


def _kernel(kernel: Any, grid: Grid) -> dict[str, Any]:
    for name, kind in KERNELS.items():
        if type(kernel) is kind:
            return {"type": name, **asdict(kernel)}
    waves = [np.minimum(np.arange(n), n - np.arange(n)) for n in grid.shape]
    symbol = kernel.symbol(grid, [*waves[:-1], waves[-1][: grid.shape[-1] // 2 + 1]])
    return {"type": "tabulated", "response": np.fft.irfftn(symbol, grid.shape, range(grid.dim))}


def _tabulated(response: NDArray[Any]) -> Kernel:
    return TabulatedKernel(response)


def _atlas(atlas: Atlas) -> dict[str, Any]:
    tree = {name: getattr(atlas, name) for name in ("reference", "mask", "mean", "centre", "weight", "motion", "usual")}
    return tree | {"box": atlas.basis.box, "knots": atlas.basis.knots, "sweeps": _sweeps(atlas.sweeps)}


def _sweeps(sweeps: Sequence[Sweep]) -> list[dict[str, Any]]:
    if not all(type(sweep.likelihood) is Cauchy for sweep in sweeps):
        raise InputError("A fit with a similarity of your own cannot be saved: a folder holds no code.")
    return [
        {
            "level": [sweep.scale.level.axes, sweep.scale.level.step, sweep.scale.level.widths],
            "flows": sweep.scale.transform.flows,
            "dense": sweep.scale.dense,
            "likelihood": _record(sweep.likelihood),
            "prior": _record(sweep.prior),
        }
        for sweep in sweeps
    ]


def _restored_atlas(tree: dict[str, Any], drift: Model) -> Atlas:
    basis = Basis(drift.grid, tree.pop("box"), tree.pop("knots"), drift.like)
    return Atlas(
        drift=drift, sweeps=_restored_sweeps(tree.pop("sweeps"), basis), usual=tuple(tree.pop("usual")), **tree
    )


def _restored_change(tree: dict[str, Any], basis: Basis) -> Change:
    maps, own = {name: tree.pop(name) for name in ("sd", "sd_intervals")}, _tensors(tree)
    return Change(sweeps=_restored_sweeps(own.pop("sweeps"), basis), **maps, **own)


def _restored_sweeps(trees: list[dict[str, Any]], basis: Basis) -> tuple[Sweep, ...]:
    sweeps = []
    for sweep in trees:
        axes, step, widths = sweep["level"]
        level = Level(basis.grid, [x.numpy() for x in axes], tuple(step), tuple(widths))
        transform, shading = SplineVelocity(basis, level.axes, sweep["flows"]), Shading(level, basis.box, basis.like)
        scale = Scale(level, transform, shading, sweep["dense"])
        sweeps.append(Sweep(scale, Cauchy(**sweep["likelihood"]), LowRankPrior(**sweep["prior"])))
    return tuple(sweeps)


def _split(tree: Any, name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """The tree with {"array": name} for each array, which goes into `arrays`."""
    if isinstance(tree, Tensor | np.ndarray):
        arrays[name[1:]] = tree.detach().cpu().numpy() if isinstance(tree, Tensor) else tree
        return {"array": name[1:]}
    if isinstance(tree, Mapping):
        return {key: _split(value, f"{name}.{key}", arrays) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_split(value, f"{name}.{i}", arrays) for i, value in enumerate(tree)]
    return tree.item() if isinstance(tree, np.generic) else tree


def _joined(tree: Any, arrays: Arrays) -> Any:
    if isinstance(tree, dict):
        return arrays[tree["array"]] if tree.keys() == {"array"} else {k: _joined(v, arrays) for k, v in tree.items()}
    return [_joined(value, arrays) for value in tree] if isinstance(tree, list) else tree


def _tensors(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _tensors(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_tensors, tree))
    return torch.from_numpy(tree) if isinstance(tree, np.ndarray) else tree
