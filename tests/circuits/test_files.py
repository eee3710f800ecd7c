import json
import os
import pickle
import random
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from steelyard import SteelyardError, SteelyardWarning
from steelyard.circuits import (
    Circuit,
    Graph,
    ensemble,
    evaluate,
    export_submission,
    files,
    load_circuit,
    save_circuit,
    verify_submission,
)
from tests.support import submissions, tiny

GRAPH = Graph(n_layers=2, n_heads=2, d_model=4)


@pytest.fixture
def circuit():
    scores = torch.randn(GRAPH.shape, generator=torch.Generator().manual_seed(0))
    return Circuit(GRAPH, scores).top_n(20)


@pytest.fixture
def edited(circuit, tmp_path):
    """Loads the circuit after `edit` has changed what its file holds."""

    def load(suffix, edit):
        path = tmp_path / f"circuit.{suffix}"
        save_circuit(circuit, path)
        record = json.loads(path.read_text()) if suffix == "json" else torch.load(path)
        edit(record)
        path.write_text(json.dumps(record)) if suffix == "json" else torch.save(record, path)
        return load_circuit(path)

    return load


@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_a_round_trip_is_exact(circuit, edited, suffix):
    loaded = edited(suffix, lambda record: None)
    assert loaded.graph == GRAPH
    for name in ("scores", "in_graph", "nodes_in_graph"):
        assert torch.equal(getattr(loaded, name), getattr(circuit, name))


def test_omitted_edges_and_scores_are_zero(edited):
    edges = {"input->m0": {"in_graph": True}, "m0->logits": {"score": 2}}
    loaded = edited("json", lambda record: record.update(edges=edges))
    assert loaded.edges() == {"input->m0": 0}
    assert loaded.scores.abs().sum() == 2


@pytest.mark.parametrize("suffix", ["json", "pt"])
@pytest.mark.parametrize("level", ["node", "neuron"])
def test_a_round_trip_of_nodes_or_neurons(tmp_path, level, suffix):
    scores = torch.randn(GRAPH.shape_at(level), generator=torch.Generator().manual_seed(0))
    scores[0] = torch.nan
    circuit = Circuit.at_level(GRAPH, level, scores).top_n(3)
    save_circuit(circuit, tmp_path / f"circuit.{suffix}")
    loaded = load_circuit(tmp_path / f"circuit.{suffix}")
    assert (loaded.level, loaded.hash) == (level, circuit.hash)
    assert loaded.members().weighted_edges > 0
    torch.testing.assert_close(loaded.members(), circuit.members())


def test_a_file_of_nodes_needs_no_edges_and_is_written_as_mib_runs_it(tmp_path):
    nodes = {"input": {"in_graph": True}, "m1": {"in_graph": True, "neurons_scores": [1, 2, 3, 4]}}
    path = tmp_path / "nodes.json"
    path.write_text(json.dumps({"cfg": asdict(GRAPH), "nodes": nodes}))
    save_circuit(load_circuit(path), path)
    record = json.loads(path.read_text())
    flagged = [name for name, edge in record["edges"].items() if edge["in_graph"]]
    assert flagged == ["input->m1", "input->logits", "m1->logits"]
    assert [record["nodes"][name]["neurons"] for name in ("m0", "m1")] == [[False] * 4, [True] * 4]


def test_null_is_a_node_or_a_neuron_without_a_score(edited):
    nodes = {"m0": {"score": None, "neurons_scores": [1, None, 3, 4]}, "m1": {"score": 2}}
    loaded, m0 = edited("json", lambda record: record.update(nodes=nodes)), GRAPH.mlp_source(0)
    assert loaded.scores_at("node")[m0].isnan()
    assert loaded.scores_at("neuron")[m0].isnan().tolist() == [False, True, False, False]


def test_flags_as_numbers_and_sources_as_a_mapping(circuit, edited):
    flags = circuit.in_graph.float().where(GRAPH.real, torch.nan)
    change = {"edges_in_graph": flags, "src_nodes": dict.fromkeys(GRAPH.sources, True)}
    assert edited("pt", lambda record: record.update(change)).edges() == circuit.edges()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```json\n{}\n```", "line 1, column 1, at '```json"),
        ('{\n// scores\n"cfg": {}}', "line 2, column 1, at '// scores"),
        ('{"cfg": {"n_layers": 2', "at the end"),
        ("[" * 10**5, "not a circuit"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
    ],
    ids=["fence", "comment", "cut", "nested", "pointer"],
)
def test_text_that_is_not_json_is_shown(tmp_path, text, message):
    (tmp_path / "circuit.json").write_text(text)
    with pytest.raises(SteelyardError, match=message):
        load_circuit(tmp_path / "circuit.json")


def test_misspelled_edges_are_not_taken_for_a_file_of_nodes(edited):
    with pytest.raises(SteelyardError, match="has no 'edges'"):
        edited("json", lambda record: record.update(Edges=record.pop("edges")))


def test_a_key_that_is_written_twice(circuit, tmp_path):
    path = tmp_path / "circuit.json"
    save_circuit(circuit, path)
    path.write_text(path.read_text().replace('"m0->m1"', '"input->m1"'))
    with pytest.raises(SteelyardError, match="'input->m1' appears twice"):
        load_circuit(path)


def test_entries_of_edges_that_do_not_exist_are_ignored(circuit, edited):
    def edit(record):
        record["edges_scores"][~GRAPH.real] = torch.nan
        record["edges_in_graph"][~GRAPH.real] = True

    assert edited("pt", edit).edges() == circuit.edges()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(circuit, tmp_path, encoding):
    path = tmp_path / "circuit.JSON"
    save_circuit(circuit, path)
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert torch.equal(load_circuit(path).scores, circuit.scores)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("edges", {"a7.h0->logits": {"score": 1}}, "'a7.h0', which is unknown"),
        ("edges", {"input->a1.h0": {"score": 1}}, "'a1.h0', which is unknown"),
        ("edges", {"m1->m0": {"score": 1}}, "m1 does not come before m0"),
        ("edges", {"input": {"score": 1}}, "not of the form"),
        ("edges", {"input -> m0": {"score": 1}}, "input->m0 appears twice"),
        ("edges", {"m0->m1": {"score": float("nan")}}, "NaN or infinite.*m0->m1"),
        ("edges", {"m0->m1": {"score": 1e60}}, "NaN or infinite.*m0->m1"),
        ("edges", {"m0->m1": {"score": None}}, "score of m0->m1 should be a number"),
        ("edges", {"m0->m1": {"in_graph": "false"}}, "true or false"),
        ("edges", {"m0->m1": {"Score": 1}}, "should have a 'score'"),
        ("edges", {"m0->m1": {"Score": 1.0, "in_graph": True}}, "unknown key 'Score'"),
        ("edges", {"m0->m1": {"score": 1.0, "in_graph": True, "sign": -1}}, "unknown key 'sign'"),
        ("nodes", {"m0": {"in_graph": True, "neuron_scores": [1] * 4}}, "key 'neuron_scores'"),
        ("steelyard", {"found_with": 3}, "keys of pairs"),
        ("steelyard", {"negated": True}, "unknown key 'negated'"),
        ("nodes", {"mlp0": {"in_graph": True}}, "node 'mlp0' is unknown"),
        ("nodes", {"m0": {"neurons": [True]}}, "'neurons' of m0 should list 4"),
        ("nodes", {"m0": {"neurons_scores": [[1, 2], [3, 4]]}}, "should list 4"),
        ("nodes", {"m0": {"neurons_scores": [1, 2, 3, "n/a"]}}, "a number, not 'n/a'"),
        ("nodes", {"m0": {"in_graph": None}}, "true or false, not None"),
        ("nodes", {"m0": {"score": True}}, "a number, not True"),
        ("nodes", {"m0": {"neurons": [0.5] * 4}}, "'neurons' of m0"),
        ("nodes", {"m0": {"Score": 1}}, "m0 should have a 'score'"),
        ("nodes", {"m0": {"score": 1e60}}, "score of m0 is infinite"),
        ("cfg", {"n_heads": 0}, "positive integer"),
        ("cfg", {"n_heads": float("nan")}, "positive integer"),
        ("cfg", {"n_layers": 10**9}, "past the limit"),
    ],
)
def test_bad_json(edited, part, change, message):
    with pytest.raises(SteelyardError, match=f"circuit.json: .*{message}"):
        edited("json", lambda record: record[part].update(change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edges_scores": torch.zeros(3, 3)}, r"shape \[3, 3\]"),
        ({"edges_scores": torch.full(GRAPH.shape, torch.nan)}, "46 of the edge scores are NaN"),
        ({"edges_in_graph": torch.full(GRAPH.shape, 0.25)}, "true or false, not 0.25"),
        ({"edges_scores": [1.0]}, "dense tensor"),
        ({"src_nodes": GRAPH.sources[::-1]}, "unknown or misplaced node 'm1'"),
        ({"node_scores": torch.ones(7)}, "key 'node_scores' is unknown"),
        ({"neurons": torch.ones(7, 4)}, "key 'neurons' is unknown"),
        ({"edges": torch.ones(GRAPH.shape)}, "key 'edges' is unknown"),
        ({"metadata": [{} for _ in range(130_000)]}, "250,000 items"),
        ({"metadata": bytearray(4)}, "plain tensors"),
        ({"cfg": None}, "'cfg' should be a mapping"),
    ],
)
def test_bad_tensors(edited, change, message):
    with pytest.raises(SteelyardError, match=message):
        edited("pt", lambda record: record.update(change))


@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_a_truncated_file(circuit, tmp_path, suffix):
    path = tmp_path / f"circuit.{suffix}"
    save_circuit(circuit, path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(SteelyardError, match="truncated"):
        load_circuit(path)


@pytest.mark.filterwarnings("ignore:.*taken for notes")
@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_damage_anywhere_gives_a_circuit_or_a_message(circuit, tmp_path, suffix):
    path, rng, refused = tmp_path / f"circuit.{suffix}", random.Random(0), 0
    save_circuit(circuit, path)
    whole = path.read_bytes()
    for _ in range(300):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            assert load_circuit(path).scores.isfinite().all()
        except SteelyardError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
def test_a_pickle_that_would_run_code_is_refused_unopened(tmp_path, dump):
    marker = tmp_path / "ran"

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    with (tmp_path / "circuit.pt").open("wb") as file:
        dump({"cfg": Call()}, file)
    with pytest.raises(SteelyardError, match="plain tensors"):
        load_circuit(tmp_path / "circuit.pt")
    assert not marker.exists()


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "circuit.pt").open("wb") as file:
        file.truncate(files.MAX_MB * 2**20 + 1)
    with pytest.raises(SteelyardError, match="larger than the limit"):
        load_circuit(tmp_path / "circuit.pt")


@pytest.mark.parametrize(
    "extra",
    [
        {"neurons": {"m0": [True] * 4}},
        {"keep": ["input->m0"]},
        {"node_scores": [0.5] * 7},
        {"lower_is_better": True},
        {"level": "node"},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_key_that_might_change_the_circuit_is_named(edited, extra):
    with pytest.raises(SteelyardError, match=f"key '{next(iter(extra))}' is unknown"):
        edited("json", lambda record: record.update(extra))


@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_notes_change_nothing(circuit, edited, suffix):
    notes = {"metadata": {"cfg": {"lr": 1}, "best": ["m0"]}, "level": "edge", "author": "A. Lab"}
    with pytest.warns(SteelyardWarning, match=r"\['author'\] are not in MIB's format"):
        loaded = edited(suffix, lambda record: record.update(notes))
    assert (loaded.hash, loaded.edges()) == (circuit.hash, circuit.edges())


def test_eap_igs_json_of_july_2024(tmp_path):
    case = Path(__file__).parents[1] / "cases" / "circuit_no_d_model.json"
    loaded = load_circuit(case)
    assert (str(loaded.graph), loaded.level) == ("1 layers, 1 heads", "edge")
    assert sorted(loaded.edges().values()) == pytest.approx([n / 100 for n in range(1, 9)])
    assert load_circuit(submissions.write(tmp_path / "a.pt", loaded)).edges() == loaded.edges()

    record = json.loads(case.read_text())  # as it is saved before any edge is scored
    record["edges"] = {name: {"score": None, "in_graph": True} for name in record["edges"]}
    (tmp_path / "flags.json").write_text(json.dumps(record))
    assert load_circuit(tmp_path / "flags.json").edges() == dict.fromkeys(loaded.edges(), 0)


def test_eap_igs_tensors_of_july_2024(circuit, edited):
    def edit(record):
        record["edges"] = record.pop("edges_scores")
        del record["cfg"]["d_model"], record["nodes_in_graph"]

    assert edited("pt", edit).edges() == circuit.edges()


@pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
def test_a_circuit_without_a_width_takes_the_models(llama, tmp_path):
    whole, bare = (submissions.scores(Graph(3, 4, width)) for width in (24, 0))
    pairs = tiny.task(llama)
    assert evaluate(llama, pairs, bare).scores == evaluate(llama, pairs, whole).scores
    assert ensemble([bare, whole]).graph == whole.graph
    with pytest.raises(SteelyardError, match="another shape"):
        evaluate(llama, pairs, submissions.scores(Graph(2, 4, 0)))

    submissions.write(tmp_path / "in" / "ioi_gpt2" / "a.pt", submissions.scores(Graph(12, 12, 0)))
    assert "needs 'd_model'" in verify_submission(tmp_path / "in").details["warnings"][0]
    export_submission(tmp_path / "in", tmp_path / "out", partial=True)
    assert torch.load(tmp_path / "out" / "ioi_gpt2" / "importances.pt")["cfg"]["d_model"] == 768


@pytest.mark.parametrize("item", ["{}", "[]", "0.5"])
@pytest.mark.parametrize("n_layers", [12, 300, None])
def test_json_that_no_graph_needs_is_refused_unparsed(tmp_path, item, n_layers):
    config = json.dumps({"n_layers": n_layers, "n_heads": 12, "d_model": 768})
    path = tmp_path / "circuit.json"
    path.write_text(f'{{"edges": [{",".join([item] * 400_000)}], "cfg": {config}}}')
    with pytest.raises(SteelyardError, match="can need" if n_layers else "no valid 'cfg'"):
        load_circuit(path)


def test_a_cells_files_get_only_the_room_of_its_model(tmp_path):
    (folder := tmp_path / "ioi_gpt2").mkdir()
    config = {"n_layers": 80, "n_heads": 64, "d_model": 8192}
    (folder / "a.json").write_text(json.dumps({"cfg": config, "edges": {}}))
    with (folder / "b.json").open("wb") as file:
        file.truncate(90 * 2**20)
    problems = verify_submission(tmp_path).details["problems"]
    found = {problem["file"]: problem["found"] for problem in problems}
    assert found["ioi_gpt2/a.json"] == "80 layers, 64 heads, width 8192"
    assert found["ioi_gpt2/b.json"] == "90 MB"


def test_a_pt_file_that_unpacks_to_far_more_than_its_size(circuit, tmp_path):
    path = submissions.write(tmp_path / "circuit.pt", circuit)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data/9", bytes(65 * 2**20))
    with pytest.raises(SteelyardError, match="unpacks to more than the limit of 64 MB"):
        load_circuit(path)
