"""`steelyard serve` in a process of its own, with the small boards of `board.py`."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

from tests.support.board import BOARDS, wait_for


@contextmanager
def serving(home, *options, module=__name__):
    """The process, with its `url`. `module="steelyard"` serves the real boards."""
    command = [sys.executable, "-m", module, "serve", "--home", home, "--port", "0", *options]
    with NamedTemporaryFile() as log:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=log)

        def address():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return re.search(r"http://127\.0\.0\.1:\d+(?=\n)", said)

        try:
            process.url = wait_for(address)[0]
            yield process
        finally:
            process.terminate()
            process.wait(60)


def last_job(file):
    """The process of the last job that wrote its id to this file, if it is still there."""
    try:
        return psutil.Process(int(file.read_text().split()[-1]))
    except (FileNotFoundError, IndexError, psutil.NoSuchProcess):
        return None


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


if __name__ == "__main__":
    from steelyard.app import registry
    from steelyard.cli.main import main

    registry.boards = lambda: BOARDS
    main()
