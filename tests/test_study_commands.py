"""`estimate --table`, `score` and `forecast`. The tutorial's test runs them on visits too."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import mermaid_sepda as sepda
from mermaid_sepda.cli.names import candidates
from mermaid_sepda.cli.subject_table import SubjectTable
from mermaid_sepda.plugin import image_io as io
from tests.cli_cases import NOISE, record, rows, sepda_command
from tests.study_cases import at, bump, people, swelling

SHAPE, PLACE, COUNT = (40, 40), (0.4, 0.55), 24
GEOMETRY = io.Geometry.of(SHAPE, (2.0, 2.0))
GROUP = "=cmd|<b>$x$"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    images = people(SHAPE, COUNT, 0, lambda i: 0.5 * (i % 2) * swelling(SHAPE, PLACE, 5), lambda i: 0.4)
    for name in ("scans", "labels"):
        (home / name).mkdir()
    for i, image in enumerate(images):
        io.write_image(home / f"scans/sub-{i:02}_T1w.nii.gz", image, GEOMETRY)
    for i in (0, 2, 4):
        io.write_image(home / f"labels/sub-{i:02}.nii.gz", 5 * (bump(SHAPE, PLACE, 5)[1] > 0.7), GEOMETRY, labels=True)
    lines = [f"sub-{i};{('control', GROUP)[i % 2]};{60 + i * 7 % 11},5;{i % 3}" for i in reversed(range(COUNT + 1))]
    (home / "people.csv").write_text("\n".join(["Participant ID;Group;Age (years);Site", *lines]))
    odd = people(SHAPE, 1, 1, lambda i: 1.2 * swelling(SHAPE, (0.65, 0.4), 4), lambda i: 0.4)[0]
    io.write_image(home / "odd.nii.gz", odd, GEOMETRY)
    io.write_image(home / "negative.nii.gz", 1 - odd, GEOMETRY)
    options = (
        "--table",
        home / "people.csv",
        "--labels",
        home / "labels",
        "--covariates",
        "group,C(site)",
        "Age (years)",
    )
    assert "Rows without a scan: 1, on lines 2" in sepda_command(
        "estimate", home / "scans", "--out", home / "fit", *options
    )
    return home


def test_effects_and_regions_are_written(home):
    effects = {row["effect"]: row for row in rows(home / "fit/effects.csv")}
    assert list(effects) == ["group", "group[control]", "site", "site[1]", "site[2]", "Age (years)"]
    assert float(effects["group"]["p_value"]) < 0.01 < float(effects["Age (years)"]["p_value"])
    image = sepda.load_result(home / "fit").image(effects["group[control]"]["folder"] + "/log_jacobian")
    assert image[at(SHAPE, PLACE)] == pytest.approx(-0.5, rel=0.25)
    assert image == pytest.approx(sepda.load_fit(home / "fit").effects["group"].log_jacobian, abs=1e-5)
    (region,) = rows(home / "fit/regions.csv")
    assert region["label"] == "5" and float(region["group[control]_percent_high"]) < -15
    assert [row["subject"] for row in rows(home / "fit/volumes.csv")][:2] == ["sub-00_T1w.nii.gz", "sub-01_T1w.nii.gz"]
    assert "<b>$x$" not in (home / "fit/report.html").read_text()


def test_score_names_the_place_and_what_it_cannot_describe(home, tmp_path):
    scans, given = (home / "odd.nii.gz", home / "negative.nii.gz"), "group=control,site=1,Age (years)=65"
    output = sepda_command("score", home / "fit", *scans, "--covariates", given, "--subject-maps", "--out", tmp_path)
    odd, negative = rows(tmp_path / "scores.csv")
    assert float(odd["p_value"]) < 0.05 and float(odd["peak_z"]) > 4
    place = GEOMETRY.to_world(np.array(at(SHAPE, (0.65, 0.4)), float))
    assert [float(odd[f"peak_{x}_{GEOMETRY.unit}"]) for x in "xy"] == pytest.approx(place[:2], abs=7)
    assert negative["p_value"] == "" and "contrast" in negative["problem"] and "Not described" in output
    assert [row["label"] for row in rows(tmp_path / "regions.csv")] == ["5"]
    assert "subjects/0_odd/warped.nii.gz" in record(tmp_path)["files"]


def test_score_and_simulate_take_covariates(home, tmp_path):
    sepda_command(
        "score", home / "fit", home / "scans/sub-01_T1w.nii.gz", "--table", home / "people.csv", "--out", tmp_path / "a"
    )
    assert abs(float(rows(tmp_path / "a/regions.csv")[0]["z"])) < 2.5
    sizes = []
    for name, group in (("b", "control"), ("c", GROUP)):
        given = "--covariates", f"group={group},site=1,Age (years)=65", "--labels", home / "fit/labels.nii.gz"
        sepda_command("simulate", home / "fit", *given, "--count", 4, "--out", tmp_path / name)
        sizes.append(sum((io.read_labels(file).data > 0).sum() for file in (tmp_path / name / "labels").iterdir()))
    assert sizes[1] > 1.2 * sizes[0]
    with pytest.raises(sepda.InputError, match="needs the subjects' covariates"):
        sepda_command("score", home / "fit", home / "odd.nii.gz", "--out", tmp_path / "d")
    with pytest.raises(sepda.InputError, match="A forecast needs a fit to visits"):
        sepda_command("forecast", home / "fit", home / "odd.nii.gz", "--times", 0, "--at", 1, "--out", tmp_path / "e")


@pytest.mark.parametrize(
    ("name", "image", "fits"),
    [
        ("sub-7", "bids/sub-07/anat/T1.nii", True),
        ("sub-7", "sub-17.nii", False),
        ("OAS2_0001_MR1", "axial/OAS2_0001_MR1_axl.nii.gz", True),
        ("OAS2_0001_MR1", "axial/OAS2_0001_MR10_axl.nii.gz", False),
        ("C:\\data\\Zoë.nii.gz", unicodedata.normalize("NFD", "data/zoë.nii.gz"), True),
        ("a/T1.nii", "b/T1.nii", False),
        ("", "T1.nii", False),
    ],
)
def test_names_fit_by_whole_words(name, image, fits):
    assert candidates([image], {0: name}, Path("tables")) == [[0] * fits]


def table(tmp_path, text, images=("a.nii", "b.nii", "c.nii")):
    (tmp_path / "table.csv").write_text(text.replace("/", "\n"))
    return SubjectTable.read(tmp_path / "table.csv").matched(images)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,age/a,1/b,2", "no row names c.nii"),
        ("file,age/a,1/b,2/c,3/c,4", "the lines 4, 5 all fit c.nii"),
        ("file,age/a,1/b,NA/c,3", "line 3: age is missing"),
        ("file,age/a,1/b,90+/c,3", "line 3: age is '90\\+'"),
        ("file,sex/a,F/b,M/c,F", "has no column age"),
    ],
)
def test_faults_in_the_table_are_named(tmp_path, text, message):
    with pytest.raises(sepda.InputError, match=message):
        table(tmp_path, text).covariates(["age"])


def test_categories_ignore_case_and_rows_without_a_scan(tmp_path):
    assert table(tmp_path, "file,sex/c,f/b,F/a,F/d,").covariates(["Sex"]) == {"Sex": ["F", "F", "F"]}


@pytest.mark.parametrize(
    ("heading", "cells", "column", "last", "yearly"),
    [
        ("time (months)", (0, 6, 18), None, 1.5, True),
        ("scan date", ("2020-01-31", "2020-07-31", "2022-01-31"), None, 2.0, True),
        ("times", (0, 3, 7), None, 7, False),
        ("MR Delay", (0, 3, 7), "MR Delay", 7, False),
    ],
)
def test_the_times_of_visits(tmp_path, heading, cells, column, last, yearly):
    text = "file,subject,{}/a,P,{}/b,p,{}/c,P,{}".format(heading, *cells)
    people, times, in_years = table(tmp_path, text).visits(column)
    assert people == ["P"] * 3 and times[-1] == pytest.approx(last, abs=0.01) and in_years == yearly


def test_repeated_people_are_never_taken_as_independent(tmp_path):
    with pytest.raises(sepda.InputError, match=r"several rows for P.*--times"):
        table(tmp_path, "file,ID/a,P/b,P/c,Q").visits(None)


def test_a_layout_takes_a_table_of_visits(home, tmp_path):
    lines = [f"{home}/scans/sub-{i:02}_T1w.nii.gz,p{i // 3},{(2, 0, 1)[i % 3]}" for i in range(9)]
    (tmp_path / "visits.csv").write_text("\n".join(["file,subject,years", *lines]))
    (tmp_path / "noise.json").write_text(json.dumps({"model": {"registration_model": {"noise": NOISE}}}))
    given = (
        "estimate",
        "--table",
        tmp_path / "visits.csv",
        "--noise",
        tmp_path / "noise.json",
        "--out",
        tmp_path / "fit",
    )
    with pytest.raises(sepda.InputError, match="--labels needs subjects that are registered to one template"):
        sepda_command(*given, "--labels", home / "labels/sub-00.nii.gz")
    sepda_command(*given)
    assert [row["image"][:6] for row in rows(tmp_path / "fit/subjects.csv")] == [
        f"sub-0{i}" for i in (0, 2, 3, 5, 6, 8)
    ]
