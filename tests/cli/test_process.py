"""What a command does to its own process to start and end sooner."""

import os
import subprocess
import sys

import pytest

# The file is in a cycle, as a global of a user's grader is, so only a collection closes it.
SCRIPT = """
import gc, os, sys
from steelyard.cli.main import main

class Log:
    def __init__(self):
        self.file, self.cycle = open("log", "w"), self
    def __del__(self, open=open):
        self.file.close()

log, usual = Log(), gc.get_threshold()
try:
    main()
finally:
    gc.collect()
    log.file.write(f"{os.environ.get('GOMP_SPINCOUNT')} {gc.get_threshold() == usual}")
"""


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_threads_spin_briefly_unless_told_and_open_files_are_flushed(given, spins, tmp_path):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", SCRIPT, "--version"]
    subprocess.run(command, cwd=tmp_path, env=others | given, check=True, capture_output=True)
    assert (tmp_path / "log").read_text() == f"{spins} True"
