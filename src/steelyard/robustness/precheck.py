"""Checking that a model meets the conditions of SCORE's leaderboard, before it is submitted."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, SteelyardError, first_line, quote
from steelyard.core.files import StrPath, as_path, decode, is_folder, read_bytes
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Provenance
from steelyard.robustness.options import PrecheckOptions
from steelyard.robustness.results import BENCHMARK, CHECKS, CheckStatus, Precheck


class _Finding(NamedTuple):
    status: CheckStatus
    message: str


# Configurations, indexes, vocabularies and chat templates; never weights or code.
_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")
_MAX_BYTES = 100 * 2**20


@dataclass(frozen=True)
class _ModelFiles:
    """A model's files without its weights, from a folder or from the hub."""

    name: str
    files: frozenset[str]
    """The names of the files at its top level."""
    folder: Path | None
    """A folder with at least the small files, or None if access to them was refused."""
    commit: str | None = None
    """The commit on the hub, or None for a user's folder."""
    private: bool = False
    gated: bool = False
    parameters: int | None = None
    """The number of parameters, as the hub counts them in the safetensors files."""


@accepts(PrecheckOptions)
def check_model(
    model: StrPath, revision: str | None = DECLARED, *, options: PrecheckOptions
) -> Precheck:
    """Check a model against the six conditions of SCORE's leaderboard.

    No weights are loaded, and none of the model's code is run. `details["checks"]` has the status
    and the reason of each check, and `details["passed"]` is false if any failed.

    Args:
        model: the hub id or the folder of a model, or of an adapter, whose base is checked too.
    """
    own_revision, _, base_revision = (revision or "").partition(":")
    repository = _open_repository(os.fspath(model), own_revision or None)
    name, commit = repository.name, repository.commit
    if _ADAPTER_CONFIG in repository.files and not repository.files & {_SINGLE, _INDEX}:
        found, parameters, base_commit = _check_adapter(repository, base_revision or None)
        commit = f"{commit or ''}:{base_commit}" if base_commit else commit
    elif base_revision:
        raise SteelyardError(f"{name} is no adapter, so its revision takes no colon.")
    else:
        found, parameters = _check_whole(repository)
    return Precheck(
        benchmark=BENCHMARK,
        scores={},
        details={
            "checks": {k: {"status": found[k].status, "message": found[k].message} for k in CHECKS},
            "passed": all(finding.status != "failed" for finding in found.values()),
            "parameters": parameters,
        },
        provenance=Provenance.of(
            ["robustness", "check", name], options, model=name, model_commit=commit
        ),
    )


def _check_whole(
    repository: _ModelFiles, tokenizer_folder: Path | None = None
) -> tuple[dict[str, _Finding], int | None]:
    """Return the findings on a whole model, and its number of parameters."""
    weights, parameters = _check_weights(repository)
    contents = _contents(repository, tokenizer_folder)
    return {"public": _public(repository), "safetensors": weights, **contents}, parameters


def _check_adapter(
    repository: _ModelFiles, base_revision: str | None
) -> tuple[dict[str, _Finding], int | None, str | None]:
    """Return the findings on an adapter with its base, and the base's size and commit."""
    from steelyard.models.adapters import WEIGHTS, Adapter

    found, folder = _check_whole(repository)[0], repository.folder
    found["safetensors"] = _Finding("passed", f"{WEIGHTS[0]} is there.")
    if WEIGHTS[0] not in repository.files:
        found["safetensors"] = _Finding("failed", f"There is no {WEIGHTS[0]}.")
    if folder is None:
        return found, None, None
    try:
        adapter = Adapter.read(folder / _ADAPTER_CONFIG, repository.name)
        # An adapter on the hub cannot count on a folder of this machine.
        is_local = repository.commit is None and os.path.lexists(adapter.base)
        revision = base_revision or (None if is_local else adapter.config.revision)
        # Whoever made the adapter chose its base, and must learn nothing through our token.
        token = None if repository.commit is None else False
        base = (
            _open_repository(adapter.base, revision)
            if is_local
            else _from_hub(adapter.base, revision, token)
        )
    except Exception as error:  # a broken config can fail in any of several libraries
        found["loads"] = _Finding("failed", f"The adapter does not load: {first_line(error)}")
        found["no_remote_code"] = _Finding("skipped", "The adapter does not load.")
        return found, None, None
    has_tokenizer = not isinstance(_attempt(_tokenizer, folder), Exception)
    of_base, parameters = _check_whole(base, folder if has_tokenizer else None)
    for key in ("loads", "no_remote_code", "public", "safetensors"):
        status, message = of_base[key]
        if key in ("loads", "no_remote_code") or status == "failed":
            found[key] = _Finding(status, f"Its base, {base.name}: {message}")
    return found, parameters, base.commit


def _open_repository(name: str, revision: str | None) -> _ModelFiles:
    path = as_path(name)
    if not os.path.lexists(path):
        return _from_hub(name, revision)
    if not is_folder(path):
        raise SteelyardError(f"{name} is a file. Name the model's folder.")
    if revision is not None:
        raise SteelyardError(f"{name} is a folder, so it has no revision to choose.")
    try:
        return _ModelFiles(name, frozenset(f.name for f in path.iterdir() if f.is_file()), path)
    except OSError as error:
        raise SteelyardError(f"Cannot read {name}: {error.strerror}.") from error


def _from_hub(name: str, revision: str | None, token: bool | None = None) -> _ModelFiles:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError

    try:
        info = HfApi(token=token).model_info(
            name, revision=revision, files_metadata=True, timeout=30
        )
        sizes = {f.rfilename: f.size or 0 for f in info.siblings or () if "/" not in f.rfilename}
        small = [file for file in sizes if file.endswith(_SMALL) and sizes[file] <= _MAX_BYTES]
        folder = _download(name, info.sha, small)
    except HFValidationError as error:
        raise SteelyardError(
            f"The model {quote(name, 200)} is neither a folder nor a hub id."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        at = f" at revision {revision}" if revision else ""
        raise DownloadError(
            f"Cannot read {name}{at} on the hub ({explain(error)}). Check the name and the "
            "network. If it is private or gated, it cannot be submitted; set HF_TOKEN to run the "
            "other checks."
        ) from error
    return _ModelFiles(
        name,
        frozenset(sizes),
        folder,
        commit=info.sha or revision or "main",
        private=bool(info.private),
        gated=bool(info.gated) or (folder is None and bool(small)),
        parameters=info.safetensors.total if info.safetensors else None,
    )


def _download(name: str, commit: str | None, files: list[str]) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    try:
        paths = [Path(hf_hub_download(name, file, revision=commit)) for file in files]
    except GatedRepoError:
        return None
    return paths[0].parent if paths else None


def _public(repository: _ModelFiles) -> _Finding:
    if repository.commit is None:
        return _Finding("skipped", "This is a folder. Upload it, then check its hub id.")
    if repository.private:
        return _Finding("failed", "The repository is private.")
    if repository.gated:
        return _Finding("failed", "The repository is gated, so not everyone can download it.")
    return _Finding("passed", "Anyone can download it.")


def _contents(repository: _ModelFiles, tokenizer_folder: Path | None) -> dict[str, _Finding]:
    if repository.folder is None:
        unread = _Finding("failed", "The repository has no config.json and no README.md.")
        if repository.gated:
            unread = _Finding("skipped", "Set HF_TOKEN to a token of an account that has access.")
        return dict.fromkeys(("loads", "no_remote_code", "licence", "model_card"), unread)

    loading = _check_loading(repository.folder, tokenizer_folder or repository.folder)
    return loading | _check_card(repository.folder / "README.md")


_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER_CONFIG = "adapter_config.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


def _check_weights(repository: _ModelFiles) -> tuple[_Finding, int | None]:
    """Check the weights' format from file names and headers, and count the parameters."""
    files, folder = repository.files, repository.folder
    if not files & {_SINGLE, _INDEX}:
        return _Finding("failed", _absent(files)), None
    shards = [_SINGLE]
    if _SINGLE not in files and folder is not None:
        try:
            shards = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = []
        if not shards:
            return _Finding("failed", f"{_INDEX} does not list the shards."), None
        if missing := [shard for shard in shards if shard not in files]:
            return _Finding(
                "failed", f"{_INDEX} names {quote(missing[0])}, which is missing."
            ), None
    count = repository.parameters
    if repository.commit is None and folder is not None:
        count = 0
        for shard in shards:
            try:
                count += _parameters(folder / shard)
            except (SafetensorError, OSError) as error:
                return _Finding("failed", f"{shard} is damaged: {first_line(error)}"), None
    if count == 0:
        return _Finding("failed", "The safetensors files hold no tensor."), None
    return _Finding("passed", f"{count:,} parameters" if count else "The files are there."), count


def _absent(files: frozenset[str]) -> str:
    if others := sorted(file for file in files if file.endswith(_OTHER_FORMATS)):
        return f"There is {others[0]} but no {_SINGLE}. Save the model again with save_pretrained."
    return f"There is no {_SINGLE}, and no index of shards."


def _parameters(shard: Path) -> int:
    with safe_open(shard, framework="numpy") as tensors:
        names = tensors.keys()
        return sum(prod(tensors.get_slice(name).get_shape()) for name in names)


# The length that Hugging Face's leaderboards ask of a card.
_SHORTEST = 200
_UNFILLED = "[More Information Needed]"

# Families of the hub's licence identifiers.
_OPEN = re.compile(
    r"(?:apache|mit|bsd|isc|[al]?gpl|mpl|epl|eupl|ecl|afl|osl|artistic|bsl|ncsa|zlib|unlicense|"
    r"wtfpl|cc0|pddl|odc-by|odbl|cdla|openmdw|postgresql|ms-pl|cc-by(?:-sa)?(?=-\d))(?:-.*)?"
)
_CLOSED = ("unknown", "proprietary", "none", "closed", "unlicensed", "all-rights-reserved")


def _check_card(readme: Path) -> dict[str, _Finding]:
    try:
        metadata, text = _read(readme)
    except SteelyardError as error:
        return {
            "licence": _Finding("failed", "There is no model card to name a licence."),
            "model_card": _Finding("failed", str(error)),
        }
    return {"licence": _licence(metadata), "model_card": _filled_in(text)}


def _read(readme: Path) -> tuple[dict[str, Any], str]:
    from huggingface_hub import ModelCard

    if not readme.is_file():
        raise SteelyardError("There is no README.md.")
    content, _ = decode(read_bytes(readme, limit_mb=5), readme)
    try:
        card = ModelCard(content, ignore_metadata_errors=True)
    except Exception as error:  # the YAML parser's, or the hub client's own
        raise SteelyardError(f"The header of README.md is broken: {first_line(error)}") from error
    return card.data.to_dict(), card.text


def _licence(metadata: dict[str, Any]) -> _Finding:
    stated = metadata.get("license") or []
    names = [str(name).strip().lower() for name in (stated if type(stated) is list else [stated])]
    if not names:
        return _Finding("failed", "Add a line such as `license: mit` to the header of README.md.")
    if closed := [name for name in names if name in _CLOSED]:
        return _Finding("failed", f"The licence is given as {quote(closed[0])}.")
    if all(_OPEN.fullmatch(name) for name in names):
        return _Finding("passed", ", ".join(names))
    name = metadata.get("license_name") or ", ".join(names)
    return _Finding("review", f"{quote(name)} is not a standard open licence; read its conditions.")


def _filled_in(text: str) -> _Finding:
    visible = re.sub(r"<!--.*?(?:-->|\Z)", "", text, flags=re.DOTALL)
    prose = [line.strip() for line in visible.splitlines() if not line.startswith("#")]
    length = sum(len(line) for line in prose if _UNFILLED not in line)
    if (blanks := visible.count(_UNFILLED)) > sum(map(bool, prose)) / 2:
        return _Finding("failed", f"README.md is still the template, with {blanks} fields empty.")
    if length < _SHORTEST:
        return _Finding("failed", f"README.md has {length} characters of text; write {_SHORTEST}.")
    return _Finding("passed", f"{length:,} characters of text")


def _check_loading(folder: Path, tokenizer_folder: Path) -> dict[str, _Finding]:
    if not (folder / "config.json").is_file():
        return {
            "loads": _Finding("failed", "There is no config.json."),
            "no_remote_code": _Finding("skipped", "There is no config.json."),
        }
    model, tokenizer = _attempt(_architecture, folder), _attempt(_tokenizer, tokenizer_folder)
    parts = {"model": model, "tokenizer": tokenizer}
    errors = {part: error for part, error in parts.items() if isinstance(error, Exception)}
    if not errors:
        template = "" if tokenizer.chat_template else "; it has no chat template"
        loads = _Finding("passed", f"{type(model).__name__}, {type(tokenizer).__name__}{template}")
        return {
            "loads": loads,
            "no_remote_code": _Finding("passed", "transformers has its classes."),
        }
    # transformers raises a plain ValueError for remote code, and names the argument in it.
    if remote := [part for part, error in errors.items() if "trust_remote_code" in str(error)]:
        reason = f"The {remote[0]} loads only with trust_remote_code=True."
        return {"loads": _Finding("failed", reason), "no_remote_code": _Finding("failed", reason)}
    part, error = next(iter(errors.items()))
    return {
        "loads": _Finding("failed", f"The {part} does not load: {first_line(error)}"),
        "no_remote_code": _Finding("skipped", f"The {part} does not load."),
    }


def _attempt(load: Callable[[Path], Any], folder: Path) -> Any:
    try:
        return load(folder)
    except Exception as error:  # a broken file can fail in any of several libraries
        return error


def _architecture(folder: Path) -> Any:
    from transformers import AutoConfig

    from steelyard.models.loading import empty_model

    # Eager attention, because a config may name a kernel that would be fetched and run.
    return empty_model(
        AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation="eager")
    )


def _tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Given no files, transformers makes up an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its files are missing.")
    return tokenizer
