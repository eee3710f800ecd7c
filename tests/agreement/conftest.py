import pytest


@pytest.fixture
def data(shared, monkeypatch):
    """The folder of the real catalogs, which are then found without a network."""
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    return shared / "data" / "agreement"
