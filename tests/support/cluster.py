"""A real `dask scheduler` and real `dask worker` processes, bound to 127.0.0.1."""

import os
import socket
import subprocess
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path

from distributed import Client

from steelyard.core.executor import LocalExecutor, resident
from steelyard.core.files import as_path

KERNEL = "torch"
"""Left to a timing trial, two busy processes may choose kernels that round differently."""

_DASK = [sys.executable, "-m", "dask"]
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(AbstractContextManager):
    """Its processes work in an empty folder, where the tests' relative names lead nowhere."""

    def __init__(self, folder):
        self.folder, self.workers, self._processes = folder, [], []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self._port}"

    def start(self, *workers):
        """Each worker is a list of further options."""
        self.scheduler = self._run("scheduler", "--port", str(self._port), *_LOOPBACK)
        self.workers = [self.add_worker(*options) for options in workers]
        with Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(len(workers), timeout=120)
        return self

    def add_worker(self, *options):
        usual = ["worker", self.address, "--nthreads", "1", "--no-nanny", *_LOOPBACK]
        return self._run(*usual, "--local-directory", self.folder, *options)

    def __exit__(self, *error):
        for process in self._processes:
            process.kill()
            process.wait()

    def _run(self, *arguments):
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with (self.folder / "log.txt").open("a") as log:
            process = subprocess.Popen(
                [*_DASK, *arguments],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": path, "STEELYARD_MATMUL": KERNEL},
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process


def loaded_by():
    """The worker, and when it loaded its model."""
    with LocalExecutor():  # as a server's job has one
        return os.getppid(), resident("a model", time.time_ns)


def shout(name, out):
    as_path(out).write_text((as_path(name) / "inner" / "words.txt").read_text().upper())
    return str(as_path(name).parent), f"Read {as_path(name)}."


def wait_at(folder, number):
    """Leaves a mark with its worker and its own process, and returns when it may."""
    Path(folder, f"{number}-{os.getppid()}-{os.getpid()}.mark").touch()
    while not Path(folder, f"go-{number}").exists():
        time.sleep(0.02)
    return number
