"""Writing transcripts as files and frames."""

import pandas
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from steelyard.core import SteelyardError
from steelyard.core.tables import read_table
from steelyard.core.transcripts import Item, Transcripts, check_export, escape, unescape

AWKWARD = [
    *("two\nlines\r\nand\rmore", "nul \0 and \x1b[31m\x1a", "half \ud83d a pair", "\ufeffmarked"),
    *("=1+1", "-A", "-5", "'=quoted", " @padded ", '"quoted", yes', "007", "NA", "挪威 😀"),
    *(r"\u0000 as typed", r"\underline{x} \\u005c", "\\\0", "long " * 40_000, "a\u2028b\x85"),
]
COLUMNS = {"id": int, "reply": str, "options": list, "cut_off": bool}


def of(rows):
    return Transcripts("scripted", COLUMNS, 1, (Item("key", [row]) for row in rows))


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".JSONL"])
def test_any_reply_is_read_back_exactly(tmp_path, suffix):
    file = tmp_path / f"replies{suffix}"
    of({"id": n, "reply": text} for n, text in enumerate(AWKWARD)).write(file)
    rows = read_table(file, {"id": (), "reply": ()}).rows
    assert [unescape(row.cells["reply"]) for row in rows] == AWKWARD


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["\\", "u", "005c", "0000", "d83d", "\0", "\ud83d"])).map("".join))
@example("\\u005cu0000")
def test_escaping_can_be_undone(text):
    assert unescape(escape(text)) == text
    assert b"\0" not in escape(text).encode()


def test_ordinary_text_is_not_escaped():
    text = "\\frac{1}{2} \\underline{é} \\u00e9\t\r\n😀"
    assert escape(text) == text


def test_a_spreadsheet_finds_no_formula(tmp_path):
    of([{"reply": "=HYPERLINK(1)"}, {"reply": "- a list"}]).write(tmp_path / "replies.csv")
    assert list(pandas.read_csv(tmp_path / "replies.csv").reply) == ["'=HYPERLINK(1)", "'- a list"]


def test_the_frame_keeps_types_where_cells_are_empty():
    frame = of([{"id": 1, "options": ["é", "b"], "cut_off": True}, {"reply": "\ud83d"}]).to_frame()
    assert (str(frame.id.dtype), str(frame.cut_off.dtype)) == ("Int64", "boolean")
    assert (frame.options[0], frame.reply[1]) == ('["é", "b"]', "\\ud83d")


def test_an_interrupted_export_leaves_the_old_file(tmp_path):
    def rows():
        yield from [{"reply": "new"}] * 3000
        raise KeyboardInterrupt

    (tmp_path / "replies.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        of(rows()).write(tmp_path / "replies.csv")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "end the name"), ("b/a.csv", "no folder")]
)
def test_a_name_that_cannot_be_written(tmp_path, name, message):
    with pytest.raises(SteelyardError, match=message):
        check_export(tmp_path / name)
