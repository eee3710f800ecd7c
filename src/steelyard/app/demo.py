"""The first thing a new user runs."""

import shlex

from steelyard import circuits, tasks
from steelyard.core import defaults
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.models.model import Model


def run_demo(
    model: Model, *, limit: int = defaults.DEMO_PAIRS, seed: int = 0, protocol: str = "corrected"
) -> Result:
    """Find a circuit on starter IOI, and score it and a random one on unseen templates and names.

    The random circuit's Result is under `details["baselines"]`.
    """
    train = tasks.load("ioi", "starter", split="train", limit=limit)
    held_out = tasks.load("ioi", "starter", split="validation", limit=limit)

    def score(method: str) -> Result:
        note(f"Finding a circuit with {method} and scoring it on held-out pairs")
        circuit = circuits.discover(model, train, method, seed=seed)
        return circuits.evaluate(model, held_out, circuit, seed=seed, protocol=protocol)

    found, chance = score("eap-ig-inputs"), score("random")
    found.details |= {"label": "EAP-IG-inputs", "baselines": {"Random": chance.model_dump()}}
    source = found.provenance
    source.settings |= {"method": "eap-ig-inputs", "found_on": "train"}
    if model.reloadable:
        revision = ["--revision", model.commit] if model.commit else []
        flags = f"--limit {limit} --seed {seed} --protocol {source.protocol}"
        flags += f" --dtype {source.dtype} --device {source.device}"
        source.command = shlex.join(
            ["steelyard", "demo", "--model", model.name, *revision, *flags.split()]
        )
    return found
