"""A featurizer that lives in the child, with every reply checked."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.causal.featurizers.checks import TOLERANCE, worst_miss
from steelyard.causal.sandbox.scripts import ScriptError, Scripts


@dataclass(frozen=True, eq=False)
class ScriptFeaturizer:
    """Base and source go to the script in separate steps, and each must come back whole."""

    scripts: Scripts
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
        missed = worst_miss(x, self.inverse_featurize(features, error))
        if not missed <= TOLERANCE:
            what = f"has a featurizer that does not invert at {self.site}"
            raise self.scripts.error(self.script, what, f"G(F(x)) misses x by {missed:.1%}")
        return features, error

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        given = {"features": self._outward(features)}
        given |= {} if error is None else {"error": error.float()}
        reply = self._step("invert", given)
        return self._checked(reply, "x", len(features), self.width).to(features)

    def forget(self) -> None:
        with suppress(ScriptError):
            self._step("forget", {})

    def _outward(self, x: Tensor) -> Tensor:
        return x.float()[:, None] if self.by_token else x.float()

    def _step(self, name: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self.scripts.step(self.script, name, {"key": self.key}, tensors).tensors

    def _checked(
        self, reply: Mapping[str, Tensor], name: str, rows: int, width: int | None
    ) -> Tensor:
        found = reply.get(name, torch.empty(0))
        leading = (rows, 1) if self.by_token else (rows,)
        if found.shape[:-1] != leading or width not in (None, found.shape[-1]):
            what = f"returned a tensor of the wrong shape at {self.site}"
            shapes = f"{name} is {list(found.shape)}, not {[*leading, width or 'n']}"
            raise self.scripts.error(self.script, what, shapes)
        if not all(x.is_floating_point() and x.float().isfinite().all() for x in reply.values()):
            what = f"returned numbers that are not finite floats at {self.site}"
            raise self.scripts.error(self.script, what, "")
        return found.reshape(rows, found.shape[-1])
