import gc

import pytest
import transformers

from steelyard.core.board import Workplace
from tests.support import boards


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two tiny models of one shape, in folders named first and second."""
    folder = tmp_path_factory.mktemp("models")
    return [boards.save_model(folder / n, seed=i) for i, n in enumerate(("first", "second"))]


@pytest.fixture(scope="module", autouse=True)
def _quick_model_loading(models):
    """Every job loads its model anew, and most of that time goes to the tokenizer and to `gc`."""
    load, folders = transformers.AutoTokenizer.from_pretrained, set(map(str, models))

    def load_once(source, **options):
        return boards.gpt2_tokenizer() if str(source) in folders else load(source, **options)

    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", load_once)
        yield
    gc.unfreeze()


@pytest.fixture
def workplace(tmp_path):
    return Workplace(boards.SEED, None, tmp_path / "scratch")
