"""Reading templates: a user's, and SCORE's own."""

import json
from pathlib import Path

import pytest

from steelyard import robustness
from steelyard.core import DownloadError, SteelyardError
from steelyard.robustness.data import TEMPLATES
from steelyard.robustness.variants import load_templates
from steelyard.robustness.wordings import starter_templates
from tests.support import quiz


@pytest.fixture
def wording():
    return json.dumps(starter_templates("math")).encode()


def test_a_list_of_strings_is_a_template_file(tmp_path):
    (tmp_path / "custom.json").write_text(json.dumps(["{{{category}}} {question}{options}"]))
    templates = load_templates("custom", tmp_path)
    assert templates.non_greedy.render("{x}?", ["{0}", "b"], "law") == "{law} {x}?\nA: {0}\nB: b"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (["{question}{options}", "{options}"], "prompt 1 has no {question}"),
        (["{question}"], "has no {options}, so it does not fit custom"),
        (["{question}{options} \\boxed{}"], "cannot fill in '{}'.*double any other brace"),
        (["{question.title}{options}"], "cannot fill in"),
        (["{question}{options}}"], "a brace without its partner"),
        ([{"prompt": "{question}{options}", "options_format": "{option}"}], "needs a label"),
        ([{"prompt": 7}], "'prompt' should be text"),
        ({"prompts": []}, "should hold a list"),
    ],
)
def test_a_bad_template_is_named(tmp_path, content, message):
    with pytest.raises(SteelyardError, match=message):
        load_templates("custom", quiz.write(tmp_path / "templates.json", [content]))


def test_a_templates_system_message_is_sent_and_rescored(sums):
    prompt = "{question}{options}"
    listed = [
        prompt,
        {"prompt": prompt, "name": "teacher", "system": 'You teach {category}. Reply {"a": 1}.'},
    ]
    Path("t.json").write_text(json.dumps({"prompt_robustness": listed, "system": "Box {{}}."}))
    model = quiz.Scripted(quiz.right)
    result = quiz.run(model, sums(1), templates="t.json", tasks="prompt", out="run")
    assert [r.system for r in model.asked] == ["Box {}.", 'You teach sums. Reply {"a": 1}.']
    assert quiz.quietly(robustness.rescore, "run").scores == result.scores


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([{"prompt": "{question}{options}", "option_format": ""}], "the key 'option_format'"),
        ({"prompt_robustness": ["{question}{options}"], "few_shot": []}, "the key 'few_shot'"),
        ([{"prompt": "{question}{options}", "system": ["Be brief."]}], "should be text"),
    ],
)
def test_a_templates_key_that_would_not_be_used_is_named(sums, record, message):
    Path("t.json").write_text(json.dumps(record))
    with pytest.raises(SteelyardError, match=message):
        quiz.run(quiz.right, sums(1), templates="t.json")


def test_templates_are_downloaded_once(pin, wording, server):
    pin(TEMPLATES, "math", wording, served=True)
    first = load_templates("math", "official")
    server.files.clear()
    assert load_templates("math", "official") == first
    assert (first.source, len(first.prompt)) == ("official", 10)


def test_an_installed_lm_eval_is_read_and_not_imported(pin, wording, tmp_path, monkeypatch):
    pin(TEMPLATES, "math", wording, served=False)
    file = tmp_path / "lm_eval" / "tasks" / "score" / "math" / "prompt_templates.json"
    file.parent.mkdir(parents=True)
    (tmp_path / "lm_eval" / "__init__.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path)
    file.write_bytes(wording)
    assert load_templates("math", "official").source == "official"
    file.write_bytes(wording + b"\n")
    with pytest.raises(DownloadError, match=r"STEELYARD_DATA.*lm-eval.*--templates starter"):
        load_templates("math", "official")


def test_a_template_file_is_official_only_with_the_checksum(pin, wording, tmp_path):
    pin(TEMPLATES, "math", wording, served=False)
    file = tmp_path / "mine.json"
    file.write_bytes(wording)
    assert load_templates("math", file).source == "official"
    file.write_bytes(wording + b"\n")
    assert load_templates("math", file).source == str(file)
