import csv
import io
import zipfile
from datetime import datetime

import openpyxl
import pytest

from steelyard import SteelyardError
from steelyard.core import read_table, table_formats
from steelyard.core.tables import read_sheets, to_csv

TEXTS = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "'=a", "''-3", "'tis", 'a,"b";c', "a\rb\nc", " a"]


def test_written_text_is_no_formula_and_reads_back(tmp_path):
    rows = [["text", "n"], *([text, -1.5] for text in TEXTS)]
    (tmp_path / "t.csv").write_bytes(to_csv(rows).encode())
    with (tmp_path / "t.csv").open(newline="") as file:
        assert not any(text.lstrip()[0] in "=+-@" for text, _ in csv.reader(file))
    rows = read_table(tmp_path / "t.csv", {"text": ()}).rows
    assert [(row.get("text"), row.get("n")) for row in rows] == [(text, "-1.5") for text in TEXTS]
    (sheet,), _ = read_sheets(tmp_path / "t.csv")
    assert [cells[0] for _, cells in sheet.lines[1:]] == TEXTS


def test_numbers_stay_numbers():
    assert to_csv([[-3, "-2.5", 0.1, None, float("nan")]]) == "-3,-2.5,0.1,,\n"


@pytest.fixture
def book(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this survey"])
    hidden = book.create_sheet("Old")
    hidden.append(["name", "answer"])
    hidden.sheet_state = "hidden"
    sheet = book.create_sheet("Answers")
    answers = [7.0, 0.07, datetime(2024, 5, 13), "=B4*2", None]
    for row in [["Title"], [], ["Name", "Answer"], *(["Al", answer] for answer in answers)]:
        sheet.append(row)
    sheet["B5"].number_format = "0%"
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_a_workbook_reads_as_its_csv_export_would(book):
    table = read_table(book, {"name": (), "answer": ()})
    assert [row.get("answer") for row in table.rows] == ["7", "7%", "2024-05-13", "=B4*2", None]
    assert table.rows[0].where.endswith("sheet 'Answers', row 4")
    assert "and not 'Sheet'" in table.notes[0]


def test_of_two_sheets_with_the_header_neither_is_read_until_one_is_hidden(book):
    both = openpyxl.load_workbook(book)
    both.create_sheet("Blank form", 0).append(["name", "answer"])
    for row in [["name", "answer"], ["Bo", 8]]:
        (both["Final"] if "Final" in both else both.create_sheet("Final")).append(row)
    both.save(book)
    with pytest.raises(SteelyardError, match=r"2 sheets .*: 'Answers', 'Final'\. .* hide"):
        read_table(book, {"answer": ()})
    both["Answers"].sheet_state = "hidden"
    both.save(book)
    assert [row.get("answer") for row in read_table(book, {"answer": ()}).rows] == ["8"]


def test_a_computed_formula_gives_its_value(book):
    copy = io.BytesIO()
    with zipfile.ZipFile(book) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</f>", b"</f><v>14</v>"))
    book.write_bytes(copy.getvalue())
    assert read_table(book, {"answer": ()}).rows[3].get("answer") == "14"


def test_bad_workbooks(book, monkeypatch):
    with pytest.raises(SteelyardError, match="no column 'age'"):
        read_table(book, {"name": (), "age": ()})
    monkeypatch.setattr(table_formats, "MAX_UNPACKED_MB", 0)
    with pytest.raises(SteelyardError, match="unpacks to more"):
        read_table(book, {"name": ()})
    book.write_bytes(book.read_bytes()[:-100])
    with pytest.raises(SteelyardError, match="damaged"):
        read_table(book, {"name": ()})
