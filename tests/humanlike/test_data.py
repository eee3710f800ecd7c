"""Loading a user's stimuli and the official participants."""

import pytest

from steelyard.core import SteelyardError
from steelyard.humanlike.data import load_stimuli, official_people
from steelyard.humanlike.trials import OfficialFiles
from tests.support.humanlike import official_files, read_csv, table


def test_a_stimulus_is_never_asked_without_a_part_of_it(tmp_path):
    def load(column, text, prompt="Ann ate some. All?"):
        rows = (1, prompt, "Yes|No", text), ("Total", 1, "", "")
        file = table(tmp_path / "stimuli.csv", f"Question_ID,Prompt,Options,{column}", *rows)
        (trial,) = load_stimuli(file, None, "corrected").trials
        return trial.messages(chat=True)

    assert load("System message", "Be brief.") == ("Ann ate some. All?", "Be brief.")
    for column, text in [("Sentence", "Ann ate some."), ("Context", "neutral"), ("Source", "Us.")]:
        assert load(column, text) == ("Ann ate some. All?", None)
    for column, *cells in [
        ("Context", "There were ten plums."),
        ("Instructions", "Say yes or no."),
        ("Option 3", "Maybe"),
        ("fruit", "plums", "Ann ate some {fruit}. All?"),
    ]:
        with pytest.raises(SteelyardError, match=f"line 2: {column!r} would not be read"):
            load(column, *cells)


@pytest.mark.parametrize(
    "header",
    [
        "ID,Question,Item,Condition,Factor 2,Answer,Exp,Category,Stimuli 1,Stimuli 2",
        "participant,cell_name,item,factor1,factor2,response,task,label,stimulus,extra",
    ],
)
def test_the_official_participants_are_read_under_any_header(tmp_path, header):
    folder = official_files(tmp_path / "official")
    known = official_people(OfficialFiles(folder), "corrected")
    rows = [list(row.values())[::-1] for row in read_csv(folder / "human_data.csv")]
    table(folder / "human_data.csv", ",".join(header.split(",")[::-1]), *rows)
    found = official_people(OfficialFiles(folder), "corrected")
    assert (found.cells, found.by_participant) == (known.cells, known.by_participant)
    assert len(found.cells) == 40
    table(folder / "human_data.csv", "Item,Coding", (1, "Round"))
    with pytest.raises(SteelyardError, match=r"No column .* holds ids such as 126_E6"):
        official_people(OfficialFiles(folder), "corrected")
