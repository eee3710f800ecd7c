"""`steelyard serve` in a process of its own."""

import multiprocessing
import os
import re
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

from tests.support.board import BOARDS, wait_for

# Importing the server takes two seconds, so each one is forked from a process that has done it.
_PRELOADED = ["steelyard.cli.main", "steelyard.web.application", "psycopg", "uvicorn", __name__]


@contextmanager
def serving(home, *options, real_boards=False):
    """Give the process, with its `url`. By default it has the small boards of `board.py`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    words = ["serve", "--home", str(home), "--port", "0", *options]
    with NamedTemporaryFile() as log:
        process = context.Process(
            target=_serve, args=(words, dict(os.environ), log.name, real_boards)
        )
        process.start()

        def address():
            said = Path(log.name).read_text()
            assert process.is_alive(), said
            return re.search(r"http://127\.0\.0\.1:\d+(?=\n)", said)

        try:
            process.url = wait_for(address)[0]
            yield process
        finally:
            process.terminate()
            process.join(60)


def _serve(words, environment, log, real_boards):
    from steelyard.app import registry
    from steelyard.cli.main import main

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.clear()
    os.environ.update(environment)
    if not real_boards:
        registry.boards = lambda: BOARDS
    main(words)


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
