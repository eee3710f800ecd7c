"""An entrant who types what a board's form prints."""

import html
import re
import shlex
import subprocess
from contextlib import contextmanager

import tomlkit

from steelyard.app.registry import boards
from steelyard.core.executor import LocalExecutor
from steelyard.server import Server
from tests.support.site import hosted


@contextmanager
def offering(home, name, **offer):
    """A working server with one real board, and a client of its site."""
    home.mkdir()
    config = {"format": 1, "signup": "approval", "agreement": False, "boards": {name: offer}}
    (home / "config.toml").write_text(tomlkit.dumps(config | {"jobs": {"attempts": 1}}))
    with Server(home, boards()) as server, hosted(server) as client:
        server.start(LocalExecutor)
        yield server, client


def ways_in(page):
    """The commands of each way to enter, by their step: make, check or send."""
    steps = (
        re.findall(r'<pre class="command (\w+)">(.*?)</pre>', way, re.DOTALL)
        for way in page.split('class="steps way-in"')[1:]
    )
    return [{step: html.unescape(text) for step, text in way} for way in steps]


def type_in(cli, lines):
    """Run each line, which must succeed, and give what the last one printed."""
    for line in lines.splitlines():
        program, *words = shlex.split(line)
        if program == "steelyard":
            status, out, err = cli(*words)
            assert not status, (line, err, out)
        else:
            subprocess.run([program, *words], check=True)
    return out + err
