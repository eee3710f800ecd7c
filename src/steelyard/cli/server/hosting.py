"""`steelyard serve`, and the options that name a server's home."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

import steelyard
from steelyard.cli import options as o
from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path
from steelyard.core.progress import note

if TYPE_CHECKING:
    from steelyard.server import Server

app = Typer()

Home = Annotated[
    Path | None,
    Option(
        "--home",
        envvar="STEELYARD_HOME",
        help="The server's folder; by default one in your user data folder.",
    ),
]
Database = Annotated[
    str | None,
    Option(
        "--database",
        envvar="STEELYARD_DATABASE",
        help="postgresql://USER:PASSWORD@HOST/NAME; by default the config's, or SQLite.",
    ),
]


def home_folder(home: Path | None) -> Path:
    from platformdirs import user_data_path

    return as_path(home) if home else user_data_path("steelyard") / "server"


def open_server(home: Path | None, database: str | None, *, make: bool = False) -> "Server":
    from steelyard.app.registry import boards
    from steelyard.server.home import Home

    folder = home_folder(home)
    is_new = not Home(folder).is_furnished
    if is_new and not make:
        raise SteelyardError(f"{folder} is not a server's home. Name one with --home.")
    server = steelyard.server.Server(folder, boards(), database=database)
    if is_new:
        note(f"Made a new home. Its settings are in {server.home.config}")
    return server


@app.command()
def serve(
    home: Home = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    database: Database = None,
    jobs: Annotated[bool, Option(help="Whether this server also runs the queue's jobs.")] = True,
    cluster: o.Cluster = None,
) -> None:
    """Host the leaderboards, take submissions and score them."""
    from steelyard.core.executor import executors_at
    from steelyard.web import create_app

    with open_server(home, database, make=True) as server:
        steelyard.server.serve(
            server,
            create_app(server),
            host=host,
            port=port,
            jobs=jobs,
            executors=None if cluster is None else executors_at(cluster),
        )
