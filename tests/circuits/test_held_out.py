"""A score on pairs that a circuit was found with is marked wherever it goes."""

import json
from dataclasses import replace

import pytest

from steelyard import Result, circuits, load_model, tasks
from steelyard.circuits import Circuit, discover, evaluate, view
from steelyard.circuits.board import BOARD
from steelyard.core.board import Entry, Offer, Workplace
from steelyard.core.view import Chart
from tests.support import boards, tiny
from tests.support.rows import write_jsonl
from tests.support.submissions import write

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

MARK = "not held out"


@pytest.fixture(scope="module")
def pairs(llama):
    return tiny.task(llama)[:-1]  # the last is a repeat


@pytest.fixture(scope="module")
def early(llama, pairs):
    return discover(llama, pairs[:6])


def is_marked(shown):
    return MARK in repr([shown.summary, shown.subtitle]).lower()


@pytest.mark.parametrize("name", [None, "circuit.json", "circuit.pt"])
def test_the_pairs_are_counted_in_any_order(llama, pairs, early, tmp_path, name):
    circuit = write(tmp_path / name, early) if name else early
    for scored, n_seen in ((pairs[:6], 6), (pairs[:3:-1], 2), (pairs[6:], 0)):
        result = evaluate(llama, scored, circuit)
        assert result.details["seen_pairs"] == n_seen
        shown = view(result)
        chart = next(block for block in shown.details if isinstance(block, Chart))
        assert is_marked(shown) == (MARK in chart.title) == (n_seen > 0)


def test_a_prompt_with_another_counterfactual_is_not_new(llama, pairs, early):
    others = [replace(p, counterfactual=(*p.counterfactual[:-1], 3)) for p in pairs[:6]]
    assert evaluate(llama, others, early).details["seen_pairs"] == 6


def test_nothing_is_claimed_for_scores_from_elsewhere(llama, pairs, early):
    assert evaluate(llama, pairs, Circuit(early.graph, early.scores)).details["seen_pairs"] is None


def test_cuts_and_ensembles_inherit_the_pairs(llama, pairs, early):
    both = circuits.ensemble([early, discover(llama, pairs[4:9], "eap")])
    assert evaluate(llama, pairs, both).details["seen_pairs"] == 9
    result = circuits.evaluate_members(llama, pairs, both.top_n(60))
    assert (result.details["seen_pairs"], is_marked(view(result))) == (9, True)


def test_no_verdict_rests_on_having_seen_the_pairs(llama, pairs):
    found, random = discover(llama, pairs), discover(llama, pairs, "random")

    def verdict(**given):
        scores, differences = view(circuits.compare(given, llama, pairs)).summary[:2]
        return scores.rows[0][0], differences.rows[0][2]

    stranger = Circuit(random.graph, random.scores)
    assert verdict(a=found, b=stranger) == (f"a ({MARK})", f"unclear ({MARK})")
    assert verdict(a=found, b=random) == (f"a ({MARK})", f"a ({MARK})")
    assert verdict(a=Circuit(found.graph, found.scores), b=random) == ("a", "a")


@pytest.mark.parametrize("first_scored", [5, 6])
def test_a_run_and_its_rows_on_a_board(llama, pairs_file, tmp_path, first_scored):
    rows = [json.loads(line) for line in pairs_file.read_text().splitlines()]
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", rows[:6])
    write_jsonl(data / "validation.jsonl", rows[first_scored:])
    is_seen, out = first_scored < 6, tmp_path / "run"
    circuits.run_grid("mask:steps=1", "custom", llama.name, out, data=data, device="cpu")
    shown = view(Result.load(out / "result.json"))
    assert is_marked(shown) == shown.summary[0].rows[0][1].endswith("*") == is_seen
    ((cell,),) = (row.results for row in BOARD.read(out))
    assert (MARK in BOARD.conditions(cell)) == is_marked(view(BOARD.redact(cell))) == is_seen


def test_exports_and_the_server_keep_the_mark(tmp_path):
    folder = boards.save_model(tmp_path / "net")
    test = tasks.load("ioi", "starter", split="test", limit=4)
    file = write(tmp_path / "in" / "ioi_gpt2" / "a.pt", discover(load_model(folder), test, "eap"))
    options = {"model": f"gpt2={folder}", "progress": False}
    for form in ("scores", "members"):
        circuits.export_submission(file.parent, tmp_path / form, form=form, partial=True, **options)
        for written in (tmp_path / form).rglob("*.pt"):
            assert len(circuits.load_circuit(written).found_with) == 4

    result = circuits.evaluate_submission(
        tmp_path / "scores", data="starter", split="test", limit=4, **options
    )
    assert is_marked(view(result))
    record = circuits.export_leaderboard(result, tmp_path / "board.json", name="EAP")
    assert record["method_name"] == f"EAP ({MARK})"

    entry, place = Entry("files", tmp_path / "scores"), Workplace(boards.SEED, None, tmp_path)
    offer = Offer(cells=[f"ioi/gpt2={folder}"], data="starter", limit=4)
    assert MARK in BOARD.conditions(BOARD.run(entry, "ioi/gpt2", offer, place))
    private = BOARD.run(entry, "ioi/gpt2", offer.model_copy(update={"data": "generated"}), place)
    assert "seen_pairs" not in private.details
