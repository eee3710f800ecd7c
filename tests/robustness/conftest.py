import pytest
from huggingface_hub import constants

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
