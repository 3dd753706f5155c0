"""A small cohort in files, and ways to run the commands on it."""

import csv
import json

import numpy as np
from typer.testing import CliRunner

from mermaid_sepda.cli.demo import SLICE
from mermaid_sepda.cli.main import app
from mermaid_sepda.plugin import image_io as io

AMPLITUDES = np.array([0.008, 0.016, 0.012])
NOISE = {"centres": [[0.35, 0.5], [0.62, 0.38], [0.62, 0.62]], "width": 0.13, "amplitudes": AMPLITUDES.tolist()}
GEOMETRY = io.Geometry((64, 64), np.array([7.0, -3, 0]), np.array([[-0.6, 0.8], [0.8, 0.6], [0, 0]]) * 3.5)


def sepda_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def record(folder):
    return json.loads((folder / "result.json").read_text())


def furnish(home, count):
    """A rotated template with labels, noise settings, and `count` subjects drawn from them."""
    template = io.read_image(SLICE).data.reshape(64, 2, 64, 2).mean((1, 3))
    io.write_image(home / "template.nii.gz", template, GEOMETRY)
    io.write_image(home / "labels.nii.gz", np.digitize(template, [40, 190]) * 7, GEOMETRY, labels=True)
    (home / "noise.json").write_text(json.dumps({"model": {"registration_model": {"noise": NOISE}}}))
    options = ["--noise", home / "noise.json", "--labels", home / "labels.nii.gz", "--maps", "--count", count]
    sepda_command("simulate", home / "template.nii.gz", "--out", home / "drawn", "--seed", 3, *options)
    return home


def contents(folder):
    """Every file's bytes, by its name within the folder."""
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
