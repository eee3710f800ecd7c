"""Whatever is done to a circuit file or a submission, it is sound or it gets a message."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard import SteelyardError
from steelyard.circuits import Graph, load_circuit, verify_submission
from tests.support.damage import NAMES, quickly, spoil
from tests.support.submissions import GPT2, scores, write

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")


def outcome(read, path):
    try:
        return read(path)
    except SteelyardError as error:
        return str(error)


@pytest.mark.parametrize("level", ["edge", "node", "neuron"])
@pytest.mark.parametrize("name", ["circuit.json", "circuit.pt"])
@quickly
@given(data=st.data())
def test_a_damaged_circuit_is_finite_or_refused_by_name(name, level, data):
    with TemporaryDirectory() as scratch:
        file = write(Path(scratch, name), scores(Graph(1, 2, 4), level))
        spoil(data, file)
        read = outcome(load_circuit, file)
    if isinstance(read, str):
        assert str(file) in read
    else:
        assert read.scores.shape == read.graph.shape
        assert read.scores.isfinite().all()


@quickly
@given(data=st.data(), before=NAMES | st.just(""), after=NAMES | st.just(""), harm=st.booleans())
def test_a_submission_has_a_cell_or_a_problem(data, before, after, harm):
    with TemporaryDirectory() as scratch:
        file = write(Path(scratch, f"{before}ioi_gpt2{after}", "a.pt"), scores(GPT2))
        if harm:
            spoil(data, file)
        read = outcome(lambda folder: verify_submission(folder, progress=False), scratch)
    if isinstance(read, str):
        assert "not plain text" in read
    else:
        assert read.details["problems"] or len(read.details["submission"]["cells"]) == 1
