"""The manual, the help and the Python functions agree with the declared options."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module

import pytest

from steelyard.cli.main import app, parse
from steelyard.cli.output import PrintedOutput
from steelyard.core.options import Options
from tests.formats.interface import ROOT
from tests.formats.option_tables import PAGES, options_of, refreshed

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]
BENCHMARKS = ("circuits", "causal", "robustness", "humanlike", "agreement")


def leaves(words=(), command=app):
    if command.default_command is not None:
        yield words, command
    for word in command:
        if not word.startswith("-"):
            yield from leaves((*words, word), command[word])


def commands_in(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\w+=\S+ )*steelyard (.*?)(?: [|>&].*)?$", line):
                yield shlex.split(found[1], comments=True)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_command_in_the_manual_parses():
    commands = [words for page in MANUAL for words in commands_in(page)]
    assert len(commands) > 50
    for words in commands:
        parse(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_option_tables_are_current(page):
    assert page.read_text() == refreshed(page.read_text()), "run scripts/write-options"


def test_links_lead_somewhere():
    broken = []
    for page in MANUAL:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_every_option_has_a_sentence_of_help():
    terse = [
        (" ".join(words), option.flags[0], option.help)
        for words, command in leaves()
        for option in options_of(command)
        if len(option.help.split()) < 3 or not option.help.endswith(".")
    ]
    assert terse == []


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_some_function_takes_every_option_of_each_command(benchmark):
    package = import_module(f"steelyard.{benchmark}")
    public = filter(inspect.isfunction, (getattr(package, name) for name in package.__all__))
    signatures = [inspect.signature(function).parameters.keys() for function in public]
    checked = 0
    for words, command in leaves((benchmark,), app[benchmark]):
        for parameter in inspect.signature(command.default_command).parameters.values():
            kind = parameter.annotation
            is_options = inspect.isclass(kind) and issubclass(kind, Options)
            if is_options and not issubclass(kind, PrintedOutput):
                assert any(kind.model_fields.keys() <= names for names in signatures), words
                checked += 1
    assert checked >= 3


@pytest.mark.parametrize("words", [[], ["--help"]])
def test_the_list_of_commands_describes_each(words):
    command = [sys.executable, "-m", "steelyard", *words]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}
    )
    for name in (word for word in app if not word.startswith("-")):
        summary = re.escape(app[name].help.splitlines()[0])
        assert re.search(rf"{name} +{summary}", done.stdout + done.stderr), name


def test_no_help_loads_a_heavy_library():
    script = """
import contextlib, sys
from steelyard.cli.main import main
for words in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([*words.split(), "--help"])
heavy = {"torch", "transformers", "numpy", "pandas", "scipy"} & sys.modules.keys()
sys.exit(", ".join(heavy) or 0)
"""
    names = ["", *(" ".join(words) for words, _ in leaves())]
    done = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Usage:") == len(names)
