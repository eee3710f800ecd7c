import huggingface_hub
import pytest

from steelyard.core import downloads
from tests.support import talkers, tiny


@pytest.fixture(autouse=True)
def _no_cached_data(monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "_web_cache", lambda: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny random model with a chat template, and room for a question at a token a letter."""
    folder = tmp_path_factory.mktemp("models") / "talker"
    tiny.build("llama", max_position_embeddings=2048).save_pretrained(folder)
    talkers.tokenizer().save_pretrained(folder)
    return folder
