"""Where a page's links lead: to the server's routes, or to the files of an export."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from urllib.parse import quote, urlencode

Value = str | int | Iterable[str] | None

_KEPT_SUFFIXES = (".css", ".js", ".svg", ".csv", ".json")


class Links:
    live = True
    """Whether there is a server behind the pages to take forms and filters."""

    def __call__(self, path: str, **query: Value) -> str:
        given = [(name, value) for name, value in query.items() if value]
        if not given:
            return quote(path)
        return f"{quote(path)}?{urlencode(given, doseq=True, safe='/')}"


class FileLinks(Links):
    """Every page is a file in one folder, so that a link is the same from anywhere."""

    live = False

    def __init__(self) -> None:
        self.files = {"/": "index.html"}
        """For each address that was linked to."""

    def __call__(self, path: str, **query: Value) -> str:
        address = super().__call__(path, **query)
        if address not in self.files:
            suffix = PurePosixPath(path).suffix
            if suffix not in _KEPT_SUFFIXES:
                suffix = ".html"
            plain = address.removesuffix(suffix)
            stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:80]
            if not re.fullmatch(r"(/[a-z0-9]+){1,3}", plain) or plain == "/index":
                stem += "-" + hashlib.sha256(address.encode()).hexdigest()[:10]
            self.files[address] = stem + suffix
        return self.files[address]
