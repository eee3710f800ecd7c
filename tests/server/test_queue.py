"""The life of a submission. Jobs run in this process; `test_jobs` has the children."""

import json

import pytest

from steelyard.core.board import Problem, Verdict
from steelyard.core.executor import LocalExecutor
from steelyard.server import Server, State
from steelyard.server.jobs import JobFailure, MeasuredResult
from steelyard.server.queue import MAX_LOSSES, JobQueue
from steelyard.server.records import Conflict
from tests.support.board import BOARDS, MARKER, archive, result, settled, submit, wait_for
from tests.support.postgresql import on_both

GUESS = {"guess": 0.5}
BOTH = {"north.json": GUESS, "south.json": GUESS}


def started(host, **settings):
    server = host(**settings)
    server.start(LocalExecutor)
    return server, server.accounts.add("ada", "ada@example.org")


def used(server, token):
    return server.authenticate(token).quotas["guesses"].used


def queue_with(server, token, *guesses):
    """Valid submissions of two cells each, with no dispatcher."""
    jobs = JobQueue(server.database, server.config, server.boards)
    ids = [submit(server, token, guess).submission.id for guess in guesses]
    while claim := jobs.claim(check=True):
        jobs.close(claim, Verdict(["north", "south"]))
    return jobs, ids


def scored(claim):
    return MeasuredResult.of(BOARDS["guesses"], result(claim.cell, 0.5), private=False)


@on_both
def test_a_valid_submission_is_scored_and_stays(host, home):
    server, token = started(host)
    id = submit(server, token, files=BOTH | {"notes.txt": "x"}).submission.id
    done = settled(server, id)
    assert [e.state for e in done.history] == ["PREVALIDATION", "PENDING", "RUNNING", "FINISHED"]
    assert (done.cells_done, done.cells_total, done.warnings) == (2, 2, ["notes.txt is not read."])
    (row,) = server.rows("guesses")
    assert (row.id, row.submission, row.owner, row.origin) == (*done.rows, id, "ada", "run here")
    assert {measure.column.key for measure in row.measures} == {"north", "south"}
    with pytest.raises(Conflict, match="FINISHED"):
        server.withdraw(id, token=token)

    server.admin.mark(id, "hidden", "Under review")
    hidden = server.submission(id)
    assert (hidden.hidden, hidden.rows, used(server, token)) == ("Under review", [], 1)
    assert server.queue().entries == {"ada": 1}


def test_uploaded_responses_are_self_reported(host):
    server, token = started(host)
    settled(server, submit(server, token, board="guessers", name="Closed").submission.id)
    (row,) = server.rows("guessers")
    assert (row.origin, row.model) == ("self-reported", "Closed")


@on_both
def test_an_invalid_one_lists_every_problem_and_costs_nothing(host, home):
    server, token = started(host)
    id = submit(server, token, files={"east.json": GUESS, "north.json": {}}).submission.id
    problems = settled(server, id, State.REJECTED).problems
    assert [(p.file, p.found) for p in problems] == [("east.json", "east"), ("north.json", "none")]
    assert used(server, token) == 0
    server.stop()
    server.start(LocalExecutor)
    wait_for(
        lambda: not any((home / "uploads").iterdir()) and not any((home / "scratch").iterdir())
    )


@on_both
def test_a_problem_may_quote_anything(host):
    server = host()
    submit(server, server.accounts.add("ada"))
    jobs = JobQueue(server.database, server.config, server.boards)
    jobs.close(jobs.claim(check=True), Verdict([], [Problem(".", "a guess", "\0\ud800é")]))
    assert (
        json.loads(server.queue().model_dump_json())["closed"][0]["problems"][0]["found"] == "\0?é"
    )


def test_a_check_that_cannot_finish_costs_nothing(host):
    server, token = started(host)
    id = submit(server, token, files={"north.json": "{"}).submission.id
    assert "could not be checked" in settled(server, id, State.REJECTED).reason
    assert used(server, token) == 0


@on_both
def test_a_failure_shows_no_score_and_a_retry_keeps_finished_cells(host, tmp_path):
    server, token = started(host)
    north, south, mended = tmp_path / "north", tmp_path / "south", tmp_path / "mended"
    files = {
        "north.json": GUESS | {"pid": str(north)},
        "south.json": GUESS | {"pid": str(south), "fail": "memory", "unless": str(mended)},
    }
    id = submit(server, token, files=files).submission.id
    assert "south: out of memory" in settled(server, id, State.FAILED).reason
    assert (server.rows("guesses"), used(server, token)) == ((), 0)

    mended.touch()
    server.admin.retry(id)
    settled(server, id)
    assert [len(runs.read_text().split()) for runs in (north, south)] == [1, 4]
    with pytest.raises(Conflict, match="Only a FAILED"):
        server.admin.retry(id)


def test_a_private_item_reaches_nobody_but_the_operator(host, home, caplog):
    (home / "private").mkdir(parents=True)
    (home / "private" / "north.json").write_text(json.dumps({MARKER: 0.123456}))
    server, token = started(host, data="private", quota=9, jobs={"attempts": 1})
    caplog.set_level("INFO")
    for fail, state in (("message", State.FAILED), ("exception", State.FAILED), ("", "FINISHED")):
        id = settled(server, submit(server, token, fail=fail).submission.id, state).id
        job = server.admin.jobs(id)[1]
        assert MARKER in (job.traceback or job.result.to_json())
    (row,) = server.rows("guesses")
    shown = server.result(row.cells[0].id)
    assert shown.scores["north"].value == 0.62
    public = repr([server.queue(), row, shown.to_json(), server.authenticate(token), caplog.text])
    assert "north: could not be evaluated" in public
    for secret in (MARKER, "example.org", str(home)):
        assert secret not in public


def test_on_public_data_the_submitter_is_told_the_cause(host):
    server, token = started(host, data="starter", jobs={"attempts": 1})
    id = submit(server, token, fail="message").submission.id
    assert "Cannot score item 0" in settled(server, id, State.FAILED).reason


def test_the_generated_split_follows_the_secret(tmp_path):
    def score(home, account):
        with Server(tmp_path / home, BOARDS) as server:
            server.start(LocalExecutor)
            settled(server, submit(server, server.accounts.add(account)).submission.id)
            return server.rows("guesses")[-1].measures[0].score.value

    assert score("one", "ada") == score("one", "bo") != score("two", "ada")


def test_files_that_changed_after_admission_are_not_scored(host, home):
    server = host()
    _, (id,) = queue_with(server, server.accounts.add("ada"), 0.5)
    (home / "uploads" / f"{id}.zip").write_bytes(archive(BOTH))
    server.start(LocalExecutor)
    assert "not those that were submitted" in settled(server, id, State.FAILED).reason


def test_code_runs_only_where_allowed_and_then_keeps_its_slot(host):
    files = {"north.json": GUESS | {"fail": "message"}, "featurizer.py": "pass"}
    server, token = started(host)
    id = submit(server, token, files=files).submission.id
    assert "no submitted code" in str(settled(server, id, State.REJECTED).problems[0])
    server.stop()

    server = host(allow_code=True, jobs={"attempts": 1})
    server.start(LocalExecutor)
    id = settled(server, submit(server, token, files=files).submission.id, State.FAILED).id
    assert used(server, token) == 1
    server.stop()

    server = host(jobs={"attempts": 1})
    server.admin.retry(id)
    server.start(LocalExecutor)
    settled(server, id, State.FAILED)
    assert "no longer allows" in server.admin.jobs(id)[1].traceback


@on_both
def test_the_queue_shows_places_and_whether_anyone_serves_it(host):
    server = host(quota=3)
    jobs, ids = queue_with(server, server.accounts.add("ada"), 1, 2, 3)
    queue = server.queue()
    assert [(one.id, one.position) for one in queue.open] == list(zip(ids, (1, 2, 3), strict=True))
    assert not queue.worker_alive

    claim = jobs.claim(check=False)
    jobs.close(claim, scored(claim))
    places = [(one.state, one.position, one.cells_done) for one in server.queue().open]
    assert places == [("RUNNING", None, 1), ("PENDING", 1, 0), ("PENDING", 2, 0)]
    assert server.rows("guesses") == ()

    server.start(LocalExecutor)
    wait_for(lambda: server.health().worker_alive)
    server.stop()
    assert not server.health().worker_alive


@on_both
def test_only_the_current_attempt_is_heard_and_only_once(host):
    server = host()
    token = server.accounts.add("ada")
    jobs, (id, other) = queue_with(server, token, 1, 2)
    stale = jobs.claim(check=False)
    jobs.recover()
    north, south, withdrawn = (jobs.claim(check=False) for _ in range(3))
    server.withdraw(other, token=token)
    reports = (stale, north, north, south, south, withdrawn)
    taken = [jobs.close(claim, scored(claim)) for claim in reports]
    assert taken == [False, True, False, True, False, False]
    assert not jobs.close(stale, JobFailure("late"))
    assert [row.submission for row in server.rows("guesses")] == [id]


def test_a_job_under_which_the_server_always_dies_ends(host):
    server = host()
    jobs, (id,) = queue_with(server, server.accounts.add("ada"), 1)
    for _ in range(MAX_LOSSES):
        assert jobs.claim(check=False).cell == "north"
        jobs.recover()
    assert "kept stopping" in settled(server, id, State.FAILED).reason


@on_both
def test_a_second_server_takes_no_job_until_the_first_has_gone(host, caplog):
    def counted():
        opened.append(True)
        return LocalExecutor()

    (first, token), opened = started(host), []
    wait_for(lambda: first.health().worker_alive)
    second = host()
    second.start(counted)
    wait_for(lambda: "Standing by" in caplog.text)
    settled(second, submit(second, token, 1).submission.id)
    assert opened == []
    first.stop()
    settled(second, submit(second, token, 2).submission.id)
    assert len(opened) == 2
