"""Causal submissions in MIB's layout, written as its library writes them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.parametrizations import orthogonal

from tests.support import planted

IOI = "ioi_task_GPT2LMHeadModel_output_token"
RAVEL = "ravel_task_GPT2LMHeadModel_Country"
MCQA = "4_answer_MCQA_GPT2LMHeadModel_answer_pointer"
HEAD = "AttentionHead(Layer-7,Head-3,Token-all)"
STREAM = "ResidualStream(Layer-0,Token-last_token)"
SUBSPACE = ("SubspaceFeaturizerModule", "SubspaceInverseFeaturizerModule")
IDENTITY = ("IdentityFeaturizerModule", "IdentityInverseFeaturizerModule")
COEFFICIENTS = {"bias": 0.1, "token_coeff": 0.7, "position_coeff": 2.0}


def rotation(width, k, seed=0):
    return torch.linalg.qr(torch.randn(width, k, generator=torch.Generator().manual_seed(seed))).Q


def parametrized(matrix):
    """The state dict of a module that keeps `matrix` as torch's orthogonal layer `rotate`."""
    layer = nn.Module()
    layer.weight = nn.Parameter(matrix.clone())
    return nn.ModuleDict({"rotate": orthogonal(layer)}).state_dict()


def write_site(cell, site, classes=IDENTITY, state=None, indices=None, n_features=None, **config):
    cell.mkdir(parents=True, exist_ok=True)
    info = {
        "featurizer_class": classes[0],
        "inverse_featurizer_class": classes[1],
        "n_features": n_features,
        "additional_config": config,
    }
    for role in ("featurizer", "inverse_featurizer"):
        torch.save({"model_info": info, "state_dict": state or {}}, cell / f"{site}_{role}")
    (cell / f"{site}_indices").write_text(json.dumps(indices))


def write_subspace(cell, site, matrix, indices=None):
    state, k = parametrized(matrix), matrix.shape[1]
    write_site(cell, site, SUBSPACE, state, indices, k, rotation_matrix=matrix, requires_grad=True)


def write_ioi(folder):
    write_subspace(folder / IOI, HEAD, rotation(64, 4), [0, 2])
    (folder / "ioi_linear_params.json").write_text(json.dumps({"gpt2": COEFFICIENTS}))
    return folder


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@dataclass
class Chooser:
    """A saved model whose pointer lies in `pointer` at `STREAM`, and rows that it answers."""

    model: Path
    rows: Path
    pointer: torch.Tensor

    @classmethod
    def save(cls, folder):
        made = planted.chooser()
        made.model.module.save_pretrained(folder / "chooser")
        made.model.tokenizer.save_pretrained(folder / "chooser")
        lines = (json.dumps(row) + "\n" for row in planted.choice_rows(8, seed=1))
        (folder / "rows.jsonl").write_text("".join(lines))
        return cls(folder / "chooser", folder / "rows.jsonl", made.subspace("pointer"))

    @property
    def flags(self):
        return "--model", self.model, "--data", self.rows
