"""The batch runner that both of MIB's tracks use."""

import threading

import pytest
import torch

from steelyard import SteelyardError, load_model
from steelyard.models.batching import BatchRunner, side_by_side
from tests.support import tiny

ITEMS = list(range(12))


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.setenv("STEELYARD_CHECKPOINTS", str(tmp_path))
    return tmp_path


def in_order(runner):
    return runner.consecutive(lambda item: 1, budget=1000)


def resumable(model, key, method="sum", *, stop_at=None, weights=()):
    """Return a run's result, and the items that it worked on."""
    seen = []

    def work(batch, report):
        if stop_at in batch:
            raise KeyboardInterrupt
        seen.extend(batch)
        return torch.tensor(batch).sum() if method == "sum" else torch.tensor(batch)

    with BatchRunner(model, 4, progress=False) as runner, runner.checkpointed(key, weights):
        return getattr(runner, method)("", ITEMS, work, in_order(runner)).tolist(), seen


def test_batches_fill_the_budget_unless_a_size_is_given(llama):
    def sizes(batch_size):
        split = BatchRunner(llama, batch_size).consecutive(lambda item: item, budget=10)
        return list(map(len, split([3, 3, 4, 1, 20, 5])))

    assert sizes(None) == [3, 1, 1, 1]
    assert sizes(4) == [4, 2]
    with pytest.raises(SteelyardError, match="batch size must be at least 1"):
        sizes(0)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_batch_that_runs_out_of_memory_is_halved(llama, parallel):
    def run(most):
        def work(batch, report):
            if len(batch) > most:
                raise torch.OutOfMemoryError
            return torch.tensor([[len(batch), item] for item in batch])

        runner = BatchRunner(llama, 12, parallel=parallel)
        return runner.stack("", ITEMS, work, lambda items: [items[::-1]])

    assert run(most=4).tolist() == [[3, item] for item in ITEMS]
    with pytest.raises(SteelyardError, match="Not even one pair"):
        run(most=0)


def test_an_optimiser_step_keeps_all_its_items_when_memory_runs_out(llama):
    weight, attempts = torch.zeros((), requires_grad=True), []

    def work(batch):
        attempts.append(len(batch))
        (weight * sum(batch)).backward()  # part of a gradient is there before memory runs out
        if len(batch) > 3 and 11 in batch:
            raise torch.OutOfMemoryError
        return len(batch)

    def reset():
        weight.grad = None

    runner = BatchRunner(llama, 6)
    assert runner.accumulate(ITEMS, work, in_order(runner), reset) == [3, 3, 3, 3]
    assert weight.grad == sum(ITEMS)
    attempts.clear()
    runner.accumulate(ITEMS, work, in_order(runner), reset)
    assert attempts == [3, 3, 3, 3]


@pytest.mark.parametrize(("method", "whole"), [("sum", sum(ITEMS)), ("stack", ITEMS)])
def test_a_stopped_run_resumes_and_then_leaves_nothing(llama, checkpoints, method, whole):
    with pytest.raises(KeyboardInterrupt):
        resumable(llama, "work", method, stop_at=9)
    assert resumable(llama, "work", method) == (whole, ITEMS[8:])
    assert not list(checkpoints.glob("*.npz"))


def test_other_work_or_other_weights_never_resume():
    model, extra = load_model(tiny.build("llama")), [torch.ones(2)]
    with pytest.raises(KeyboardInterrupt):
        resumable(model, "work", stop_at=9, weights=extra)
    assert resumable(model, "other work", weights=extra)[1] == ITEMS
    assert resumable(model, None, weights=extra)[1] == ITEMS
    assert resumable(model, "work", weights=[torch.zeros(2)])[1] == ITEMS
    with pytest.raises(KeyboardInterrupt):
        resumable(model, "work", stop_at=9)
    model.module.model.norm.weight.data[0] += 1
    assert resumable(model, "work")[1] == ITEMS


def test_work_runs_without_the_callers_inference_mode(llama):
    with torch.inference_mode(), BatchRunner(llama, progress=False) as runner:
        assert not torch.is_inference_mode_enabled()
        found = runner.map("", ITEMS, lambda *_: torch.is_grad_enabled(), in_order(runner))
        assert list(found) == [(range(12), True)]


def test_a_failure_stops_the_other_worker_and_restores_the_threads():
    threads, both_running, stopped = torch.get_num_threads(), threading.Barrier(2), []

    def work(item, poll):
        both_running.wait(timeout=30)
        if item == 0:
            raise KeyError(item)
        try:
            for _ in range(3000):
                poll()
                threading.Event().wait(0.01)
        except BaseException:
            stopped.append(item)
            raise

    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyError):
            list(side_by_side(work, [0, 1], workers=2))
        assert stopped == [1]
        assert list(side_by_side(lambda *_: torch.get_num_threads(), range(3), 2)) == [1, 1, 1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_a_real_failure_to_allocate_halves_the_batch_and_other_errors_pass(llama):
    def run(work):
        return BatchRunner(llama, progress=False).sum("", ITEMS, work, lambda items: [items])

    assert run(lambda batch, _: torch.ones(2**55 if len(batch) > 3 else len(batch)).sum()) == 12
    with pytest.raises(RuntimeError, match="must match the size"):
        run(lambda batch, _: torch.ones(len(batch)) + torch.ones(5))


def test_a_step_of_one_item_is_tried_again_after_the_reset_but_only_once(llama):
    cache = ["in the way"]

    def work(batch):
        if cache:
            raise torch.OutOfMemoryError
        return batch

    runner = BatchRunner(llama, 1)
    with pytest.raises(SteelyardError, match="Not even one pair"):
        runner.accumulate([7], work, in_order(runner), lambda: None)
    assert runner.accumulate([7], work, in_order(runner), cache.clear) == [[7]]
