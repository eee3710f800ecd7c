"""No name can drive the terminal."""

import json
import logging
import re
import shutil
import sys
import warnings

import pytest

from steelyard.cli.main import plain_messages
from steelyard.core.progress import say, track

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

NAME = "a\x1b]0;owned\x07\x1b[2J\x9b1m\r\x08\x7fz"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def shown(cli):
    def run(*arguments):
        code, out, err = cli(*arguments)
        assert not CONTROL.search(out + err), ascii(out + err)
        return code, out + err

    return run


def test_a_run_on_oddly_named_files(shown, tiny_folder, pairs_file, tmp_path):
    model = shutil.copytree(tiny_folder("llama"), tmp_path / NAME)
    data, circuit = pairs_file.rename(tmp_path / f"{NAME}.jsonl"), tmp_path / f"{NAME}.pt"
    options = ("--task", "custom", "--model", model, "--data", data)
    for command in (("discover", "--method", "eap", "--out", circuit), ("evaluate", circuit)):
        code, text = shown("circuits", *command, *options)
        assert (code, r"a\u001b]0;owned" in text) == (0, True)


@pytest.mark.parametrize(
    "arguments",
    [
        (NAME,),
        (f"--{NAME}",),
        ("agreement", "clean", "starter", NAME),
        ("agreement", "clean", f"{NAME}.csv"),
        ("causal", "aggregate", NAME),
        ("admin", "rows", "--home", NAME),
    ],
)
def test_a_mistake(shown, arguments):
    code, text = shown(*arguments)
    assert (code, "owned" in text) == (2, True)


def test_an_address_in_a_listing(shown, tmp_path):
    shown("admin", "add-account", "ada", "--email", f"{NAME}\nbob", "--home", tmp_path)
    assert "z bob" in shown("admin", "accounts", "--home", tmp_path)[1]


def test_json_keeps_its_meaning(capsys):
    say(json.dumps(NAME + "\udc80\u202e", ensure_ascii=False))
    out = capsys.readouterr().out
    assert (json.loads(out), CONTROL.search(out)) == (NAME + "\udc80\u202e", None)


def test_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with track("a\x1b[2Jz", 1):
        pass
    assert r"a\u001b[2Jz" in capsys.readouterr().err


def test_what_libraries_and_bugs_say(monkeypatch, capsys):
    monkeypatch.setattr(warnings, "showwarning", lambda text, *rest: print(text, file=sys.stderr))
    library = logging.Logger("library")
    library.addHandler(logging.StreamHandler())

    def run():
        with plain_messages():
            library.error("%s", NAME, exc_info=OSError(NAME))
            warnings.warn(NAME, stacklevel=1)
            raise RuntimeError(NAME)

    with pytest.raises(SystemExit, match="70"):  # 1 would pass for a failed gate
        run()
    err = capsys.readouterr().err
    assert (err.count("owned"), CONTROL.search(err)) == (4, None)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [((), 2), (("agreement",), 2), (("-h",), 0), (("agreement", "rank", "--json", "-h"), 0)],
)
def test_help_in_place_of_a_command_is_no_success(shown, arguments, status):
    code, text = shown(*arguments)
    assert (code, "Usage:" in text) == (status, True)
