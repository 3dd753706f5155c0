"""Patches the methods of mermaid, and reads the state of its optimizers."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

FULL_SIZE: ContextVar[tuple[Any, Any] | None] = ContextVar("full_size", default=None)
"""The shape and spacing of the images, while a multi-scale optimizer makes models for its scales."""


def wraps(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by the decorated function, which receives the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


def model_name(optimizer: Any) -> str | None:
    """The model that an optimizer was given, or else the one in its settings."""
    named = optimizer.params.ext.get("model", {}).get("registration_model", {}).get("type")
    name = getattr(optimizer, "model_name", None) or named
    return name if isinstance(name, str) else None


def at_full_resolution(optimizer: Any) -> None:
    """Undoes `map_low_res_factor` for a single-scale optimizer whose model is yet to be made."""
    optimizer.mapLowResFactor, optimizer.compute_similarity_measure_at_low_res = None, False
    optimizer.mf.sz_sim = optimizer.mf.sz_model = optimizer.sz
    optimizer.mf.spacing_sim = optimizer.mf.spacing_model = optimizer.spacing


def make_ready(optimizer: Any) -> None:
    """Has a single-scale optimizer make its model, and set what was given before there was one."""
    optimizer._set_all_still_missing_parameters()
    if optimizer.delayed_model_parameters_still_to_be_set:
        optimizer.set_model_parameters(optimizer.delayed_model_parameters)
    if optimizer.delayed_model_state_dict_still_to_be_set:
        optimizer.set_model_state_dict(optimizer.delayed_model_state_dict)


def innermost(pair: Any) -> Any:
    """The single-scale optimizer that ran last within a `RegisterImagePair` or another optimizer."""
    for name in ("opt", "optimizer", "ssOpt"):
        inner = getattr(pair, name, None)
        if inner is not None and not isinstance(inner, type):  # an optimizer's own `optimizer` is a torch class
            pair = inner
    return pair
