"""The download and loading code, against a server on loopback."""

import hashlib
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from steelyard.core import DownloadError
from steelyard.core.downloads import WebFile
from steelyard.robustness import starter
from steelyard.robustness.data import QUESTIONS, TEMPLATES, load_data
from steelyard.robustness.variants import load_templates
from tests.support import quiz


@pytest.fixture
def pin(server, tmp_path, monkeypatch):
    """Pins content of our own under an official file's name."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def pin_(files, key, content, *, served):
        name = files[key].name
        file = WebFile(name, f"{server.url}/{name}", hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(files, key, file)
        if served:
            server.files[f"/{name}"] = content

    return pin_


@pytest.fixture
def wording():
    return json.dumps(starter.templates("math")).encode()


def test_the_hubs_files_are_asked_for_at_their_commits(hub):
    def publish(file, row):
        content = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), content)
        path = f"/datasets/{file.repo}/resolve/{file.commit}/{file.filename}"
        hub.files[path] = content.getvalue()

    # The letter is wrong, as in one official row.
    row = {"question_id": 7, "answer_index": 2, "answer": "A", "category": "law"}
    publish(QUESTIONS["mmlu_pro"]["test"], quiz.rows(1)[0] | row)
    for name, file in QUESTIONS["math"].items():
        publish(file, {"problem": "?", "solution": "\\boxed{4}", "level": "Level 2", "type": name})
    found = [one.questions for one in load_data(datasets="mmlu_pro,math").sets]
    assert [(len(q), q[0].id, q[0].gold) for q in found] == [(1, "7", "C"), (7, "algebra/0", "4")]


def test_agieval_comes_from_its_own_files(pin):
    files = QUESTIONS["agieval"]
    for name in list(files):
        row = {"passage": None, "question": name, "options": ["(A)x", "(B)y"], "label": "B"}
        pin(files, name, json.dumps(row | {"other": None}).encode(), served=True)
    (found,) = load_data(datasets="agieval").sets
    assert [(q.subject, q.text, q.options) for q in found.questions] == [
        (name, name, ("x", "y")) for name in files
    ]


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
