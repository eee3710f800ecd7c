import pytest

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
