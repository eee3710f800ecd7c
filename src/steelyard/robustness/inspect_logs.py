"""Reading the `.eval` and `.json` logs of Inspect, without Inspect.

An `.eval` log is a zip archive of JSON files: a header, and one file for each sample and epoch.
"""

import json
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.files import read_json
from steelyard.core.hashing import digest
from steelyard.core.progress import Advance
from steelyard.models.generation import Failure, Outcome, Response
from steelyard.robustness.logs import (
    USE_A_GRADER,
    Log,
    Sample,
    UngradableError,
    reading,
    request_of,
)
from steelyard.robustness.questions import as_text
from steelyard.robustness.recorded import finish_of, letter_of, natural_order

MAX_JSON_MB = 2048
MAX_MEMBER_MB = 256
MAX_UNPACKED_MB = 32 * 1024
MAX_EPOCHS = 1000

_ZSTANDARD = 93
_HEADERS = ("header.json", "_journal/start.json")  # a log that was killed has only the second
# The scorers that compare a reply with its target, and call it right or wrong.
_SCORERS = ("choice", "match", "includes", "pattern", "answer", "exact", "math")
_SETTINGS = {
    "max_new_tokens": "max_tokens",
    **{name: name for name in ("temperature", "top_p", "top_k", "reasoning_effort")},
}
# These settings change how requests are sent, and not what is asked.
_TRANSPORT = ("seed", "cache", "batch", "connections", "retries", "timeout", "stream")

_Json = Mapping[str, Any]


def inspect_log(path: Path, *, has_grader: bool) -> Log:
    """Read a log's header. With the user's own grader, the log's scorer does not matter."""
    with reading(path):
        header = _header(path)
        task, plan = header["eval"], header.get("plan") or {}
        config = {**(task.get("model_generate_config") or {}), **(plan.get("config") or {})}
        steps = [[step["solver"], step.get("params")] for step in plan.get("steps") or ()]
        asked = {name: v for name, v in config.items() if not any(t in name for t in _TRANSPORT)}
        status = header.get("status", "started")
        scorers = [str(scorer["name"]) for scorer in task.get("scorers") or ()]
        return Log(
            path=path,
            program="Inspect",
            version=str((task.get("packages") or {}).get("inspect_ai", "")),
            task=str(task["task"]).rpartition("/")[2],
            model=str(task["model"]),
            stamp=str(task.get("created")),
            setup={**asked, **(task.get("task_args") or {}), "solver": steps},
            seed=config.get("seed"),
            settings={ours: config.get(theirs) for ours, theirs in _SETTINGS.items()},
            samples=partial(_samples, path, scorers, has_grader),
            unfinished=None if status == "success" else f"its status is {quote(status)}",
        )


def _header(path: Path) -> Any:
    if not _is_archive(path):
        return read_json(path, limit_mb=MAX_JSON_MB)
    with _archive(path) as archive:
        for name in (name for name in _HEADERS if name in archive.NameToInfo):
            return _member(archive, archive.getinfo(name))
    raise SteelyardError(f"{path} is a zip archive, but no log of Inspect.")


def _records(path: Path, advance: Advance) -> Iterator[_Json]:
    if not _is_archive(path):
        yield from read_json(path, limit_mb=MAX_JSON_MB).get("samples") or ()
        advance(path.stat().st_size)
        return
    with _archive(path) as archive:
        # By name, since a sample that was tried again is there twice and the later one counts.
        for name, member in archive.NameToInfo.items():
            if name.startswith("samples/") and name.endswith(".json"):
                yield _member(archive, member)
            advance(member.compress_size)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".eval"


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    import pyarrow

    damage = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, pyarrow.ArrowException)
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = [member.file_size / 2**20 for member in archive.infolist()]
            if max(sizes, default=0) > MAX_MEMBER_MB or sum(sizes) > MAX_UNPACKED_MB:
                raise SteelyardError(
                    f"{path} unpacks to more than the limit of {MAX_MEMBER_MB} MB a sample, or "
                    f"{MAX_UNPACKED_MB // 1024} GB in all."
                )
            yield archive
    except (*damage, OSError, NotImplementedError, RuntimeError) as error:
        raise SteelyardError(
            f"{path} is not a whole log of Inspect: {first_line(error)}"
        ) from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """Unpack one JSON file, to no more than the size that the archive states."""
    if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(member) as file:
            return json.loads(file.read(member.file_size))
    if member.compress_type != _ZSTANDARD or archive.fp is None:
        raise NotImplementedError(f"its compression has the unknown number {member.compress_type}")
    import pyarrow

    # Before Python 3.14, zipfile cannot unpack Zstandard. The data follow a header of 30 bytes,
    # which ends with the lengths of two more fields.
    archive.fp.seek(member.header_offset + 26)
    archive.fp.seek(sum(struct.unpack("<HH", archive.fp.read(4))), 1)
    packed = archive.fp.read(min(member.compress_size, MAX_MEMBER_MB * 2**20))
    data = pyarrow.decompress(packed, member.file_size, "zstd", asbytes=True)
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} fails its checksum")
    return json.loads(data)


def _samples(
    path: Path, scorers: Sequence[str], has_grader: bool, advance: Advance
) -> list[Sample]:
    samples = []
    with reading(path):
        for record in _records(path, advance):
            named = [name.rpartition("/")[2] for name in (*scorers, *(record.get("scores") or ()))]
            scorer = next((name for name in named if name in _SCORERS), None)
            if named and not (scorer or has_grader):
                raise UngradableError(
                    f"its scorer, {quote(named[0])}, is not known to compare a reply with a short "
                    f"answer, and may use a rubric or run code. {USE_A_GRADER}"
                )
            with reading(f"{path}, sample {quote(record.get('id'))}"):
                samples.append(sample := _sample(record, scorer))
            if scorer == "choice" and not letter_of("".join(sample.targets)):
                raise UngradableError(f"sample {sample.id} does not have just one right option")
    # They are written as they finish.
    return sorted(samples, key=lambda sample: (natural_order(sample.id), sample.number))


def _sample(record: _Json, scorer: str | None) -> Sample:
    asked, target = record["input"], record["target"]
    if isinstance(asked, list):
        asked = next((m["content"] for m in reversed(asked) if m["role"] == "user"), "")
    options = tuple(map(as_text, record.get("choices") or ()))
    if record["epoch"] not in range(1, MAX_EPOCHS + 1):
        raise ValueError(f"its epoch should be from 1 to {MAX_EPOCHS:,}")
    metadata = record.get("metadata") or {}
    score = (record.get("scores") or {}).get(scorer)
    chat = [(m["role"], _text(m["content"], record)) for m in record.get("messages") or ()]
    return Sample(
        id=as_text(record["id"]),
        number=int(record["epoch"]),
        identity=digest([asked, sorted(options)]),
        text=_text(asked, record),
        options=options,
        targets=tuple(filter(None, map(as_text, target if isinstance(target, list) else [target]))),
        subject=as_text(metadata.get("subject") or metadata.get("category")),
        outcome=_outcome(record),
        request=request_of(chat),
        verdict=score["value"] in ("C", 1) if score else None,
    )


def _outcome(record: _Json) -> Outcome:
    if error := record.get("error"):
        return Failure("rejected", str(error["message"]).strip().partition("\n")[0][:300])
    if record.get("invalidation"):
        return Failure("rejected", "The log marks the sample as invalid.")
    output = record["output"]
    choice: _Json = next(iter(output.get("choices") or ()), {})
    if not choice and not record.get("limit"):
        return Failure("rejected", "The log has no output for the sample.")
    content = choice["message"]["content"] if choice else ""
    reasoning = _text(content, record, "reasoning")
    usage = output.get("usage") or {}
    tokens = [usage.get(f"{name}_tokens") for name in ("input", "output", "reasoning")]
    if not all(isinstance(n, int | None) for n in tokens):
        raise ValueError("its usage should count tokens")
    return Response(
        # A solver may have rewritten the completion, and that is what Inspect's scorers read.
        _text(output.get("completion") or content, record),
        "length" if record.get("limit") else finish_of(choice.get("stop_reason") or ""),
        prompt_tokens=tokens[0],
        new_tokens=tokens[1],
        reasoning=reasoning or None,
        thinking_tokens=tokens[2],
    )


def _text(content: str | Sequence[_Json], record: _Json, kind: str = "text") -> str:
    """Join the parts of a message that are of one kind. A long one may be kept as an attachment."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    # Reasoning that is redacted is ciphertext, and may come with a summary.
    found = (p.get("summary" if p.get("redacted") else kind) for p in parts if p["type"] == kind)
    attached: Mapping[str, str] = record.get("attachments") or {}
    return "\n".join(
        attached.get(text.removeprefix("attachment://"), text) for text in filter(None, found)
    )
