"""Presents a submission's scripts as featurizers and positions, and checks all that they return."""

import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, TypeGuard

import torch
from torch import Tensor

from steelyard.causal.cells import mib_task_name
from steelyard.causal.featurizers import TOLERANCE, inversion_error
from steelyard.causal.options import CodePolicy
from steelyard.causal.sandbox.process import (
    AnswerChild,
    SandboxProcess,
    ScriptStopped,
    why_unavailable,
)
from steelyard.causal.sandbox.wire import WireMessage
from steelyard.causal.tasks.task import CausalTask, Encode, Position, Setting
from steelyard.core.errors import SteelyardError, first_line, quote


class ScriptError(SteelyardError):
    """Says that a script failed. `what` completes a sentence that begins with its name."""

    def __init__(self, script: str, what: str) -> None:
        super().__init__(f"{script} {what}.")
        self.script, self.what = script, what


def check_runnable(script: str, policy: CodePolicy) -> None:
    """Raise if the script is not trusted and no sandbox can be started here."""
    if not policy.trusted and (reason := why_unavailable()):
        raise SteelyardError(
            f"{script} is code, and there is no sandbox to run it in: {reason}. If you trust "
            "its author with all that you can read and write, pass --trust-code."
        )


@contextmanager
def start_host(
    files: Mapping[PurePosixPath, Path], policy: CodePolicy, *, tokenizes: bool
) -> Iterator["ScriptHost"]:
    """Start a process on copies of `files`, so even trusted code leaves no trace beside them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="steelyard-"))).resolve()
        (folder / "sites").mkdir()
        for name, file in files.items():
            (folder / "scripts" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / "scripts" / name)
        child = SandboxProcess(folder, policy)
        stack.callback(child.close)
        try:
            child.start(tokenizes)
        except ScriptStopped as stop:
            said = _plain(child.printed.decode(errors="replace"))
            raise SteelyardError(f"The Python that runs scripts {stop}: {said}") from None
        yield ScriptHost(child, folder)


class ScriptHost:
    """Asks the sandboxed process to import scripts and to run their functions."""

    def __init__(self, child: SandboxProcess, folder: Path) -> None:
        self._child, self._folder = child, folder

    def run(self, script: str) -> None:
        """Import a script."""
        self.step(script, "run_script", {"script": script})

    def build(self, script: str, files: Mapping[str, Path], width: int) -> str:
        """Rebuild the featurizer that these archives hold, and return its key."""
        key = secrets.token_hex(8)
        copies = [
            shutil.copyfile(file, self._folder / "sites" / f"{key}_{role}")
            for role, file in files.items()
        ]
        try:
            self.step(script, "build", {"script": script, "key": key, "width": width})
        finally:
            for copy in copies:
                copy.unlink(missing_ok=True)
        return key

    def positions(
        self, script: str, task: CausalTask, tokenizer: Callable[[], Any]
    ) -> dict[str, Position]:
        """Return the script's positions by id. They stay valid until the next call."""
        model = task.causal_model

        def answer(asked: dict[str, Any]) -> dict[str, Any]:
            if asked["ask"] == "tokenizer":
                return {"answer": saved()}
            try:
                return {"answer": model.run(asked["setting"])}
            except Exception as error:  # mechanisms may raise anything on a stranger's input
                return {"refusal": f"run_forward cannot run this input: {first_line(error)}"}

        @cache
        def saved() -> str:
            name = f"tokenizer-{secrets.token_hex(8)}"
            with self._child.paused():
                tokenizer().save_pretrained(self._folder / name)
            return name

        @cache  # so a prompt's position cannot depend on the prompt that it is paired with
        def indices(name: str, inputs: str) -> Any:
            fields = {"position": name, "setting": json.loads(inputs)}
            return self.step(script, "index", fields, answer=answer).fields.get("indices")

        def position(name: str, setting: Setting, encode: Encode) -> list[int]:
            inputs = {key: value for key, value in setting.items() if key not in model.mechanisms}
            found = indices(name, json.dumps(inputs, default=str))
            length = len(encode(setting["raw_input"]))
            inside = _is_list(found, int) and all(-length <= index < length for index in found)
            if not inside or not found or len({index % length for index in found}) < len(found):
                what = "gave a position that is not distinct tokens of the prompt"
                raise self.error(script, what, f"{name} is {quote(found)}, among {length}")
            return found

        fields = {"script": script, "task": mib_task_name(task.name), "variables": model.variables}
        ids = self.step(script, "list_positions", fields, answer=answer).fields.get("ids")
        if not _is_list(ids, str) or len(set(ids)) < len(ids):
            raise self.error(script, "did not give each position an id of its own", quote(ids))
        return {name: partial(position, name) for name in ids}

    def step(
        self,
        script: str,
        name: str,
        fields: Mapping[str, Any],
        tensors: Mapping[str, Tensor] | None = None,
        answer: AnswerChild | None = None,
    ) -> WireMessage:
        """Run one method of `ChildSteps`, and turn any failure into a `ScriptError`."""
        try:
            message = WireMessage({"step": name, **fields}, tensors or {})
            reply = self._child.call(message, answer)
        except ScriptStopped as stop:
            said = self._child.printed.decode(errors="replace").strip().rpartition("\n")[2]
            raise self.error(
                script, str(stop), said and f"its last line was {quote(said)}"
            ) from None
        policy = self._child.policy
        if reply.fields.get("out_of_memory") and not policy.trusted:
            what = f"asked for more than {policy.memory_gb:g} GB of memory (--code-memory)"
            raise self.error(script, what, "")
        if "raised" in reply.fields:
            raise self.error(script, "raised an error", str(reply.fields["raised"]))
        return reply

    def error(self, script: str, what: str, detail: str) -> ScriptError:
        """Word an error. `detail` is anything that the script had a say in, and may be withheld."""
        if self._child.policy.private:
            return ScriptError(script, f"{what}; the data is private, so no more is shown")
        return ScriptError(script, f"{what}: {_plain(detail)}" if detail else what)


def _is_list(value: Any, kind: type) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _plain(text: str) -> str:
    """Strip a stranger's text of anything that could drive the terminal."""
    return "".join(c for c in " ".join(text.split())[:600] if c.isprintable()).rstrip(".")


@dataclass(frozen=True, eq=False)
class ScriptFeaturizer:
    """Calls a featurizer in the sandbox. Bases and sources go apart, and each must invert."""

    host: ScriptHost
    script: str
    key: str
    site: str
    width: int
    by_token: bool
    """MIB hands heads over as [batch, tokens, width]; here each token is a batch's item."""
    n_parameters: int

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        reply = self._step("featurize", {"x": self._outward(x)})
        features = self._checked(reply, "features", len(x), None).to(x)
        error = reply["error"].to(x) if "error" in reply else None
        missed = inversion_error(x, self.inverse_featurize(features, error))
        if not missed <= TOLERANCE:
            what = f"has a featurizer that does not invert at {self.site}"
            raise self.host.error(self.script, what, f"G(F(x)) misses x by {missed:.1%}")
        return features, error

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        given = {"features": self._outward(features)}
        given |= {} if error is None else {"error": error.float()}
        reply = self._step("invert", given)
        return self._checked(reply, "x", len(features), self.width).to(features)

    def forget(self) -> None:
        """Let the process free the featurizer."""
        with suppress(ScriptError):
            self._step("forget", {})

    def _outward(self, x: Tensor) -> Tensor:
        return x.float()[:, None] if self.by_token else x.float()

    def _step(self, name: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self.host.step(self.script, name, {"key": self.key}, tensors).tensors

    def _checked(
        self, reply: Mapping[str, Tensor], name: str, rows: int, width: int | None
    ) -> Tensor:
        found = reply.get(name, torch.empty(0))
        leading = (rows, 1) if self.by_token else (rows,)
        if found.shape[:-1] != leading or width not in (None, found.shape[-1]):
            what = f"returned a tensor of the wrong shape at {self.site}"
            shapes = f"{name} is {list(found.shape)}, not {[*leading, width or 'n']}"
            raise self.host.error(self.script, what, shapes)
        if not all(x.is_floating_point() and x.float().isfinite().all() for x in reply.values()):
            what = f"returned numbers that are not finite floats at {self.site}"
            raise self.host.error(self.script, what, "")
        return found.reshape(rows, found.shape[-1])
