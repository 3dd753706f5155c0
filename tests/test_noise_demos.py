"""The scripts of `demos/` that estimate noise find the noise that they made up."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import mermaid_sepda as sepda
from mermaid_sepda.geometry.grid import Grid
from tests.phantoms import voxel_rms

DEMOS = Path(__file__).parents[1] / "demos"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(DEMOS / name), run_name="__main__")


def test_the_model_is_selected_in_a_json_file(run):
    names = run("noise_from_json.py")
    assert names["noise"].amplitudes == pytest.approx(names["truth"].amplitudes, rel=0.15)


def test_noise_is_added_to_a_shooting_run(run):
    names = run("noise_after_shooting.py")
    assert names["noise"].amplitudes == pytest.approx(names["truth"].amplitudes, rel=0.15)
    shot, kept = (names[x].get_model_parameters()["m"].detach()[0].numpy() for x in ("shooting", "pair"))
    assert kept == pytest.approx(shot)
    still, momenta = names["truth"].with_amplitudes(0.0), (kept, names["drift"], np.zeros_like(kept))
    found, true, none = (sepda.simulate(names["template"], still, m).maps for m in momenta)
    assert voxel_rms(found - true, Grid((48, 48))) < 0.4 * voxel_rms(none - true, Grid((48, 48)))


def test_no_demo_needs_the_benchmarks():
    scripts = [script.read_text() for script in DEMOS.glob("*.py")]
    assert scripts and not [x for x in scripts if "import benchmarks" in x or "from benchmarks" in x]
