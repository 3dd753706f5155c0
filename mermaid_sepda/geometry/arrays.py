"""Takes in NumPy or torch arrays, checks them, and hands results back as the same kind."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError

Array: TypeAlias = NDArray[Any] | Tensor


def as_tensor(
    value: Any, name: str, like: Tensor | None = None, shape: Sequence[int] | None = None, gaps: bool = False
) -> Tensor:
    """A finite real tensor with the dtype and device of `like`; without one, float64 stays and the rest is float32.

    With `gaps` it may hold NaN.
    """
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name} is not an array of numbers of one shape: {error}") from error
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must be an array of real numbers, not {type(value).__name__} ({array.dtype}).")
        wide = array.dtype.kind == "f" and array.itemsize >= 8 if like is None else like.dtype == torch.float64
        value = torch.from_numpy(np.array(array, np.float64 if wide else np.float32, order="C"))
    if value.is_complex():
        raise InputError(f"{name} must be real, not {value.dtype}.")
    tensor: Tensor = value if value.dtype == torch.float64 else value.float()
    if like is not None:
        tensor = tensor.to(like)
    if shape is not None and tensor.shape != tuple(shape):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but {tuple(shape)} is needed.")
    if tensor.numel() and not torch.stack(tensor.detach().aminmax()).isfinite().all():
        if not gaps:
            raise InputError(f"{name} contains NaN or infinite values.")
        if tensor.isinf().any():
            raise InputError(f"{name} contains infinite values.")
    return tensor


def as_image(value: Any, name: str, like: Tensor | None = None, shape: Sequence[int] | None = None) -> Tensor:
    """As `as_tensor`, for an image, which must show something."""
    image = as_tensor(value, name, like, shape)
    if image.dim() not in (2, 3) or not image.numel():
        raise InputError(f"{name} must be [X, Y] or [X, Y, Z], not of shape {tuple(image.shape)}.")
    if image.min() == image.max():
        raise InputError(f"{name} is constant, so it shows no deformation.")
    return image


def as_mask(value: Any, like: Tensor, shape: Sequence[int]) -> Tensor:
    """1 where the mask is not zero, else 0."""
    mask = as_tensor(value, "mask", like, shape) != 0
    if not mask.any():
        raise InputError("mask is empty.")
    return mask.to(like)


def same_kind(result: Tensor, given: object) -> Array:
    """`result` as a tensor if the user gave a tensor, else as a NumPy array."""
    return result if isinstance(given, Tensor) else result.detach().cpu().numpy()
