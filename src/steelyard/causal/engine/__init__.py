"""Interchange interventions: the patched runs of a model on pairs of prompts.

1. A `PatchPlan` lists the patched runs, called branches, to make for every pair (`plans`).
2. An `Engine` records what the patches will read, and runs the branches. There is one for our
   decoder (`cached`), and one for a model that only transformers can run (`hooks`).
3. `PatchRunner` cuts long work into batches that fit in memory, and makes it resumable (`running`).
"""

from steelyard.causal.engine.plans import (
    PADDING,
    Branch,
    Branches,
    PatchPair,
    PatchPlan,
    Places,
    Tokens,
)
from steelyard.causal.engine.running import PatchRunner, TraceCache, read_sites

__all__ = [
    "PADDING",
    "Branch",
    "Branches",
    "PatchPair",
    "PatchPlan",
    "PatchRunner",
    "Places",
    "Tokens",
    "TraceCache",
    "read_sites",
]
