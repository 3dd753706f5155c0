"""A stand-in for a second device, to find misplaced tensors on a machine that has no GPU.

Tensors marked as `Elsewhere` live on the CPU, but follow CUDA's rules: they do not mix with unmarked ones, other than
scalars and indices, and they must be brought back before NumPy sees them.
"""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
TAKE_HOST_TENSORS = {"copy_", "view_as", "expand_as", "new_tensor", "grad"}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def _moved(tensor, away):
    """A new tensor on the wanted side, unless it is there."""
    if isinstance(tensor, Elsewhere) == away:
        return tensor
    return tensor.clone().as_subclass(Elsewhere if away else torch.Tensor)


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        away = any(isinstance(x, Elsewhere) for x in tensors)
        devices = [x for x in leaves if isinstance(x, torch.device)]
        if name == "__get__" and away and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name in ("numpy", "__array__") and away:
            raise TypeError("NumPy cannot read a tensor on another device.")
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor"):
            like = [isinstance(x, Elsewhere) for x in tensors[1:]] + [x == DEVICE for x in devices]
            return _moved(result, name != "cpu" and (like[0] if like else away))
        mixed = [args[0], args[2]] if name == "__setitem__" else tensors
        on_host = any(type(x) is torch.Tensor and x.dim() for x in mixed)
        indexing = name in ("__getitem__", "__setitem__")
        allowed = isinstance(args[0], Elsewhere) if indexing else name in TAKE_HOST_TENSORS
        if on_host and away and not allowed:
            raise RuntimeError(f"{name} got tensors on two devices.")
        if devices[-1] == DEVICE if devices else away:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    tensor.__class__ = Elsewhere
        return result


def on_both(compute):
    """The tensor that `compute(device)` gives on the GPU, or else on the stand-in, and the one it gives on the CPU."""
    with nullcontext() if torch.cuda.is_available() else SecondDevice():
        away = compute(torch.device("cuda") if torch.cuda.is_available() else DEVICE)
        assert not away.is_cpu
        away = away.cpu()
    return away, compute(torch.device("cpu"))
