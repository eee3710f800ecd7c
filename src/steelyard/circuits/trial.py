"""What discovery and evaluation both begin with: checked options, tokens, and a checkpoint."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from steelyard.circuits import records
from steelyard.circuits.ablations import Vectors, constants_for, read_vectors
from steelyard.circuits.engine.batch import PatchSetup, TaskMetric
from steelyard.circuits.engine.runner import Runner
from steelyard.circuits.graph import Graph
from steelyard.core.checkpoint import Checkpoint, checkpointed
from steelyard.core.errors import require_at_least
from steelyard.core.result import Provenance, choose_protocol
from steelyard.models.batching import default_modes
from steelyard.models.decoder import Model
from steelyard.models.identity import fingerprint
from steelyard.tasks.pairs import Pair, Pairs
from steelyard.tasks.tokens import tokenise


class Trial:
    """One model on one set of pairs, under one ablation."""

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        *,
        ablation: str = "patching",
        vectors: Vectors | None = None,
        seed: int,
        batch_size: int | None,
        protocol: str,
        progress: bool,
    ) -> None:
        require_at_least("seed", seed, 0)
        require_at_least("batch size", batch_size, 1)
        self.protocol, self.graph = choose_protocol(protocol), Graph.of(model)
        self.model, self.ablation, self.seed = model, ablation, seed
        self.runner = Runner(model, batch_size, progress)
        self._file, self._vectors = vectors, read_vectors(ablation, vectors, self.graph)
        self.pairs = Pairs.of(pairs)
        self.tokens = tokenise(model, self.pairs, self.protocol)

    @cached_property
    def keys(self) -> list[str]:
        """Of each pair's clean tokens: a prompt with another counterfactual is no new prompt."""
        prompts = (json.dumps(pair.clean).encode() for pair in self.tokens.kept)
        return [hashlib.sha256(prompt).hexdigest()[:12] for prompt in prompts]

    @contextmanager
    def running(self, work: object | None) -> Iterator[Runner]:
        """A runner that can resume. `work` says what is run; None is never resumed."""
        model = self.model
        key = [work, model.name, model.dtype_name, self.ablation, self._hash, self.tokens.kept]
        resumable = checkpointed(key, partial(fingerprint, model.decoder))
        with (
            default_modes(model.decoder.device),
            nullcontext(Checkpoint()) if work is None else resumable as checkpoint,
        ):
            yield Runner(model, self.runner.batch_size, self.runner.progress, checkpoint)

    def setup(self, metric: TaskMetric, runner: Runner) -> PatchSetup:
        constants = constants_for(self.ablation, self._vectors, self.tokens.kept, runner)
        return PatchSetup(self.model.decoder, constants, metric)

    def provenance(self, words: list[str] | None, options: dict[str, Any]) -> Provenance:
        """`words` follow `steelyard circuits` in the command, and `options` are its own flags."""
        options = options | {"batch_size": self.runner.batch_size}
        if isinstance(self._file, Tensor):
            words = None
        elif self._file is not None:
            options["ablation_file"] = os.fspath(self._file)
        found = records.provenance(
            self.model,
            self.pairs,
            self.tokens,
            words=words,
            options=options,
            seed=self.seed,
            protocol=self.protocol,
        )
        if self._hash:
            found.settings["ablation_hash"] = self._hash
        return found

    @property
    def _hash(self) -> str | None:
        return (
            None
            if self._vectors is None
            else hashlib.sha256(self._vectors.numpy().tobytes()).hexdigest()
        )
