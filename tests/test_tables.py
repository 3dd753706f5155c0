"""Tables and point files, as people, spreadsheets and 3D Slicer save them."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mermaid_sepda as sepda
from mermaid_sepda.cli.landmarks import read_landmarks
from mermaid_sepda.cli.visits import read_pairs
from mermaid_sepda.plugin.image_io import Geometry
from mermaid_sepda.report.cells import Ambiguous, as_dates, as_number
from mermaid_sepda.report.reading_tables import read_table, read_text

SLICE = Geometry((1, 21, 31), np.array([10.0, -5, 3]), np.eye(3)[:, ::-1] * [5, 2, 1.5])
VOLUME = Geometry((20, 30, 40), np.array([-20.0, -15, -10]), np.eye(3)[:, ::-1])
DATED = "baseline,followup,baseline date,follow-up date\n"


@pytest.fixture
def table(tmp_path):
    def save(text, encoding="utf-8"):
        for name in ("a.nii", "é.nii", "c.nii"):
            (tmp_path / name).touch()
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "baseline,followup,years\na.nii,é.nii,1.5\na.nii,c.nii,2",
        "\ufeffBaseline;Follow-up;Years\r\na.nii;é.nii;1,5\r\n;;\r\na.nii;c.nii;2\r\n",
        "Knee study\n\nid\tmonths\tfollow_up\tbaseline\n1\t18\té.nii\ta.nii\n2\t24\t.\\c.nii\ta.nii\n",
        'baseline, followup, years,\na.nii , é.nii, "1,5",\n# second visit\na.nii,c.nii,2,\nTotal,,3.5',
        "```csv\nbaseline,followup,years\na.nii,e\u0301.nii,1.5\na.nii,c.nii,2\n```",
    ],
)
def test_pairs_as_people_save_them(table, text):
    visits = read_pairs(table(text))
    assert [file.name for file in visits.baselines + visits.followups] == ["a.nii", "a.nii", "é.nii", "c.nii"]
    assert visits.years == pytest.approx([1.5, 2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("baseline,followup,years\na.nii,c.nii,1,5", "line 2: more cells"),
        ('baseline,followup,days\na.nii,c.nii,"1,234"', "line 2: days is '1,234'"),
        ("baseline,followup,years\na.nii,c.nii,", "line 2: years is missing"),
        ("baseline,followup,years\na.nii,c.nii,-1", "line 2: -1 years"),
        ("baseline,followup,years\na.nii,d.nii,1", "line 2: .*d.nii does not exist"),
        ("baseline,followup,years\na.nii,c.nii,1\na.nii,c.nii,1", "line 3: this pair repeats"),
        ("baseline,followup,interval\na.nii,c.nii,1", "one of years"),
        ("baseline,followup,age (years)\na.nii,c.nii,1", "one of years"),
        ("baseline;followup;days\na.nii;c.nii;1.096", "line 2: days is '1.096', which may mean 1096 or 1.096"),
        ("baseline;followup;days;v\na.nii;c.nii;457;0,5\na.nii;é.nii;1,096", "line 3: days is '1,096', which may"),
        ("baseline;followup;years\na.nii;c.nii;1,5\na.nii;é.nii;2.5", "line 3: years is '2.5', not a plain number"),
        (DATED + "a.nii,c.nii,01/02/2020,03/04/2021", "line 2: baselinedate is .*day or the month first"),
        (DATED + "a.nii,c.nii,13/02/2020,03/14/2021", "line 2: followupdate is .*another order"),
        (DATED + "a.nii,c.nii,2020,2021", "not a whole date"),
        (DATED + "a.nii,c.nii,2021-03-01,2020-03-01", "-365 days"),
    ],
)
def test_doubtful_pairs_are_named(table, text, cause):
    with pytest.raises(sepda.InputError, match=cause):
        read_pairs(table(text, "cp1252"))


@settings(max_examples=150)
@given(
    name=st.text("abcMOéüñßøÅçÉœ€_ 1", min_size=1, max_size=12),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_comes_back_from_any_encoding(tmp_path_factory, name, encoding, end):
    file, text = tmp_path_factory.getbasetemp() / "text.csv", f"baseline;followup;years\n{name}.nii;b.nii;1,5\n"
    file.write_bytes(text.replace("\n", end).encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize(
    ("header", "first", "second", "days"),
    [
        ("interval (years)", "1.096", "2", [1.096 * 365.25, 730.5]),  # 1096 years cannot be meant
        ("Interval [days]", "1.096", "457", [1096, 457]),
        ("days;volume", "1.096;0,5", "2.000;1", [1096, 2000]),
        ("days;volume", "1.096;0.5", "4;1", [1.096, 4]),
        ("days", "1.096,5", "1 200", [1096.5, 1200]),
        ("days", "1,096", "2,5", [1.096, 2.5]),
        ("age (years);TimeInWeeks", "71;2", "80;3", [14, 21]),
        ("date_baseline;date_followup", "2020-01-31;2021-01-31", "2020-02-01 09:00;2020-02-03 21:00", [366, 2.5]),
        ("Baseline date;Follow-up date", "01.02.2020;03.02.2020", "01.02.20;01.03.20", [2, 29]),
        ("baseline_date;followup_date", "1/2/2020;1/13/2020", "1/2/2020;2/2/2020", [11, 31]),
        ("baseline_date;followup_date", "1 Feb 2020;March 1, 2020", "20200201;20200203", [29, 2]),
    ],
)
def test_intervals_as_people_give_them(table, header, first, second, days):
    visits = read_pairs(table(f"Baseline file;Follow-up file;{header}\na.nii;é.nii;{first}\na.nii;c.nii;{second}"))
    assert np.multiply(visits.years, 365.25) == pytest.approx(days)


@given(number=st.decimals(-(10**7), 10**7, places=2), mark=st.sampled_from(".,"), grouped=st.booleans())
def test_numbers_are_read_in_either_notation(number, mark, grouped):
    text = format(number, ",f" if grouped else "f").translate(str.maketrans(".,", ",.") if mark == "," else {})
    assert as_number(text, mark) == float(number)


@given(days=st.lists(st.integers(0, 9000), min_size=1, max_size=4), form=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y"]))
def test_dates_are_right_or_refused(days, form):
    dates = {i: datetime(2000, 1, 1) + timedelta(day) for i, day in enumerate(days)}
    try:
        assert as_dates({i: day.strftime(form) for i, day in dates.items()}) == dates
    except Ambiguous:
        assert max(day.day for day in dates.values()) <= 12


def test_a_workbook_keeps_its_numbers_and_dates(table):
    path, book = table("").with_suffix(".xlsx"), openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet()
    for row in (["Knees"], [], ["baseline", "followup", "baseline date", "followup date"]):
        sheet.append([None, *row])
    sheet.append([None, "a.nii", "é.nii", date(2020, 1, 2), datetime(2020, 2, 1, 12)])
    book.save(path)
    assert read_pairs(path).years == pytest.approx([30.5 / 365.25])
    sheet["F3"], sheet["F4"] = "days", 1.096
    book.save(path)
    assert read_pairs(path).years == pytest.approx([1.096 / 365.25])
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(sepda.InputError, match="2 sheets"):
        read_pairs(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(sepda.InputError, match=r"table\.xlsx cannot be read"):
        read_pairs(path)


def test_a_real_table(data):
    table = read_table(data / "oasis2/oasis_longitudinal_demographic.csv", lambda names: "mriid" in names, "MRI ID")
    assert len(table.rows) == 373 and table.texts("mriid")[2] == "OAS2_0001_MR1"
    assert [table.numbers(name)[6] for name in ("mrdelay", "cdr", "nwbv", "asf")] == [1895, 0.5, 0.701, 1.034]
    assert np.isnan(table.numbers("ses", optional=True)[4])


def test_landmarks_in_voxels_and_in_the_world(table):
    assert read_landmarks(table("col,row\n4,2"), SLICE, SLICE).target.tolist() == [[2, 4]]
    points = read_landmarks(table("name,x,y,z,source_x,source_y\ntip,16,-1,3,10,-5"), SLICE, SLICE)
    assert points.names == ["tip"] and np.allclose(points.target, [[2, 4]]) and np.allclose(points.source, 0)
    assert read_landmarks(table("name,col,row\n#1,4,2"), SLICE, SLICE).names == ["#1"]
    with pytest.raises(sepda.InputError, match="one column named col"):
        read_landmarks(table("x,y,row\n16,-1,2"), SLICE, SLICE)
    with pytest.raises(sepda.InputError, match=r"line 2: .*outside the image.*LPS"):
        read_landmarks(table("x,y\n-16,1"), SLICE, SLICE)


def fiducials(frame, point):
    header = ["# Markups fiducial file version = 4.11", *[f"# CoordinateSystem = {frame}"] * (frame is not None)]
    columns = "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
    return "\r\n".join([*header, columns, f'1,{point},0,0,0,1,1,1,0,"tip, left",,,2,0', ""])


def markups(position, **entries):
    points = [{"label": "tip, left", "position": position}, {"position": "", "positionStatus": "undefined"}]
    return json.dumps({"@schema": "", "markups": [{"type": "Fiducial", "controlPoints": points, **entries}]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("p.fcsv", fiducials(frame, "8,12,3")) for frame in ("RAS", 0, None)),
        *(("p.fcsv", fiducials(frame, "-8,-12,3")) for frame in ("LPS", 1)),
        ("p.mrk.json", markups([-8, -12, 3])),
        ("p.mrk.json", markups([8, 12, 3], coordinateSystem="RAS")),
        ("p.mrk.json", markups([-8e3, -12e3, 3e3], coordinateUnits=["um", "UCUM", "micrometer"])),
        ("p.csv", 'label,r,a,s,defined\n"tip, left",8,12,3,1'),
        ("p.csv", 'label,l,p,s,defined\n"tip, left",-8,-12,3,1'),
        ("p.csv", "Name;X (mm);Y (mm);Z (mm)\ntip, left;-8,000;-12,000;3,000"),
    ],
)
def test_points_are_in_the_frame_that_their_file_declares(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    points = read_landmarks(tmp_path / name, VOLUME, VOLUME)
    assert points.names == ["tip, left"] and VOLUME.to_world(points.target)[0] == pytest.approx([-8, -12, 3])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.fcsv", fiducials("IJK", "1,2,3"), "coordinate system IJK"),
        ("p.fcsv", fiducials("RAS", "80,2,3"), "point tip, left lies outside"),
        ("p.mrk.json", markups([1, 2]), "controlPoints.0.position"),
        ("p.mrk.json", '{"markups": []}', "no points"),
    ],
)
def test_faults_in_point_files_are_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(sepda.InputError, match=f"{name}.*{cause}"):
        read_landmarks(tmp_path / name, VOLUME, VOLUME)
