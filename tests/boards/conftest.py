import pytest

from steelyard.core.board import Workplace
from tests.support import boards


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two tiny models of one shape, in folders named first and second."""
    folder = tmp_path_factory.mktemp("models")
    return [boards.save_model(folder / n, seed=i) for i, n in enumerate(("first", "second"))]


@pytest.fixture
def workplace(tmp_path):
    return Workplace(boards.SEED, None, tmp_path / "scratch")
