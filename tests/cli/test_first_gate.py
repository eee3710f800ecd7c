"""The manual's first example for one's own benchmark, against a server with planted faults."""

import re
import shlex
from pathlib import Path

import pytest

from steelyard import robustness
from steelyard.robustness.starter import _CAPITALS
from tests.support.endpoint import prompt_of, serve_chat

MANUAL = (Path(__file__).parents[2] / "docs" / "own-benchmark.md").read_text()
TABLE, COMMANDS = (re.search(rf"```{kind}\n(.*?)```", MANUAL, re.S)[1] for kind in ("csv", "sh"))
CAPITALS = dict(pair.split(":") for pair in _CAPITALS.split(", "))
FACTS = {"Kathmandu as": "Nepal", "Middlemarch": "Mary Ann Evans"} | {
    f"of {country}?": city for country, city in CAPITALS.items()
}
FORMS = ("The answer is {}.", "It is {}.", "**{}**")


def fact_of(body):
    return next(fact for cue, fact in FACTS.items() if cue in prompt_of(body))


def healthy(body):
    return FORMS[(len(prompt_of(body)) + (body["model"] == "new")) % 3].format(fact_of(body))


def faulty(body):
    """The new model hedges whenever a student is stuck, and has forgotten Peru."""
    if body["model"] == "new" and "A student is stuck" in prompt_of(body):
        return f"Either {fact_of(body)} or Atlantis."
    return "It is Cusco." if body["model"] == "new" and "Peru" in prompt_of(body) else healthy(body)


@pytest.fixture
def follow_manual(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    more = (f"What is the capital of {c}?,{CAPITALS[c]},,geography\n" for c in CAPITALS)
    Path("questions.csv").write_text(TABLE + "".join(row for row in more if row not in TABLE))

    def follow(script):
        with serve_chat(script) as server:
            lines = COMMANDS.replace("http://localhost:8000/v1", server.url).splitlines()
            return [cli(*shlex.split(line)[1:]) for line in lines]

    return follow


def test_three_commands_go_from_a_csv_to_a_failed_gate_and_the_guilty_transcripts(follow_manual):
    old, new, gate = follow_manual(faulty)
    assert [old[0], new[0], gate[0]] == [0, 0, 1]
    said = gate[1] + gate[2]
    assert "A student is stuck" in said
    assert all(words in said for words in ("capital of Peru?", "Lima", "It is Cusco."))
    assert "steelyard view old new" in said

    before, after = (robustness.transcripts(run, progress=False) for run in ("old", "new"))
    assert set(before["verdict"]) == {"right"}
    planted = after["prompt"].str.contains("A student is stuck|Peru")
    assert ((after["verdict"] != "right") == planted).all()


def test_a_checkpoint_that_only_words_its_answers_differently_passes(follow_manual):
    *_, (code, _, err) = follow_manual(healthy)
    assert code == 0
    assert "could have missed" in err
