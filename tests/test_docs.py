"""Runs the examples of the README and the manual, and follows their links.

A page's `python` and `sh` blocks run in order, in one folder and one namespace. `sh` blocks hold `sepda` commands.
A block under the line `<!-- not run -->` is passed over.
"""

import glob
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from demos import practice_study
from mermaid_sepda.cli.main import app
from mermaid_sepda.plugin import image_io as io
from tests.cli_cases import GEOMETRY, furnish

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SUBJECTS = 24


def examples(page):
    return [(kind, code) for skipped, kind, code in BLOCK.findall(page.read_text()) if not skipped]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that examples may name."""
    home = furnish(tmp_path_factory.mktemp("docs"), SUBJECTS)
    (home / "drawn/images").rename(home / "scans")
    shutil.rmtree(home / "drawn")
    shutil.copyfile(home / "template.nii.gz", home / "moving.nii.gz")
    shutil.copyfile(home / "scans/sample_0000.nii.gz", home / "fixed.nii.gz")
    io.write_image(home / "mask.nii.gz", io.read_image(home / "template.nii.gz").data > 5, GEOMETRY, labels=True)
    visits = [f"template.nii.gz,scans/sample_{i:04}.nii.gz,1" for i in range(SUBJECTS)]
    (home / "visits.csv").write_text("\n".join(["baseline,followup,years", *visits]))
    (home / "pairs.csv").write_text("source,target\nmoving.nii.gz,fixed.nii.gz\n")
    (home / "points.csv").write_text("name,col,row\nfront,30,22\nback,36,41\n")
    practice_study.main(home / "study")
    return home


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = {"__name__": "example"}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, f"an example in {page.name}", "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                assert words[0] == "sepda", f"put <!-- not run --> above the block with: {line}"
                arguments = [found for word in words[1:] for found in sorted(glob.glob(word)) or [word]]
                done = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert done.exit_code == 0, f"{line}\n{done.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert not [link for link in links if not (page.parent / link).exists()]
