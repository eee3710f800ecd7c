"""A hub address, held to its commit. Requests go only to the hub that the operator configured."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from steelyard.core.board import Form
from steelyard.core.downloads import explain
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.sources import UNPRINTABLE, hub_address
from steelyard.server.config import Limits
from steelyard.server.content.archives import MB
from steelyard.server.refusals import BadInput, TooLarge, Unavailable


@dataclass(frozen=True)
class Resolved:
    address: str
    commit: str
    parameters: int | None
    licence: str | None


def resolve(form: Form, address: str, revision: str, limits: Limits) -> Resolved:
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import HFValidationError

    repo, revision, folder = _parse(form, address, revision, constants.ENDPOINT)
    unknown = BadInput(
        f"The hub has no public model repository {quote(repo)} with a revision {quote(revision)}."
    )
    try:
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=30)
    except Exception as error:  # the HTTP clients share no base class
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, HFValidationError) or status in (400, 401, 403, 404):
            raise unknown from error
        raise Unavailable(
            f"The server cannot reach the hub ({explain(error)}). Try again later."
        ) from error
    if info.private or not info.sha:  # the operator's own token may open private ones
        raise unknown
    if form == "repository":
        files = [f for f in info.siblings or () if folder in PurePosixPath(f.rfilename).parents]
        if not files:
            raise BadInput(f"The repository {repo} has no files in {quote(str(folder))}.")
        if len(files) > limits.files or sum(f.size or 0 for f in files) > limits.unpacked_mb * MB:
            raise TooLarge(
                f"{quote(address)} is past this server's limit of {limits.files:,} files and "
                f"{limits.unpacked_mb:,} MB. Name the submission's own folder."
            )
        return Resolved(str(info.id / folder), info.sha, None, None)
    licence = info.card_data.get("license") if info.card_data else None
    if isinstance(licence, list):
        licence = ", ".join(map(str, licence))
    parameters = info.safetensors.total if info.safetensors else None
    return Resolved(info.id, info.sha, parameters, str(licence)[:100] if licence else None)


def _parse(
    form: Form, address: str, revision: str, endpoint: str
) -> tuple[str, str, PurePosixPath]:
    example = "OWNER/NAME" if form == "model" else "OWNER/NAME or OWNER/NAME/tree/REVISION/FOLDER"
    wrong = BadInput(f"{quote(address)} is not an address on the hub, such as {example}.")
    if len(address + revision) > 1000 or UNPRINTABLE.search(address + revision):
        raise wrong
    parts = address.strip("/").split("/")
    plain = "://" not in address and len(parts) > 2 and parts[2] not in ("tree", "blob")
    try:
        repo, named, folder = hub_address(
            "/".join([*parts[:2], "tree/main", *parts[2:]]) if plain else address.rstrip("/"),
            endpoint,
            lambda path: False,
        )
    except SteelyardError as error:
        raise wrong from error
    if ".." in folder.parts or folder.is_absolute() or (form == "model" and folder.parts):
        raise wrong
    if revision and named not in ("main", revision):
        raise BadInput(f"The address names the revision {quote(named)}, not {quote(revision)}.")
    if ".." in (revision := revision or named):
        raise BadInput(f"{quote(revision)} is not a revision.")
    return repo, revision, folder
