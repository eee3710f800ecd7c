"""How to enter a SCORE board: its rules, its commands and an example."""

from pathlib import Path
from typing import Any

from steelyard import robustness
from steelyard.core import hosting
from steelyard.core.board import Offer
from steelyard.core.guides import Guide, Way
from steelyard.core.options import command_line
from steelyard.core.runs import RESULT
from steelyard.models.guides import FixedReply, example_model, hub_way, model_rules
from steelyard.robustness.board import asking
from steelyard.robustness.options import MAX_NEW_TOKENS, OFFICIAL, PLAN, TEMPERATURE
from steelyard.robustness.plan import RunPlan
from steelyard.robustness.uploads import gather

__all__ = ["gather", "guide", "write_example"]

_ENTRY = "score-entry"


def guide(offer: Offer) -> Guide:
    """Explain how to enter under a public offer."""
    asked = asking(offer)
    tokens = asked.get("max_new_tokens", MAX_NEW_TOKENS)
    questions = f"{offer.limit or 'All'} of each dataset, under the {asked['templates']} prompts"
    if not asked.get("tasks") or "non_greedy" in asked["tasks"]:
        temperature = asked.get("temperature", TEMPERATURE)
        questions += f", with the non-greedy task at temperature {temperature}"
    rules = model_rules(offer, tokens, asked["thinking_tokens"]) | {"Questions": questions}
    rules |= {"Tasks": ", ".join(asked["tasks"])} if asked.get("tasks") else {}
    rules |= {"Shots": str(asked["shots"])} if asked.get("shots") else {}
    if not (public := _public(offer))["datasets"]:
        return Guide(rules, ways=[hub_way(offer)])
    flags = {name: ",".join(v) if isinstance(v, tuple | list) else v for name, v in public.items()}
    flags = {"model": example_model(offer), **flags, "no_stop_early": True, "out": _ENTRY}
    place = (
        "This server's questions are private, so yours are the public starter ones. The row is "
        "ranked with all that were made by this command, in a table apart from the models run here."
        if hosting.is_private(offer)
        else "With these options the row is ranked in the same table as the models run here."
    )
    responses = Way(
        "Or run any model yourself",
        f"The row is marked self-reported. {place} Change only `--model`, and add `--endpoint URL` "
        "for a model behind an API.",
        _ENTRY,
        [command_line(["robustness", "run"], flags)],
    )
    return Guide(
        rules,
        f"`{PLAN}` says which questions were asked, and how. Each line under `responses` after a "
        "file's first is one reply as JSON, with the key of its request. A folder of lm-eval's "
        "samples of SCORE's tasks is read too.",
        f"{_ENTRY}/\n  {PLAN}\n  responses/MODEL-HASH/TIME.jsonl",
        "It is a run of one question a dataset, with a fixed text for every reply.",
        [hub_way(offer), responses],
    )


def write_example(offer: Offer, folder: Path) -> None:
    """Write a run that no model made."""
    options = _public(offer) | {"data": "starter", "templates": "starter", "limit": 1}
    model, store = FixedReply("The best answer is A"), folder / "responses"
    robustness.run(model, out=folder, responses=store, stop_early=False, progress=False, **options)
    # Both files name this machine's folders.
    (folder / RESULT).unlink()
    plan = RunPlan.read(folder)
    plan.store = store.name
    plan.write(folder)


def _public(offer: Offer) -> dict[str, Any]:
    """Give the options of the run that is nearest to the server's own, on data that anyone has."""
    asked = {"data": hosting.public_data(offer, ("starter", "official")), **asking(offer)}
    del asked["stop_early"]
    return asked | {"datasets": tuple(name for name in asked["datasets"] if name in OFFICIAL)}
