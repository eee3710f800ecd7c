"""The site as a folder of files, which any host can serve and a browser can open from disk."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, make_folder, write_atomically
from steelyard.server.service import Server
from steelyard.web.application import create_app
from steelyard.web.links import FileLinks

MANIFEST = ".steelyard-export"
"""Lists an export's files, so that the next one removes the pages of rows since hidden."""


def export_site(server: Server, folder: StrPath) -> Path:
    """Write all that a visitor can reach without a form, and give the path of `index.html`."""
    target = as_path(folder)
    make_folder(target)
    manifest = target / MANIFEST
    if not manifest.is_file() and any(not path.name.startswith(".") for path in target.iterdir()):
        raise SteelyardError(f"{folder} holds files that are not an export. Give an empty folder.")
    before = set(manifest.read_text().split()) if manifest.is_file() else set()
    write_atomically(manifest, "\n".join(before))
    links = FileLinks()
    try:
        with ThreadPoolExecutor(1) as thread:  # this one may have a loop, as in a notebook
            thread.submit(asyncio.run, _crawl(server, links, target)).result()
        for path in [path for path in target.iterdir() if path.name in before]:
            if path.name not in links.files.values():
                path.unlink()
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
