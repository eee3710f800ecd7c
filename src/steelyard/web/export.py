"""The site as a folder of files, which any host can serve and a browser can open from disk."""

import asyncio
import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import httpx

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, make_folder, write_atomically
from steelyard.server.service import Server
from steelyard.web.application import create_app
from steelyard.web.rendering import Links

MANIFEST = ".steelyard-export"
"""Lists an export's files, so that the next one can remove the pages of rows since hidden."""


class FileLinks(Links):
    """Writes links as the names of files in one folder, and remembers each address's file."""

    live = False

    def __init__(self) -> None:
        self.files = {"/": "index.html"}

    def __call__(self, path: str, **query: str | int | Iterable[str] | None) -> str:
        address = super().__call__(path, **query)
        if address not in self.files:
            suffix = PurePosixPath(path).suffix
            suffix = suffix if suffix in (".css", ".js", ".svg", ".csv", ".json") else ".html"
            plain = address.removesuffix(suffix)
            # People link to these names, so they must not change. `safe_name` would give others.
            stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:80]
            if not re.fullmatch(r"(/[a-z0-9]+){1,3}", plain) or plain == "/index":
                stem += "-" + hashlib.sha256(address.encode()).hexdigest()[:10]
            self.files[address] = stem + suffix
        return self.files[address]


def export_site(server: Server, folder: StrPath) -> Path:
    """Write all that a visitor can reach without a form, and give the path of `index.html`."""
    target, links = as_path(folder), FileLinks()
    make_folder(target)
    manifest = target / MANIFEST
    if not manifest.is_file() and any(not path.name.startswith(".") for path in target.iterdir()):
        raise SteelyardError(f"{folder} holds files that are not an export. Give an empty folder.")
    before = set(manifest.read_text().split()) if manifest.is_file() else set()
    write_atomically(manifest, "\n".join(before))
    try:
        with ThreadPoolExecutor(1) as thread:  # this thread may have a loop, as in a notebook
            thread.submit(asyncio.run, _crawl(server, links, target)).result()
        for name in (before - {*links.files.values()}) & {path.name for path in target.iterdir()}:
            (target / name).unlink()
        before.clear()
    finally:
        write_atomically(manifest, "\n".join(sorted(before.union(links.files.values()))))
    return target / links("/")


async def _crawl(server: Server, links: FileLinks, target: Path) -> None:
    transport, done = httpx.ASGITransport(create_app(server, links)), set[str]()
    async with httpx.AsyncClient(transport=transport, base_url="http://export") as client:
        while waiting := links.files.keys() - done:
            for address in waiting:
                reply = await client.get(address)
                if reply.status_code not in (200, 404):  # a row can be hidden meanwhile
                    raise SteelyardError(f"Cannot export {address}: status {reply.status_code}.")
                write_atomically(target / links.files[address], reply.content)
            done |= waiting
