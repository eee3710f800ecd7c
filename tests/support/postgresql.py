"""A real PostgreSQL in a temporary folder, on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest


class Cluster:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._run("initdb", "--auth=trust", "--username=tester", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", f"{self._folder}/log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self):
        """An empty schema, which is made and removed far sooner than a whole database."""
        name = f"test_{secrets.token_hex(4)}"
        address = f"postgresql://tester@127.0.0.1:{self._port}/postgres"
        with psycopg.connect(address, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{address}?options=-csearch_path%3D{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        done = subprocess.run(command, user=self._user, cwd=self._folder, capture_output=True)
        assert done.returncode == 0, done.stderr


@contextmanager
def running_cluster():
    """STEELYARD_POSTGRES makes absence a failure, and may name the programs' folder."""
    named = os.environ.get("STEELYARD_POSTGRES")
    folders = [Path(named or "/nowhere"), *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    programs = next((folder for folder in folders if (folder / "initdb").is_file()), None)
    if programs is None:
        if named:
            pytest.fail("STEELYARD_POSTGRES is set, and PostgreSQL is not installed")
        pytest.skip("needs Debian's postgresql, or its programs' folder in STEELYARD_POSTGRES")
    with TemporaryDirectory() as folder:  # pytest's own are closed to other users
        cluster = Cluster(programs, folder)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


on_both = pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
