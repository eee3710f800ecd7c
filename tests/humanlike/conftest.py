import pytest


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """A run without `out` is kept under the working folder."""
    monkeypatch.chdir(tmp_path)
