import hashlib

import pytest
from huggingface_hub import constants

from steelyard.core.downloads import WebFile
from steelyard.robustness.data import load_data
from tests.support import quiz


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty working folder, which gets the runs that name none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STEELYARD_RESPONSES", raising=False)
    return tmp_path


@pytest.fixture
def sums(workplace):
    """Writes `quiz.rows` to a file."""
    return lambda *counts, **options: quiz.write(
        workplace / "sums.jsonl", quiz.rows(*counts, **options)
    )


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The test's server, in the place of the Hugging Face hub and with an empty cache."""
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return server


@pytest.fixture
def read(tmp_path):
    """Reads CSV text or a list of rows, and gives each question's text, options and answer."""

    def read_(content, name="questions.csv"):
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        else:
            quiz.write(tmp_path / (name := "questions.jsonl"), content)
        (found,) = load_data(tmp_path / name).sets
        return [(q.text, q.options, q.gold) for q in found.questions]

    return read_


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
