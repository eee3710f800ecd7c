"""What any release wrote still opens, and what a later one writes is refused."""

import re
import shutil
import sqlite3
import zipfile
from contextlib import closing

import pytest
import torch

import steelyard
from steelyard import Result, SteelyardError, causal, circuits, humanlike, robustness
from steelyard.agreement.additions import added_tables
from steelyard.circuits.ablations import read_vectors
from steelyard.models.generation import ResponseStore
from steelyard.server import Server, restore
from tests.formats.write_samples import EDGE_SCORES, GRAPH, REQUESTS, ROTATION, SAMPLES, Scripted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


@pytest.fixture(params=sorted(path.name for path in SAMPLES.iterdir()))
def sample(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / "sample")


def one(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def open_result(sample):
    return Result.load(sample / "result.json")


def open_responses(sample):
    return ResponseStore(sample / "responses").read(Scripted().identity())


def open_featurizers(sample):
    return causal.load_cell(one(sample, "featurizers/**/cell.json").parent)


def open_robustness(sample):
    return robustness.rescore(sample / "robustness", progress=False)


def open_humanlike(sample):
    return humanlike.score(sample / "humanlike")


def open_home(home):
    with Server(home, steelyard.app.boards()) as server:
        (row,) = server.rows("circuits")
        shown = server.result(row.cells[0].id)
        return list(server.boards), shown.scores, server.accounts.listing(), server.health()


def open_backup(sample):
    restore(sample / "backup.zip", sample / "restored")
    return open_home(sample / "restored")


def test_this_release_has_samples():
    assert (SAMPLES / steelyard.__version__).is_dir(), "run python -m tests.formats.write_samples"


def test_a_result(sample):
    result = open_result(sample)
    assert result.scores["cpr"].low < result.scores["cpr"].value < result.scores["cpr"].high
    assert circuits.view(result).title == "Circuit faithfulness"


@pytest.mark.parametrize("name", ["circuit.json", "circuit.pt"])
def test_a_circuit(sample, name):
    circuit = circuits.load_circuit(sample / name)
    assert circuit.graph == GRAPH
    assert torch.equal(circuit.scores[GRAPH.real], EDGE_SCORES[GRAPH.real])


def test_an_ablation(sample):
    vectors = read_vectors("optimal", sample / "ablation.safetensors", circuits.Graph(3, 4, 24))
    assert vectors.shape == (16, 24)


def test_responses_are_found_by_the_same_requests(sample):
    found = open_responses(sample)
    assert [found[request.key].text[-1] for request in REQUESTS] == ["A", "B"]


def test_featurizers(sample):
    subspace, masked = open_featurizers(sample)
    assert subspace.site == causal.Site(1, "last_token")
    assert torch.equal(subspace.featurizer.rotation, ROTATION)
    assert list(masked.indices) == [0, 7]


@pytest.mark.parametrize(
    ("name", "open_"), [("robustness", open_robustness), ("humanlike", open_humanlike)]
)
def test_a_run_is_scored_as_it_was(sample, name, open_):
    def values(result):
        return {key: score.value for key, score in result.scores.items()}

    stored = values(Result.load(sample / name / "result.json"))
    assert stored
    assert values(open_(sample)) == pytest.approx(stored)


def since(name):
    return sorted(path.parent.name for path in SAMPLES.glob(f"*/{name}"))


@pytest.mark.parametrize("sample", since("added-table.json"), indirect=True)
def test_a_table_that_was_added_to_a_catalog(sample):
    path = sample / "added-table.json"
    (table,) = added_tables([path])[0].tables()
    assert (table.models, table.oriented.tolist()) == (("net-a", "net-b"), [[-0.25], [-3]])
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(SteelyardError, match="Upgrade Steelyard"):
        added_tables([path])


@pytest.mark.parametrize("sample", since("transcripts.csv"), indirect=True)
def test_an_export_gives_the_scores_of_its_run(sample):
    exported = robustness.rescore(sample / "transcripts.csv", progress=False)
    assert exported.scores == open_robustness(sample).scores


@pytest.mark.parametrize("sample", since("graded"), indirect=True)
def test_a_functions_verdicts_are_kept_with_shots_and_paraphrases(sample):
    frame = robustness.transcripts(sample / "graded", progress=False)
    assert set(frame.task) == {"prompt", "non_greedy", "paraphrase"}
    assert list(frame.verdict == "right") == list(frame.task == "non_greedy")
    assert frame.shots.notna().all()


def test_a_run_gives_its_transcripts(sample):
    assert set(humanlike.transcripts(sample / "humanlike").reply) == {"Round"}
    replies = robustness.transcripts(sample / "robustness", progress=False).reply
    assert {reply[-1] for reply in replies} == {"A", "B"}


@pytest.mark.parametrize("open_", [open_home, open_backup])
def test_a_server_keeps_its_rows_accounts_and_queue(sample, open_):
    boards, scores, accounts, health = open_(sample)
    assert {"circuits", "causal", "robustness", "humanlike"} <= set(boards)
    assert scores == open_result(sample).scores
    assert [row[0] for row in accounts.rows] == ["sample"]
    assert health.open_submissions == 1


def test_stored_rows_keep_their_addresses_and_pair_with_new_ones(sample):
    with closing(sqlite3.connect(sample / "steelyard.db")) as database:
        addresses = database.execute("SELECT row_id, id FROM cells").fetchall()
    with Server(sample, steelyard.app.boards()) as server:
        (row,) = server.rows("circuits")
        assert [(row.id, cell.id) for cell in row.cells] == addresses
        assert row.measures == server.board("circuits").measures(open_result(sample))
        assert all(measure.estimates for measure in row.measures)


@pytest.mark.parametrize(
    ("pattern", "open_"),
    [
        ("result.json", open_result),
        ("responses/*/*.jsonl", open_responses),
        ("featurizers/**/cell.json", open_featurizers),
        ("robustness/run.json", open_robustness),
        ("robustness/responses/*/*.jsonl", open_robustness),
        ("config.toml", open_home),
    ],
)
def test_a_newer_format_is_refused(sample, pattern, open_):
    file = one(sample, pattern)
    file.write_text(re.sub(r'(format"?(:| =) ?)\d+', r"\g<1>99", file.read_text(), count=1))
    with pytest.raises(SteelyardError, match=rf"{file.name} .* 99, .* Upgrade Steelyard"):
        open_(sample)


def test_a_newer_table_of_replies_is_refused(sample):
    file = sample / "humanlike" / "replies.csv"
    file.write_bytes(re.sub(rb",\d+(\r?\n)", rb",99\1", file.read_bytes()))
    with pytest.raises(SteelyardError, match=r"format '99', .* Upgrade Steelyard"):
        open_humanlike(sample)


def test_a_newer_database_is_refused_and_left_alone(sample):
    def execute(statement):
        with closing(sqlite3.connect(sample / "steelyard.db")) as database, database:
            return database.execute(statement).fetchall()

    execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SteelyardError, match=r"schema 9999, .* Upgrade Steelyard"):
        open_home(sample)
    assert execute("SELECT version_num FROM alembic_version") == [("9999",)]


def test_a_newer_backup_is_refused(sample):
    with zipfile.ZipFile(sample / "backup.zip", "w") as packed:
        packed.writestr("backup.json", '{"format": 99}')
    with pytest.raises(SteelyardError, match=r"format 99, .* Upgrade Steelyard"):
        open_backup(sample)
    assert not (sample / "restored").exists()
