"""Running a server in the foreground: its socket, its log and its shutdown."""

import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import uvicorn

from steelyard.core.errors import SteelyardError
from steelyard.server.jobs.dispatcher import Executors
from steelyard.server.service import Server
from steelyard.server.store.states import log

_LOG_BYTES = 10 * 2**20


def serve(
    server: Server,
    app: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    jobs: bool = True,
    executors: Executors | None = None,
) -> None:
    """Serve the ASGI `app` until Ctrl-C or SIGTERM. Port 0 takes a free one."""
    with _listen(host, port) as listener, _logging_to(server.home.logs / "server.log"):
        address = f"[{host}]" if ":" in host else host
        log.info("Home %s, database %s", server.home.folder, server.database)
        if not server.accounts.listing().rows:
            log.info("Nobody can submit yet. Issue a token with: steelyard admin add-account NAME")
        log.info("Serving at http://%s:%d", address, listener.getsockname()[1])
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
        # uvicorn raises the signal again when it has stopped, which would skip our own stop.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                if jobs:
                    server.start(executors)
                uvicorn.Server(config).run([listener])
        finally:
            server.stop()
            signal.signal(signal.SIGTERM, usual)
            log.info("Stopped")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SteelyardError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from error
    # Connections inherit this. asyncio would leave it off, and each reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    form = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    form.converter = time.gmtime
    file = RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=5, encoding="utf-8")
    root, handlers = logging.getLogger(), (logging.StreamHandler(), file)
    logging.getLogger("steelyard").setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(form)
        root.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()
