import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor, resident
from steelyard.core.units import Output, Store, Unit, run_unit, run_units


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "units")


def squares(numbers, calls):
    def square(n):
        calls.append(n)
        return Output({"square": n * n}, {"digits.txt": str(n).encode() * 100})

    return [Unit(f"square {n}", {"n": n}, partial(square, n)) for n in numbers]


def run(units, store):
    with LocalExecutor() as executor:
        return sorted(run_units(units, store, executor), key=lambda outcome: outcome.index)


def test_only_new_units_run(store, capsys):
    calls = []
    run(squares([2, 3], calls), store)
    outcomes = run(squares([4, 3, 2], calls), store)
    assert calls == [2, 3, 4]
    assert [outcome.value["square"] for outcome in outcomes] == [16, 9, 4]
    assert outcomes[1].files["digits.txt"].read_bytes() == b"3" * 100
    assert "square 3: already done\nsquare 2: already done\nsquare 4 (1 of 1)" in (
        capsys.readouterr().err
    )


def test_an_interruption_keeps_what_was_finished(store):
    def interrupt():
        raise KeyboardInterrupt

    calls = []
    with pytest.raises(KeyboardInterrupt):
        run([*squares([2], calls), Unit("stop", {}, interrupt), *squares([3], calls)], store)
    run(squares([2, 3], calls), store)
    assert calls == [2, 3]


def test_a_changed_input_is_never_served_stale(store, tmp_path):
    path = tmp_path / "input"
    read = Unit("read", {}, lambda: Output(path.read_text()), [path])
    for text in ("one", "two"):
        path.write_text(text)
        assert run([read], store)[0].value == text

    path.write_text("before")
    racing = Unit("read", {}, lambda: Output(path.write_text("after") and "after"), [path])
    assert "changed during the run" in run([racing], store)[0].failure
    path.write_text("before")
    assert run([read], store)[0].value == "before"


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("json", lambda text: text[:40]),
        ("json", lambda text: text.replace('"square": 9', '"square": 8')),
        ("json", lambda text: "[]"),
        ("json", lambda text: "null"),
        ("txt", lambda text: text[:50]),
    ],
)
def test_a_damaged_record_is_redone(store, suffix, damage):
    calls = []
    run(squares([3], calls), store)
    (path,) = store.folder.glob(f"*.{suffix}")
    path.write_text(damage(path.read_text()))
    (outcome,) = run(squares([3], calls), store)
    assert (calls, outcome.value) == ([3, 3], {"square": 9})
    assert outcome.files["digits.txt"].read_bytes() == b"3" * 100


def test_failures_are_reported_and_stop_nothing(store):
    def refuse():
        raise SteelyardError("No pair is usable.")

    bad = [refuse, lambda: 1 / 0, lambda: Output(float("nan"))]
    units = [Unit("bad", {"bad": i}, function) for i, function in enumerate(bad)]
    *failed, good = run([*units, *squares([2], [])], store)
    assert failed[0].failure == "No pair is usable."
    assert failed[1].failure == "ZeroDivisionError: division by zero"
    assert "cannot be stored" in failed[2].failure
    assert (good.failure, good.value) == (None, {"square": 4})
    assert [json.loads(path.read_text())["name"] for path in store.folder.glob("*.json")] == [
        "square 2"
    ]


def test_runs_can_share_a_folder(store):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: run(squares(range(20), []), store), range(4)))
    for outcomes in runs:
        assert [outcome.value["square"] for outcome in outcomes] == [n * n for n in range(20)]
    assert len(list(store.folder.iterdir())) == 40


def test_one_model_is_held_at_a_time(store):
    class Model:
        def __init__(self):
            assert all(earlier() is None for earlier in loaded)
            self.cycle = self
            loaded.append(weakref.ref(self))

    def use(name):
        resident(name, Model)
        return Output(len(loaded))

    loaded = []
    units = [Unit(name, {"i": i}, partial(use, name)) for i, name in enumerate("aabb")]
    assert [outcome.value for outcome in run(units, store)] == [1, 1, 2, 2]
    assert loaded[-1]() is None


def test_an_executor_may_pickle_and_reorder_its_calls(store):
    class Elsewhere:
        def map(self, calls):
            return (pickle.loads(pickle.dumps(call))() for call in reversed(list(calls)))

    units = [Unit(word, {"word": word}, partial(Output, word)) for word in ("a", "b")]
    outcomes = run_units(units, store, Elsewhere())
    assert [(outcome.index, outcome.value) for outcome in outcomes] == [(1, "b"), (0, "a")]


def test_a_unit_without_a_key_is_a_plain_call(store, capsys):
    value = object()
    assert run_unit(Unit("plain", None, lambda: value)) is value
    with pytest.raises(ZeroDivisionError):
        run_unit(Unit("plain", None, lambda: 1 / 0))
    assert [outcome.value for outcome in run([Unit("plain", None, set)], store)] == [set()]
    assert (list(store.folder.iterdir()), capsys.readouterr().err) == ([], "")
