"""Makes `RegisterImagePair` refuse an unknown model, and keep the given parameters for a second run."""

import inspect
import json
import os
from typing import Any

from ..errors import InputError
from .factory import MODELS
from .patches import wraps
from .sections import ROOT, hint


def _model_name(name: str | None, params: Any) -> Any:
    """The model that a call selects. A settings file wins over `model_name`, as in mermaid."""
    if isinstance(params, str):
        try:
            with open(params) as file:
                settings = json.load(file)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the settings file {params}: {error}") from error
    elif name is None:
        settings = getattr(params, "ext", {})
    else:
        return name
    for key in (*ROOT.split("."), "type"):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def adapt(module: Any) -> None:
    pair = module.RegisterImagePair
    signature = inspect.signature(pair.register_images)

    @wraps(pair, "set_model_parameters")
    def _(original: Any, self: Any, parameters: Any) -> None:
        original(self, parameters)
        self.delayed_model_parameters = parameters

    @wraps(pair, "register_images")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        if isinstance(call.arguments.get("params"), os.PathLike):
            call.arguments["params"] = os.fspath(call.arguments["params"])
        name = call.arguments["model_name"] = _model_name(*map(call.arguments.get, ("model_name", "params")))
        if not isinstance(name, str) or name not in self.available_models:
            raise InputError(
                f"Setting {ROOT}.type: unknown model {json.dumps(name)}."
                + hint(str(name), self.available_models)
                + f" The valid models are {', '.join(self.available_models)}."
            )
        if name in MODELS and self.delayed_model_parameters is not None:
            self.delayed_model_parameters_still_to_be_set = True
        original(*call.args, **call.kwargs)
