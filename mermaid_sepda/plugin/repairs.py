"""What mermaid 0.3.2 needs to run on current torch, NumPy and ITK.

Each repair rebinds names inside one of mermaid's modules. torch, NumPy and ITK stay as other code expects them.
"""

import ast
import inspect
import warnings
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .patches import wraps

# mermaid's checkpoints hold sizes and spacings as NumPy arrays and scalars, which torch's safe unpickler must be told.
_NUMPY_PICKLES: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i2", "i4", "i8")),
]


class _Overlay:
    """A module as one of mermaid's files sees it: the original, with a few names replaced."""

    def __init__(self, original: object, **replaced: object) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _plateau_scheduler(*args: Any, verbose: bool = False, **kwargs: Any) -> object:
    return torch.optim.lr_scheduler.ReduceLROnPlateau(*args, **kwargs)


def _load_checkpoint(*args: Any, **kwargs: Any) -> Any:
    allowed = torch.serialization.get_safe_globals()
    kwargs["weights_only"] = True  # the default only since torch 2.6
    with torch.serialization.safe_globals([item for item in _NUMPY_PICKLES if item not in allowed]):
        return torch.load(*args, **kwargs)


def _multiscale_optimizer(module: Any) -> None:
    """The scheduler lost `verbose`, checkpoints no longer unpickle, and consensus edits parameters in place."""
    schedulers = _Overlay(torch.optim.lr_scheduler, ReduceLROnPlateau=_plateau_scheduler)
    module.torch = _Overlay(torch, optim=_Overlay(torch.optim, lr_scheduler=schedulers), load=_load_checkpoint)
    consensus = module.SingleScaleConsensusRegistrationOptimizer
    for name in ("_set_state_to_zero", "_add_scaled_difference_to_state", "_copy_state"):
        setattr(consensus, name, torch.no_grad()(getattr(consensus, name)))

    @wraps(consensus, "_optimize_with_multiple_batches")
    def _(original: Any, self: Any, resume_from_iter: int | None = None) -> None:
        self.iter_offset = 0 if resume_from_iter is None else resume_from_iter + 1  # the result getters need it
        original(self, resume_from_iter)


def _optimizer_data_loaders(module: Any) -> None:
    """Batch mode keeps each image's parameters in a checkpoint too."""
    module.torch = _Overlay(torch, load=_load_checkpoint)


def _utils(module: Any) -> None:
    """`np.asscalar` is gone, and `float` no longer takes a 1-D array."""

    def remove_infs_from_variable(v: torch.Tensor) -> torch.Tensor:
        bound = torch.finfo(v.dtype).max / v.numel()  # small enough that the sum is finite too
        return v.clamp(-bound, bound)

    module.remove_infs_from_variable = remove_infs_from_variable

    @wraps(module, "get_scalar")
    def _(original: Any, v: Any) -> Any:
        return float(v.item()) if isinstance(v, np.ndarray | np.generic) and v.size == 1 else original(v)


def _custom_optimizers(module: Any) -> None:
    """At a vanishing gradient `lbfgs_ls` returns a 0-D loss, which its caller indexes."""

    @wraps(module.LBFGS_LS, "step")
    def _(original: Any, self: Any, closure: Any) -> torch.Tensor:
        return torch.atleast_1d(original(self, closure))


def _smoother_factory(module: Any) -> None:
    """`gaussianSpatial` convolves float32 fields with a float64 kernel."""

    @wraps(module.GaussianSpatialSmoother, "_filter_input_with_padding")
    def _(original: Any, self: Any, field: torch.Tensor, out: Any = None) -> torch.Tensor:
        self.filter = torch.from_numpy(self.smoothingKernel).to(field)
        return original(self, field, out)


def _similarity_measure_factory(module: Any) -> None:
    """`lncc` sums its windows with a float32 filter, which refuses the float64 images of the noise models."""

    def following(convolve: Any) -> Any:
        return lambda image, window, *args, **kwargs: convolve(image, window.to(image), *args, **kwargs)

    module.F = _Overlay(module.F, **{name: following(getattr(module.F, name)) for name in ("conv2d", "conv3d")})


def _fourier_extensions(module: Any) -> None:
    """The adaptive smoothers still call the FFT as torch 1.6 had it; the fixed smoothers' convolution is the same."""
    module.FourierGaussianConvolution._compute_convolution = staticmethod(module.fourier_convolution)

    @wraps(module, "fourier_single_gaussian_convolution")
    def _(original: Any, field: torch.Tensor, filters: Any, sigma: torch.Tensor, *args: Any) -> Any:
        return original(field, filters, sigma.reshape(1), *args)  # it is iterated over

    @wraps(module.FourierMultiGaussianConvolution, "freeze_weight")
    def _(original: Any, self: Any, weight: torch.Tensor) -> Any:
        self.weights = weight  # it is read before it is set
        return original(self, weight)


def _fileio(module: Any) -> None:
    """Images arrive as ITK's subclass of `ndarray`, which mermaid's own type checks refuse.

    `np.lib.pad` is gone too, and ITK's Python classes lack some types, such as int64 or vectors of bytes: those are
    read as floats.
    """
    itk = module.itk

    def imread(name: str) -> Any:
        try:
            return itk.imread(name)
        except TypeError as error:
            if "is not wrapped" not in str(error):
                raise
        found = itk.ImageIOFactory.CreateImageIO(name, itk.CommonEnums.IOFileMode_ReadMode)
        found.SetFileName(name)
        found.ReadImageInformation()
        count = found.GetNumberOfComponents()
        return itk.imread(name, itk.D if count == 1 else itk.Vector[itk.F, count])

    module.itk = _Overlay(itk, imread=imread)
    module.np = _Overlay(np, lib=_Overlay(np.lib, pad=np.pad))

    @wraps(module.ImageIO, "_convert_itk_image_to_numpy")
    def _(original: Any, self: Any, image: Any) -> Any:
        array, header = original(self, image)
        # Without a conversion it is a view, whose memory only that subclass keeps alive.
        return np.asarray(array) if self.datatype_conversion else np.array(array), header


def _simple_interface(module: Any) -> None:
    """`register_images_from_files` treats what it reads as tensors, so its reader returns tensors."""

    class TensorIO(module.fileio.ImageIO):
        def read_to_nc_format(self, *args: Any, **kwargs: Any) -> Any:
            array, *geometry = super().read_to_nc_format(*args, **kwargs)
            return module.AdaptVal(torch.from_numpy(array)), *geometry

    module.fileio = _Overlay(module.fileio, ImageIO=TensorIO)


def _model_evaluation(module: Any) -> None:
    """`evaluate_model` reads three locals that it sets only for low-resolution map models.

    No argument avoids that, so the function is compiled again with them set to None after its docstring.
    """
    function = module.evaluate_model
    with warnings.catch_warnings(action="ignore"):  # its docstring has stray backslashes
        tree: Any = ast.parse(inspect.getsource(function))
    tree.body[0].body[1:1] = ast.parse("identityMap = sampler = lowResITarget = None").body
    ast.increment_lineno(tree, function.__code__.co_firstlineno - 1)
    scope: dict[str, Any] = {}
    exec(compile(tree, function.__code__.co_filename, "exec"), vars(module), scope)
    function.__code__ = scope["evaluate_model"].__code__


_REPAIRS = {
    "mermaid.custom_optimizers": _custom_optimizers,
    "mermaid.custom_pytorch_extensions_module_version": _fourier_extensions,
    "mermaid.fileio": _fileio,
    "mermaid.model_evaluation": _model_evaluation,
    "mermaid.multiscale_optimizer": _multiscale_optimizer,
    "mermaid.optimizer_data_loaders": _optimizer_data_loaders,
    "mermaid.similarity_measure_factory": _similarity_measure_factory,
    "mermaid.simple_interface": _simple_interface,
    "mermaid.smoother_factory": _smoother_factory,
    "mermaid.utils": _utils,
}


def repair(module: ModuleType) -> None:
    """Mend one of mermaid's modules, just after it has run, if it needs mending."""
    if module.__name__ in _REPAIRS:
        _REPAIRS[module.__name__](module)
