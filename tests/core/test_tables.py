import json

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from steelyard import SteelyardError
from steelyard.core import read_table, tables

COLUMNS = {"name": (), "home_town": ("city",)}
RECORDS = [{"name": "Zoë", "home_town": "Ghent, BE"}, {"name": 'Al "B"', "home_town": "Oslo"}]
CSV = 'name,home_town\nZoë,"Ghent, BE"\n"Al ""B""",Oslo\n'
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, COLUMNS)

    return read


def records(table):
    return [{name: row.get(name) for name in COLUMNS} for row in table.rows]


FORMS = {
    "plain": CSV,
    "semicolons": 'name;home_town\nZoë;Ghent, BE\n"Al ""B""";Oslo',
    "tabs": 'name\thome_town\nZoë\tGhent, BE\nAl "B"\tOslo\n',
    "pipes": 'name|home_town\nZoë|Ghent, BE\nAl "B"|Oslo\n',
    "windows line ends": CSV.replace("\n", "\r\n"),
    "old mac line ends": CSV.replace("\n", "\r"),
    "header case": CSV.replace("name,home_town", " NAME ,Home Town"),
    "title rows": 'sep=,\nMy "best, table;\n,\n\n' + CSV,
    "title in brackets": "[draft] people\n" + CSV,
    "blank rows": CSV.replace("\n", "\n\n,\n  \n"),
    "spaces after commas": 'name, home_town\nZoë, "Ghent, BE"\n"Al ""B""", Oslo\n',
    "index and empty columns": ',name,home_town,,\n0,Zoë,"Ghent, BE",,\n1,"Al ""B""",Oslo,,\n',
    "joined files": CSV.replace('"Al', '\ufeffname,home_town\n"Al'),
    **{
        name: CSV.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "json lines": "\r\n\r\n".join(LINES),
    "json lines in capitals": "\n".join(LINES).replace("home_town", "Home-Town"),
    "markdown fence": f"```csv\n{CSV}```\n",
    "joined in another order": 'name,home_town\nZoë,"Ghent, BE"\nHOME_TOWN,NAME\nOslo,"Al ""B"""',
    "a separator after each row": 'name,home_town\nZoë,"Ghent, BE",\n"Al ""B""",Oslo,',
    "json array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it(read, form):
    table = read(FORMS[form])
    assert (records(table), table.notes) == (RECORDS, [])


def test_a_guessed_encoding_is_reported(read):
    table = read(CSV.encode("cp1252"))
    assert records(table) == RECORDS
    assert "Windows-1252" in table.notes[0]


def test_parquet(read, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    data = (tmp_path / "t.parquet").read_bytes()
    assert records(read(data)) == RECORDS
    with pytest.raises(SteelyardError, match="not a whole Parquet file"):
        read(data[:-20])


def test_a_row_knows_its_line(read):
    rows = read('Title\nname,city\n\n"two\nlines",a\nb,c\n').rows
    assert [row.where.split(", ")[-1] for row in rows] == ["line 4", "line 6"]
    with pytest.raises(SteelyardError, match="line 3: 'home_town' is missing"):
        read(f'{LINES[0]}\n\n{{"name": "x"}}').rows[1].text("home_town")


@pytest.mark.parametrize(
    "content",
    [
        '{"name": 1, "city": 2, "Meta": {"Age": "7"}}',
        "name,city,meta.age\n1,2,7",
        'name,city,meta\n1,2,"{""age"": ""7""}"',
        "name,city,meta\n1,2,{'age': '7'}",
    ],
)
def test_nested_fields(read, content):
    assert read(content).rows[0].get("meta.age") == "7"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        ("name,city\n", "has no rows"),
        ("[]", "has no rows"),
        ("Title\nname;town\na;b", "no column 'home_town'.*found 'name, town'"),
        ('{"name": "a"}', "no column 'home_town'"),
        ("name,city,Name\na,b,c", "line 1: the column 'Name' appears twice"),
        ("name,city\na,b\nc,Ghent, BE", "line 3: there are more cells"),
        ('name,city\na,"b\nc,d\n', "line 2: .*quotation marks"),
        (f"{LINES[0]}\n{LINES[1][:-1]}\n{LINES[0]}", "line 2: not valid JSON"),
        (f"{LINES[0]}\n7", "line 2: expected a JSON object"),
        ("name,city,note\nc,Ghent, BE,\na,b,", "line 2: there are more cells"),
        ('name, city\n"Al" B, c', "line 2: .*quotation marks"),
        (b"PK\x03\x04...", "workbook"),
        (bytes(range(256)) * 3 + b"\0\0\0", "not text"),
        (b"name,city\nAda\0,Ghent\nBob,Oslo\n", "not text"),
    ],
)
def test_bad_files_get_their_cause(read, content, message):
    with pytest.raises(SteelyardError, match=message):
        read(content)


def test_limits(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 1)
    with pytest.raises(SteelyardError, match="limit of 1 rows"):
        read(CSV)
    monkeypatch.setattr(tables, "MAX_MB", 1)
    with pytest.raises(SteelyardError, match="limit of 1 MB"):
        read(CSV + " " * 2**20)


@pytest.mark.parametrize("index", [None, "name", ["name", "home_town"]])
def test_a_frame_is_read_as_its_csv_is(tmp_path, index):
    frame = pd.DataFrame([*RECORDS, {"name": "two\r\nlines"}], index=[7, 3, 5])
    frame["n"] = [1.5, None, 2]
    frame = frame if index is None else frame.set_index(index)
    path = tmp_path / "frame.csv"
    frame.to_csv(path, index=index is not None)
    table = read_table(frame, COLUMNS)
    assert [row.cells for row in table.rows] == [
        row.cells for row in read_table(path, COLUMNS).rows
    ]
    assert (records(table)[:2], table.notes) == (RECORDS, [])
    assert table.rows[1].where == "DataFrame, line 3"
    assert tables.read_sheets(frame)[0][0].lines == tables.read_sheets(path)[0][0].lines


def test_a_frames_labels_and_arrays_are_kept():
    (sheet,), _ = tables.read_sheets(pd.DataFrame({"a;b": [1, 2]}, index=["gpt2", "opt"]))
    assert [cells for _, cells in sheet.lines] == [("", "a;b"), ("gpt2", "1"), ("opt", "2")]
    frame = pd.DataFrame([RECORDS[0] | {"meta": {"labels": np.array(["A", "B"])}}])
    assert read_table(frame, COLUMNS).rows[0].get("meta.labels") == ["A", "B"]
    with pytest.raises(SteelyardError, match="DataFrame has no rows"):
        read_table(frame[:0], COLUMNS)


@pytest.mark.parametrize("name", ["Жук", "│", "🥇 Llama", "\x1b[1mA\x1b[0m", "charset=cp1252 é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_odd_characters_do_not_change_the_encoding(read, name, encoding):
    table = read(f"name,city\n{name},{name}\n{name},1\n".encode(encoding))
    assert (table.rows[0].get("name"), table.notes) == (name, [])
