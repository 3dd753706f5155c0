"""The import hook, each time in a fresh interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mermaid_sepda
from mermaid_sepda.plugin.hook import BUNDLE

ROOT = Path(mermaid_sepda.__file__).parent.parent
HAS_MODELS = "'sepda_moment' in mermaid.model_factory.AvailableModels().get_models()"
installed = pytest.mark.skipif(
    not any(Path(folder, "mermaid_sepda.pth").exists() for folder in sys.path), reason="the package is not installed"
)


def last_line(script, hook="0", options=()):
    environment = os.environ | {"MERMAID_SEPDA_HOOK": hook}
    done = subprocess.run(
        [sys.executable, *options, "-c", script], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def package(folder, *modules):
    (folder / "mermaid").mkdir(parents=True)
    for module in ("__init__", *modules):
        (folder / f"mermaid/{module}.py").write_text(f"home = {folder.name!r}")
    return str(folder)


def test_importing_the_package_loads_nothing_else():
    script = "import os, sys; before = set(sys.modules); import mermaid_sepda; print(sorted(set(sys.modules) - before))"
    assert last_line(script, options=["-S"]) == str([f"mermaid_sepda{n}" for n in ("", ".plugin", ".plugin.hook")])


def test_the_core_needs_neither_mermaid_nor_itk():
    script = """
import sys, mermaid_sepda as sepda
for name in sepda.__all__: getattr(sepda, name)
print([name for name in ("mermaid", "itk") if name in sys.modules], hasattr(sepda, "simulat"))"""
    assert last_line(script) == "[] False"


def test_mermaid_first_then_the_plugin():
    script = f"""
import numpy, mermaid.model_factory, mermaid.utils
before = {HAS_MODELS}
import mermaid_sepda
print(before, {HAS_MODELS}, mermaid.utils.get_scalar(numpy.ones(1)))"""
    assert last_line(script) == "False True 1.0"


@installed
def test_an_unmodified_script_finds_the_models():
    assert last_line(f"import mermaid.model_factory; print({HAS_MODELS})", hook="1") == "True"


def test_the_diagram_library_is_left_alone_until_a_command_needs_the_toolbox(tmp_path):
    paths = [package(tmp_path / "diagrams", "utils"), package(tmp_path / BUNDLE, "multiscale_optimizer")]
    start = f"import sys, mermaid_sepda; sys.path += {paths}\n"
    script = "import mermaid.utils; print(mermaid.home, hasattr(mermaid.utils, 'get_scalar'), 'torch' in sys.modules)"
    assert last_line(start + script, options=["-S"]) == "diagrams False False"
    script = "mermaid_sepda.hook.prefer_toolbox(); import mermaid; print(mermaid.home)"
    assert last_line(start + script, options=["-S"]) == BUNDLE


def test_the_users_own_mermaid_wins_wherever_it_stands_on_the_path(tmp_path):
    (tmp_path / "bare/mermaid").mkdir(parents=True)
    bundle, own = (package(tmp_path / name, "multiscale_optimizer") for name in (BUNDLE, "own"))
    for paths, home in (([bundle, own], "own"), ([str(tmp_path / "bare"), bundle], BUNDLE)):
        script = f"import sys, mermaid_sepda; sys.path += {paths}; import mermaid; print(mermaid.home)"
        assert last_line(script, options=["-S"]) == home


def test_a_target_folder_needs_no_pth_file(tmp_path):
    (tmp_path / "mermaid_sepda").symlink_to(ROOT / "mermaid_sepda")
    package(tmp_path / BUNDLE, "multiscale_optimizer")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import mermaid_sepda, mermaid; print(mermaid.home)"
    assert last_line(script, options=["-S"]) == BUNDLE


@installed
def test_mermaids_licence_ships_with_it():
    assert "Apache" in (Path(importlib.util.find_spec("mermaid").origin).parents[1] / "LICENSE").read_text()
