"""Repair mermaid and add our models to it at the moment it is imported.

This module runs at every interpreter start, so it imports only what Python has loaded by then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

BUNDLE = "mermaid_sepda_bundle"  # the folder on sys.path in which our wheel carries mermaid


def _is_toolbox(folders: "Sequence[str] | None") -> bool:
    """Tell the registration toolbox from the diagram library of the same name, given the package's folders."""
    return any(os.path.isfile(os.path.join(folder, "multiscale_optimizer.py")) for folder in folders or ())


def _adapt(module: "ModuleType") -> None:
    from . import factory, repairs

    repairs.repair(module)
    factory.adapt(module)
    if module.__name__ == "mermaid.model_factory":
        factory.install()


def _users_own() -> "ModuleSpec | None":
    """Find a `mermaid` other than the bundled one, wherever it stands on the path and however it was installed."""
    from importlib.machinery import PathFinder

    elsewhere = [folder for folder in sys.path if os.path.basename(folder) != BUNDLE]
    for finder in sys.meta_path:
        if finder is not _Finder:
            spec = finder.find_spec("mermaid", elsewhere if finder is PathFinder else None)
            if spec is not None and spec.origin is not None:  # a bare folder of that name has no origin
                return spec
    return None


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name == "mermaid":
            return _users_own()
        if not (name.startswith("mermaid.") and _is_toolbox(path)):
            return None

        from importlib.machinery import PathFinder, SourceFileLoader

        class AdaptingLoader(SourceFileLoader):
            def exec_module(self, module: "ModuleType") -> None:
                super().exec_module(module)
                _adapt(module)

        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = AdaptingLoader(name, spec.loader.path)
        return spec


def install() -> None:
    """Adapt the modules of mermaid that are loaded, and the others as they arrive."""
    if _Finder in sys.meta_path:
        return
    # After `pip install --target`, or with the package on PYTHONPATH, nothing has read our .pth file.
    bundle = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))), BUNDLE)
    if bundle not in sys.path and os.path.isdir(bundle):
        sys.path.append(bundle)
    loaded = [module for name, module in sys.modules.items() if name.startswith("mermaid.")]
    sys.meta_path.insert(0, _Finder)
    if _is_toolbox(getattr(sys.modules.get("mermaid"), "__path__", None)):
        for module in loaded:
            _adapt(module)


def prefer_toolbox() -> None:
    """Make `mermaid` mean the toolbox in this process even if the diagram library is installed under that name."""
    own = None if "mermaid" in sys.modules else _users_own()
    if own is None or _is_toolbox(own.submodule_search_locations):
        return
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("mermaid", [folder for folder in sys.path if os.path.basename(folder) == BUNDLE])
    if spec is not None and spec.loader is not None:
        sys.modules["mermaid"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["mermaid"])
