import pytest
import torch

from steelyard import SteelyardError
from steelyard.circuits import Circuit, export_submission, load_circuit
from steelyard.circuits.scoring import SIZES, budgets
from steelyard.core import SteelyardWarning
from tests.support.submissions import GEMMA, GPT2, scores, write, write_nine


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def nine(folder):
    return [load_circuit(path) for path in sorted(folder.iterdir())]


def test_loose_files_get_the_back_ends_names(cli, tmp_path):
    gemma = write(tmp_path / "Gemma2_arc_easy.pt", scores(GEMMA))
    gpt2 = write(tmp_path / "best.json", scores(GPT2))
    members = write_nine(tmp_path / "gemma2 mcqa", GEMMA)
    out = tmp_path / "new/out"
    code, printed, err = cli("circuits", "export", gemma, f"ioi_gpt2={gpt2}", members, "--out", out)
    assert (code, "Warning" in err) == (0, False)
    assert "A valid submission" in printed
    assert listing(out)[:3] == [
        "arc-easy_gemma2/importances.pt",
        "ioi_gpt2/importances.pt",
        "mcqa_gemma2/circuit-1-0.1pct.pt",
    ]
    assert torch.equal(load_circuit(out / "ioi_gpt2/importances.pt").scores, scores(GPT2).scores)
    counts = [int(circuit.in_graph.sum()) for circuit in nine(out / "mcqa_gemma2")]
    assert counts == budgets(GEMMA.n_edges)[:9]


def test_scores_are_cut_by_sign_and_by_magnitude(tmp_path):
    circuit = scores(GPT2)
    file, out = write(tmp_path / "ioi_gpt2/a.pt", circuit), tmp_path / "out"
    with pytest.warns(SteelyardWarning, match="at least 2"):
        export_submission(file, out, form="members", partial=True)
    for parent, absolute in [("abs-False", False), ("abs-True", True)]:
        for found, n in zip(nine(out / parent / "ioi_gpt2"), budgets(GPT2.n_edges), strict=False):
            assert torch.equal(found.in_graph, circuit.top_n(n, absolute=absolute).in_graph)

    with pytest.warns(SteelyardWarning, match="at least 2"):
        export_submission(out, tmp_path / "flat", objective="cmd", partial=True)
    flat, cmd = nine(tmp_path / "flat/ioi_gpt2"), nine(out / "abs-True/ioi_gpt2")
    assert torch.equal(flat[-1].in_graph, cmd[-1].in_graph)


def test_neurons_are_cut_back_to_the_budget_of_edges(tmp_path):
    # Early sources have the most edges, so the best half of these carries far over half of them.
    early = torch.linspace(1, 0, 157)[:, None] + scores(GPT2, "neuron").scores_at("neuron") / 10
    circuit = Circuit.at_level(GPT2, "neuron", early)
    assert circuit.top_n(early.numel() // 2).members().weighted_edges > 0.5 * GPT2.n_edges
    file = write(tmp_path / "ioi_gpt2.pt", circuit)
    with pytest.warns(SteelyardWarning, match="at least 2"):
        export_submission(file, tmp_path / "out", form="members", objective="cpr", partial=True)
    counts = [found.members().weighted_edges for found in nine(tmp_path / "out/ioi_gpt2")]
    assert all(count <= size * GPT2.n_edges for count, size in zip(counts, SIZES, strict=False))
    assert counts[-1] > 0.49 * GPT2.n_edges


def test_only_the_declared_levels_scores_are_written(tmp_path):
    both = Circuit(GPT2, scores(GPT2).scores, extras=scores(GPT2, "neuron").extras)
    file = write(tmp_path / "ioi_gpt2.pt", both)
    for level in ("edge", "neuron"):
        with pytest.warns(SteelyardWarning, match="at least 2"):
            export_submission(file, tmp_path / level, level=level, partial=True)
        written = load_circuit(tmp_path / level / "ioi_gpt2/importances.pt")
        assert (written.level, "neurons_in_graph" in written.extras) == (level, level == "neuron")
        assert torch.equal(written.scores_at(level), both.scores_at(level))


def test_a_refusal_writes_nothing(tmp_path):
    one, two = (write(tmp_path / name, scores(GPT2)) for name in ("ioi_gpt2.pt", "circuit.pt"))
    members = write_nine(tmp_path / "ioi_gpt2", GPT2)
    neurons = write(tmp_path / "gpt2_ioi.pt", scores(GPT2, "neuron"))
    before = listing(tmp_path)
    for sources, out, options, message in [
        (one, tmp_path, {}, "already there"),
        (one, two, {}, "already there"),
        (one, "out", {}, "--partial"),
        (two, "out", {}, "CELL=PATH"),
        ([one, f"ioi_gpt2={two}"], "out", {}, "one source for ioi/gpt2"),
        ([one, f"mcqa_gemma2={two}"], "out", {}, "circuit.pt: expected the shape of gemma2"),
        (members, "out", {"form": "scores"}, "nine files of flags"),
        (neurons, "out", {"format": "json", "partial": True}, "--format pt"),
        (tmp_path / "gone.pt", "out", {}, "no file or folder"),
    ]:
        with pytest.raises(SteelyardError, match=message):
            export_submission(sources, tmp_path / out, **options)
    assert listing(tmp_path) == before
