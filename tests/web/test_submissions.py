import csv
import io
import re

import httpx

from steelyard.core.board import Verdict
from steelyard.core.executor import LocalExecutor
from steelyard.server import Server, State
from steelyard.server.client import ACCOUNT, HEALTH, QUEUE, SUBMISSION, SUBMISSIONS, WITHDRAW
from steelyard.server.queue import JobQueue
from steelyard.web import export_site
from tests.support.board import BOARDS, MARKER, Guesses, archive, settled, submit
from tests.support.site import crawl, form_fields, hosted, names, send_form


def upload(guess=0.5, name="north.json"):
    return {"files": ("mine.zip", archive({name: {"guess": guess}}))}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def post(client, token, files, **fields):
    fields = {"board": "guesses", "name": "Mine"} | fields
    return client.post(SUBMISSIONS, data=fields, files=files, headers=bearer(token))


def test_the_api_admits_repeats_refuses_and_withdraws(client, host, token):
    first, again = post(client, token, upload()), post(client, token, upload())
    assert (first.status_code, again.status_code, again.json()["receipt"]) == (201, 200, None)
    assert post(client, token, upload(0.6)).status_code == 201
    refused = post(client, token, upload(0.7))
    assert (refused.status_code, bool(refused.json()["next_slot"])) == (429, True)
    assert refused.headers["retry-after"] == "60"  # neither has been checked yet

    address = WITHDRAW.format(id=first.json()["submission"]["id"])
    assert client.post(address).status_code == 401
    assert client.post(address, headers=bearer(host.accounts.add("bob"))).status_code == 403
    assert client.post(address, json={"receipt": "receipt_0"}).status_code == 403
    assert len(client.get(QUEUE).json()["open"]) == 2
    reply = client.post(address, json={"receipt": first.json()["receipt"]})
    assert reply.json()["state"] == "WITHDRAWN"
    assert client.get(ACCOUNT, headers=bearer(token)).json()["quotas"]["guesses"]["used"] == 1


def test_the_api_names_what_is_wrong(client, token):
    assert post(client, "token_0", upload()).status_code == 401
    assert "leads out" in post(client, token, upload(name="../north.json")).json()["error"]
    for body, words in (({}, "body.board"), ({"board": "guesses", "name": "x"}, "either files")):
        reply = client.post(SUBMISSIONS, json=body, headers=bearer(token))
        assert (reply.status_code, words in reply.json()["error"]) == (422, True)
    assert client.get(QUEUE).json()["open"] == []


def test_openapi_and_health(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert {SUBMISSIONS, WITHDRAW, HEALTH, "/{board}.csv"} <= paths.keys()
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404
    assert client.get(HEALTH).json()["worker_alive"] is False
    assert client.head("/health").status_code == 200


def test_the_form_gives_a_receipt_once_and_only_the_owner_withdraws(client, host, token):
    fields = {"token": token, "name": "Mine"}
    wrong = send_form(client, "/guesses/submit", fields | {"token": "token_0"}, files=upload())
    assert (wrong.status_code, 'value="Mine"' in wrong.text) == (401, True)
    page = send_form(client, "/guesses/submit", fields, files=upload())
    receipt, [sent] = re.search(r"receipt_\w+", page.text)[0], host.queue().open
    assert page.headers["cache-control"] == "no-store"
    assert "receipt_" not in send_form(client, "/guesses/submit", fields, files=upload()).text
    assert "No worker is running" in client.get(f"/submissions/{sent.id}").text

    address = f"/submissions/{sent.id}/withdraw"
    assert send_form(client, address, {"token": host.accounts.add("bob")}).status_code == 403
    assert host.submission(sent.id).state == State.PREVALIDATION
    assert send_form(client, address, {"receipt": receipt}).status_code == 303
    assert "WITHDRAWN" in client.get("/queue").text


def test_a_form_that_is_sent_twice_gives_its_receipt_twice(client, host, token):
    fields = form_fields(client, "/guesses/submit") | {"token": token, "name": "Mine"}
    first, second, other = (
        re.search(r"receipt_\w+", client.post("/guesses/submit", data=fields, files=files).text)[0]
        for files in (upload(), upload(), upload(0.6))
    )
    assert first == second != other
    one, _ = host.queue().open
    assert host.withdraw(one.id, receipt=second).state == State.WITHDRAWN


def test_a_refused_form_says_why_and_keeps_what_was_typed(client, token):
    fields = {"token": token, "name": "Mine", "description": "Two\nlines", "revision": "v1"}
    page = send_form(client, "/guesses/submit", fields, files={"files": ("", b"")})
    assert (page.status_code, "You gave neither" in page.text) == (422, True)
    assert all(value in page.text for value in fields.values())
    wrong = send_form(client, "/guesses/submit", fields | {"token": "token_0"}, files=upload())
    assert "token_0" not in wrong.text
    assert client.get("/guesses/example.zip").status_code == 404


def test_each_state_shows_its_place_and_nothing_waits_once_withdrawn(client, host, token):
    first, second = (submit(host, token, n).submission for n in (1, 2))
    assert second.progress().startswith("PREVALIDATION, number 2 in the queue for checks")
    jobs = JobQueue(host.database, host.config, host.boards)
    jobs.close(jobs.claim(check=True), Verdict(["north"]))
    assert [one.position for one in host.queue().open] == [1, 1]
    assert "waiting" in client.get(f"/submissions/{first.id}").text
    assert host.withdraw(first.id, token=token).jobs == []
    assert "waiting" not in client.get(f"/submissions/{first.id}").text


def test_a_wrong_page_of_the_queue_gets_a_plain_message(client):
    for page in ("0", "x"):
        assert "Pages are numbered from 1." in client.get(f"/queue?page={page}").text


def test_the_queue_is_called_empty_only_if_it_is(client, host, token):
    assert "No submissions yet" in client.get("/queue?page=9").text
    host.withdraw(submit(host, token, 0.1, name="Early").submission.id, token=token)
    assert "Early" in client.get("/queue?page=9").text
    assert "No submission matches" in client.get("/queue?board=guessers").text


def test_a_forged_form_does_nothing(client, host, token):
    id = submit(host, token, 0.1).submission.id
    for path in ("/guesses/submit", f"/submissions/{id}/withdraw", "/agreement"):
        fields = {"token": token, "name": "Forged"}
        files = None if "withdraw" in path else upload()
        client.cookies.clear()
        replies = [
            client.post(path, data=fields | {"csrf": "a" * 43}, files=files),
            send_form(client, path, fields | {"csrf": "é" * 43}, files=files),
            client.post(path, data=fields, files=files),
            send_form(client, path, fields, files=files, headers={"sec-fetch-site": "same-site"}),
        ]
        assert [(r.status_code, "CSRF" in r.text) for r in replies] == [(403, True)] * 4
    assert [one.id for one in host.queue().open] == [id]


def test_an_oversize_upload_is_refused_before_its_end(host, token):
    config = host.home.config
    config.write_text(re.sub(r"upload_mb = \d+", "upload_mb = 1", config.read_text()))
    with Server(config.parent, BOARDS) as small, hosted(small) as client:
        reply = post(client, token, {"files": ("big.zip", bytes(5 * 2**20))})
        assert (reply.status_code, "limit of 1 MB" in reply.json()["error"]) == (413, True)

        def unannounced():
            yield b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
            yield from [bytes(2**20)] * 5  # and no closing boundary, which would be a 400 or 422

        headers = bearer(token) | {"content-type": "multipart/form-data; boundary=x"}
        reply = client.post(SUBMISSIONS, content=unannounced(), headers=headers)
        assert reply.status_code == 413
        reply = client.post(WITHDRAW.format(id="0"), json={"receipt": "r" * 10**5})
        assert reply.status_code == 413


def test_nothing_private_reaches_a_page_a_reply_or_an_export(client, host, token, tmp_path):
    both = {"north.json": {"guess": 0.4321}, "south.json": {"guess": 0.4321}}
    good = submit(host, token, files=both).submission.id
    other = submit(host, token, files=both | {"north.json": {"guess": 0.9}}).submission.id
    bad = submit(host, host.accounts.add("bob", "bob@example.org"), fail="exception").submission.id
    config = host.home.config
    config.write_text(re.sub(r"attempts = \d+", "attempts = 1", config.read_text()))
    with Server(config.parent, BOARDS) as worker:
        worker.start(LocalExecutor)
        rows = [settled(host, id).rows[0] for id in (good, other)]
        settled(host, bad, State.FAILED)
    assert MARKER in host.admin.jobs(good)[1].result.to_json()
    assert MARKER in host.admin.jobs(bad)[1].traceback

    routes = [QUEUE, "/api/boards", *(SUBMISSION.format(id=id) for id in (good, bad))]
    pages = crawl(client, *routes, "/guesses/compare?row={}&row={}".format(*rows))
    texts = {address: reply.text for address, reply in pages.items()}
    texts |= {f.name: f.read_text() for f in export_site(host, tmp_path / "site").parent.iterdir()}
    assert sum("/cells/" in address for address in texts) == 8
    for address, text in texts.items():
        for secret in (MARKER, "example.org", token, str(tmp_path)):
            assert secret not in text, address
        if "guesses" in address:
            assert not re.search(r"(?<![\d:])0\.\d\d0*[1-9]", text), address


def test_a_crash_tells_the_visitor_nothing(client, add, monkeypatch):
    add("row", 0.5)
    [cell] = client.get("/guesses.json").json()["tables"][0]["rows"][0]["results"].values()
    monkeypatch.setattr(Guesses, "view", lambda self, result: {}[MARKER])
    reply = client.get(f"/guesses/cells/{cell}")
    assert (reply.status_code, MARKER in reply.text) == (500, False)


def test_names_stay_text(client, host, token, add):
    hostile = ['<img src=x onerror="alert(1)">', "=1+1", "@SUM(A1)", "{{7*7}}é"]
    for name in hostile:
        host.admin.mark(add(name, 0.5, 0.5), "flag", name)
        add(name, 0.5, 0.5, board="guessers", licence=name)
    post(client, token, upload(), name=hostile[0], description=hostile[0])
    pages = crawl(client, "/guessers?show=licence")
    for reply in pages.values():
        assert "script-src 'self';" in reply.headers["content-security-policy"]
        assert "html" not in reply.headers["content-type"] or "<img src=x" not in reply.text
    assert (names(pages["/guesses"].text), names(pages["/queue"].text)) == (hostile, hostile[:1])
    rows = csv.DictReader(io.StringIO(pages["/guesses.csv"].content.decode("utf-8-sig")))
    for name, row in zip(hostile, rows, strict=True):
        assert row["Method"] == row["Flag"] == "'" * (name[0] in "=@") + name


def test_visitors_do_not_share_a_csrf_token(client):
    with httpx.Client(base_url=client.base_url, trust_env=False) as other:
        assert (
            len({c.get("/guesses/submit").cookies["steelyard_visitor"] for c in (client, other)})
            == 2
        )
