import shlex
from functools import partial

import pytest
import torch

from steelyard import Result, SteelyardError
from steelyard.circuits import (
    Circuit,
    auroc,
    compare,
    discover,
    ensemble,
    evaluate,
    evaluate_members,
    load_circuit,
)
from steelyard.circuits.scoring import budgets
from tests.support import tiny
from tests.support.submissions import write

pytestmark = pytest.mark.filterwarnings("ignore:The model cannot do this task|Not held out")


@pytest.fixture
def scored(llama):
    return discover(llama, tiny.task(llama))


@pytest.fixture
def nine(scored):
    cuts = [scored.top_n(n, prune=False) for n in budgets(scored.graph.n_edges)[:9]]
    return [Circuit(c.graph, torch.zeros_like(c.scores), c.in_graph) for c in cuts]


def test_nine_circuits_in_any_order_score_as_the_ranking_they_were_cut_from(llama, scored, nine):
    pairs = tiny.task(llama)
    ranked, flagged = evaluate(llama, pairs, scored), evaluate_members(llama, pairs, nine[::-1])
    assert flagged.scores["cmd"] == ranked.scores["cmd"]
    curves = flagged.details["curves"]
    assert curves["cpr"]["faithfulness"] == ranked.details["curves"]["cmd"]["faithfulness"]


def test_one_edge_too_many_is_refused(llama, scored, nine):
    nine[7] = scored.top_n(int(nine[7].in_graph.sum()) + 1, prune=False)
    with pytest.raises(SteelyardError, match="keeps 53 edges, and its size of 20% allows 52"):
        evaluate_members(llama, tiny.task(llama), nine)
    with pytest.raises(SteelyardError, match="Expected 9 circuits, not 8"):
        evaluate_members(llama, tiny.task(llama), nine[:8])


CUTS = {
    "top_n": lambda c: c.top_n(40),
    "greedy": lambda c: c.greedy(40),
    "nothing left": lambda c: c.top_n(0),
    "by hand": lambda c: Circuit(c.graph, c.scores, c.scores > 0.01),
    "nodes": lambda c: Circuit.at_level(c.graph, "node", c.scores.sum(1)).top_n(8),
}


@pytest.mark.parametrize("how", CUTS)
def test_a_cut_is_never_taken_for_its_ranking(llama, scored, tmp_path, how):
    cut, pairs = CUTS[how](scored), tiny.task(llama)
    for given in (cut, write(tmp_path / "cut.json", cut), write(tmp_path / "cut.pt", cut)):
        for call in (
            partial(evaluate, llama, pairs, given),
            partial(compare, [scored, given], llama, pairs),
            partial(ensemble, [scored, given]),
            partial(auroc, given, scored.greedy(9)),
        ):
            with pytest.raises(SteelyardError, match=r"is cut to .* `evaluate_members\(model"):
                call()
    assert not load_circuit(write(tmp_path / "whole.pt", cut.uncut())).is_cut


def test_the_command_that_the_refusal_names(cli, llama, scored, pairs_file, tmp_path):
    file = write(tmp_path / "ioi_gpt2" / "cut.json", scored.top_n(52))  # 20% of the edges
    words = ["circuits", "evaluate", file, "--model", llama.name, "--task", "custom"]
    words += ["--data", pairs_file, "--device", "cpu"]
    code, _, error = cli(*words)
    assert (code, "--members" in error) == (2, True)
    assert "--members" in cli(*words[:2], file.parent, *words[3:])[2]

    code, shown, _ = cli(*words, "--members", "--out", tmp_path / "result.json")
    result = Result.load(tmp_path / "result.json")
    curve = evaluate(llama, tiny.task(llama), scored).details["curves"]["cmd"]["faithfulness"]
    assert result.scores["faithfulness"].value == pytest.approx(curve[7], abs=1e-5)
    assert (code, f"{curve[7]:.3f}"[:4] in shown) == (0, True)
    again = cli(*shlex.split(result.provenance.command)[1:], "--json")[1]
    assert Result.model_validate_json(again).scores == result.scores


def test_mibs_files_with_scores_and_flags_are_scored_by_their_ranking(llama, scored, tmp_path):
    record = torch.load(write(tmp_path / "mib.pt", scored.top_n(40)))
    del record["steelyard"]
    torch.save(record, tmp_path / "mib.pt")
    again = write(tmp_path / "again.json", load_circuit(tmp_path / "mib.pt"))
    wanted = evaluate(llama, tiny.task(llama), scored).scores
    for file in (tmp_path / "mib.pt", again):
        assert evaluate(llama, tiny.task(llama), file).scores == wanted
