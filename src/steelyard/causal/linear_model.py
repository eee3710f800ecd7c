"""IOI's target: a logit difference that is linear in a token signal and a position signal."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from steelyard.causal.causal_model import Setting
from steelyard.causal.official import MODEL_CLASSES
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, read_json

FILE_NAME = "ioi_linear_params.json"
_SHORT_KEYS = dict(zip(MODEL_CLASSES.values(), ("gpt2", "qwen", "gemma", "llama"), strict=True))


class LinearModel(BaseModel, frozen=True):
    bias: FiniteFloat
    token_coeff: FiniteFloat
    position_coeff: FiniteFloat
    score: FiniteFloat | None = None
    """R² on the pairs that it was fitted to."""

    def __call__(self, label: Setting) -> float:
        token, position = label["token_signal"], label["position_signal"]
        return self.bias + self.token_coeff * token + self.position_coeff * position

    @classmethod
    def fit(cls, labels: Sequence[Setting], observed: Sequence[float]) -> Self:
        design = np.array([[1, run["token_signal"], run["position_signal"]] for run in labels])
        values = np.asarray(observed, dtype=np.float64)
        weights, _, rank, _ = np.linalg.lstsq(design, values)
        if rank < 3:
            raise SteelyardError(
                "IOI's linear model cannot be fitted, because these counterfactual sets do not "
                "vary the token and the position separately. Add a set, or give --coefficients."
            )
        spread = values.var()
        score = 1 - np.mean((values - design @ weights) ** 2) / spread if spread else None
        return cls(bias=weights[0], token_coeff=weights[1], position_coeff=weights[2], score=score)

    @classmethod
    def load(cls, path: StrPath, model_class: str) -> Self:
        """The entry of MIB's file for a transformers class, such as `GPT2LMHeadModel`."""
        file = as_path(path)
        record = read_json(file, limit_mb=1)
        entries = record if isinstance(record, dict) else {}
        keys = list(filter(None, (model_class, _SHORT_KEYS.get(model_class), "default")))
        by_key = {key.casefold(): entry for key, entry in entries.items()}
        entry = next((by_key[key.casefold()] for key in keys if key.casefold() in by_key), None)
        if entry is None:
            raise SteelyardError(
                f"{file} has no IOI coefficients for this model. They go under one of "
                f"{', '.join(keys)}; found {quote(', '.join(entries), 200)}."
            )
        try:
            return cls.model_validate(entry)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or model_class
            raise SteelyardError(f"{file}, {field}: {problem['msg']}.") from error
