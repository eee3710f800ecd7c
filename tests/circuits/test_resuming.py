"""A run that is stopped keeps what it finished, and ends as if it had not been."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import steelyard
from steelyard.circuits import discover, evaluate, train_ablation
from steelyard.core import hashing, units
from steelyard.models.decoder import Decoder
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")  # no task is done

PAIRS = tiny.pairs()


def evaluation(model):
    circuit = discover(model, PAIRS, "random")
    result = evaluate(model, PAIRS, circuit, batch_size=1, ablation="mean")
    return torch.tensor(result.details["per_example"]["cmd"])


JOBS = {
    "attribution": lambda model: discover(model, PAIRS, batch_size=1).scores,
    "exact": lambda model: discover(model, PAIRS[:4], "exact").scores,
    "mask": lambda model: discover(model, PAIRS, "mask", steps=30).scores,
    "ugs": lambda model: discover(model, PAIRS, "ugs", steps=12).scores,
    "optimal": lambda model: train_ablation(model, PAIRS, steps=3).vectors,
    "evaluation": evaluation,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEELYARD_CHECKPOINTS", str(tmp_path / "checkpoints"))
    return tmp_path / "checkpoints"


@contextmanager
def counting(stop_at=None):
    """Counts the times that logits are read, and presses Ctrl-C at one of them."""
    calls = []

    def counted(method):
        def call(*arguments):
            calls.append(None)
            if stop_at is not None and len(calls) >= stop_at:
                raise KeyboardInterrupt
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("logits", "logits_of"):
            patch.setattr(Decoder, name, counted(getattr(Decoder, name)))
        yield calls


def stop_late(job, model):
    """What the whole job gives, and how many calls it takes, after a stop at three quarters."""
    with counting() as whole:
        wanted = job(model)
    with pytest.raises(KeyboardInterrupt), counting(stop_at=len(whole) * 3 // 4):
        job(model)
    return wanted, len(whole)


@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_run_carries_on(llama, folder, name):
    wanted, n_calls = stop_late(JOBS[name], llama)
    with counting() as rest:
        found = JOBS[name](llama)
    assert len(rest) < 0.6 * n_calls
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)
    assert not list(folder.iterdir())


def test_other_weights_under_the_same_name_start_again(llama):
    _, n_calls = stop_late(JOBS["attribution"], llama)
    other = steelyard.load_model(llama.name, device="cpu")
    other.module.model.layers[1].mlp.up_proj.weight.data.mul_(2)
    with counting() as calls:
        JOBS["attribution"](other)
    assert len(calls) == n_calls


def test_other_pairs_start_again(llama):
    _, n_calls = stop_late(JOBS["attribution"], llama)
    with counting() as calls:
        discover(llama, [replace(PAIRS[0], correct=0), *PAIRS[1:]], batch_size=1)
    assert len(calls) == n_calls


def test_a_damaged_checkpoint_starts_again(llama, folder):
    wanted, _ = stop_late(JOBS["attribution"], llama)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-40])
    assert torch.equal(JOBS["attribution"](llama), wanted)


def test_a_run_goes_on_where_nothing_can_be_kept(llama, folder, monkeypatch, capsys):
    wanted = JOBS["attribution"](llama)
    folder.write_text("a file, where the folder should be")
    monkeypatch.setattr(units, "SAVE_EVERY_SECONDS", 0)
    assert torch.equal(JOBS["attribution"](llama), wanted)
    assert capsys.readouterr().err.count("cannot be resumed") == 1


def test_an_edited_source_starts_again(llama, monkeypatch, tmp_path):
    (source := tmp_path / "steelyard" / "core").mkdir(parents=True)
    (source / "version.py").write_text("")
    monkeypatch.setattr(hashing, "__file__", str(source / "version.py"))
    monkeypatch.setattr(units, "code_hash", hashing.code_hash.__wrapped__)
    _, n_calls = stop_late(JOBS["attribution"], llama)
    (source.parent / "edited.py").write_text("STEPS = 6")
    with counting() as calls:
        JOBS["attribution"](llama)
    assert len(calls) == n_calls
