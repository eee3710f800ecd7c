"""The options of the leaderboard's commands. Importing them loads no database or HTTP library."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from platformdirs import user_data_path
from pydantic import Field, PositiveInt, field_validator

from steelyard.core.errors import quote
from steelyard.core.files import as_path
from steelyard.core.options import Options

FreeText = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


class HomeOptions(Options):
    """Which server an operator's command works on."""

    heading = "Server"

    home: Annotated[str | None, Parameter(env_var="STEELYARD_HOME")] = None
    """The server's folder. By default, `steelyard/server` in your user data folder."""
    database: Annotated[str | None, Parameter(env_var="STEELYARD_DATABASE")] = None
    """The database, as `postgresql://USER:PASSWORD@HOST/NAME`. By default, the one that the config
    names, or else SQLite in the home."""

    @property
    def folder(self) -> Path:
        """The home that is named, or else the default one."""
        return as_path(self.home) if self.home else user_data_path("steelyard") / "server"


class ServeOptions(Options):
    """Where a server listens, and where its jobs run."""

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes a free one."""
    host: str = "127.0.0.1"
    """The network address to listen on."""
    jobs: bool = True
    """Run the queue's jobs as well as serving pages."""
    cluster: str | None = None
    """Run the jobs on the workers of this Dask scheduler, such as tcp://10.0.0.1:8786."""
    root_path: str | None = None
    """The path, such as /mib, under which a proxy shows the site and which that proxy strips."""
    proxy: str | None = None
    """The addresses or networks of the proxies that may say who a visitor is, with commas between.
    By default, only a proxy on this machine may."""

    @field_validator("root_path")
    @classmethod
    def _plain_path(cls, given: str | None) -> str | None:
        path = f"/{(given or '').strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
            raise ValueError(
                "--root-path takes a path such as /mib, in letters, digits, dots, hyphens and "
                f"underscores, not {quote(given)}."
            )
        return path or None

    @field_validator("proxy")
    @classmethod
    def _networks(cls, given: str | None) -> str | None:
        try:
            found = [ipaddress.ip_network(one.strip()) for one in given.split(",")] if given else []
        except ValueError:
            raise ValueError(
                f"--proxy takes IP addresses, or networks such as 10.0.0.0/24, not {quote(given)}."
            ) from None
        return ",".join(map(str, found)) or None


class ImportOptions(Options):
    """How imported results appear on their board."""

    name: FreeText = None
    """Put all the results in the row of this name."""
    description: FreeText = None
    """A description to show with each row."""
    origin: str = "imported"
    """Where the rows are said to come from: imported, self-reported or 'run here'."""
    baseline: bool = False
    """Mark the rows as baselines."""
    private: bool = False
    """Treat the results' items as private, and publish only rounded scores."""
    parameters: Annotated[int | None, Field(ge=1, le=10**15)] = None
    """The model's number of parameters."""
    licence: str | None = None
    """The model's licence."""


class ClientOptions(Options):
    """Which server a submitter's command calls, and as whom."""

    heading = "Server"

    server: Annotated[str | None, Parameter(env_var="STEELYARD_SERVER")] = None
    """The server's address. By default, http://127.0.0.1:8000."""
    token: Annotated[str | None, Parameter(env_var="STEELYARD_TOKEN")] = None
    """Your account's token, from the site's /signup page or from its operator."""


class SubmitOptions(ClientOptions):
    """How a submission is named, and whether it is only tried out."""

    name: FreeText = None
    """The name of the row. By default, the name of the folder, the file or the model."""
    description: FreeText = None
    """A description to show with the row."""
    revision: FreeText = None
    """The branch, tag or commit to take from the hub."""
    check: bool = False
    """Send nothing, but make the server's check on this machine, and list every problem."""
    dry_run: bool = False
    """Send nothing, but check and score the submission on this machine, on public data."""
    data: str | None = None
    """The data of a dry run: starter, open or official."""
    limit: PositiveInt | None = None
    """The number of items in each cell of a dry run."""
