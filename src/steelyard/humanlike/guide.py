"""How to enter a Humanlikeness board: its rules, its commands and an example."""

from pathlib import Path

from steelyard import humanlike
from steelyard.core import hosting
from steelyard.core.board import Offer
from steelyard.core.guides import Guide, Way
from steelyard.core.options import command_line
from steelyard.humanlike.columns import FORMAT_COLUMN
from steelyard.humanlike.measures import MAX_TOKENS
from steelyard.humanlike.options import REPLIES, HumanlikeOffer
from steelyard.humanlike.replies import FORMAT
from steelyard.models.guides import FixedReply, example_model, hub_way, model_rules

_ENTRY = "humanlike-entry"
_OPEN_EXAMPLE = f"""\
Experiment,Question_ID,Response,Data,{FORMAT_COLUMN}
E2,Ashley_1_E2,she set the table.,open,{FORMAT}
E2,Ashley_1_E2,she took a shower.,open,{FORMAT}
E2,Blair_1_E2,he read a book.,open,{FORMAT}
E2,Blair_1_E2,she set an alarm.,open,{FORMAT}
"""


def guide(offer: Offer) -> Guide:
    """Explain how to enter under a public offer."""
    options = hosting.read_settings(HumanlikeOffer, offer)
    sampled = f"{options.samples:,} sampled replies an item, at temperature {options.temperature:g}"
    is_exact, is_private = options.measure == "exact", hosting.is_private(offer)
    rules = model_rules(offer, options.max_tokens or MAX_TOKENS, options.thinking_tokens) | {
        "Items": f"{offer.limit or 'All'} of each experiment",
        "Measure": f"Exact probabilities where the answers are closed, and else {sampled}"
        if is_exact
        else sampled,
    }
    flags = {
        "model": example_model(offer),
        "data": "open" if is_private else offer.data,
        "experiments": None if is_private else ",".join(offer.cells) or None,
        "limit": offer.limit,
        **options.model_dump(exclude={"max_parameters"}, exclude_defaults=True),
        "protocol": offer.protocol,
        "no_stop_early": True,
        "out": _ENTRY,
    }
    place = (
        "This server's stimuli are private, so yours are the open ones. The row is ranked with all "
        "that were made by this command, in a table apart from the models run here."
        if is_private
        else "With these options the row is ranked in the same table as the models run here."
    )
    api = "For a model behind an API, add `--endpoint URL`" + (
        " and leave out `--measure exact`, which puts its row in another table."
        if is_exact
        else "."
    )
    replies = Way(
        "Or run any model yourself",
        f"The row is marked self-reported. {place} Change only `--model`. {api}",
        _ENTRY,
        [command_line(["humanlike", "run"], flags)],
    )
    return Guide(
        rules,
        f"`{REPLIES}` has a line for each reply, with its `Experiment`, `Question_ID` and "
        "`Response`, or for each answer's `Probability`. `result.json` says how they were asked "
        "for. Without it the table counts as a run with the default settings.",
        f"{_ENTRY}/\n  {REPLIES}\n  result.json",
        "It has made-up replies to a few items, so its row stands in a table of its own.",
        [hub_way(offer), replies],
    )


def write_example(offer: Offer, folder: Path) -> None:
    """Write a table of replies that no model made. Only the official stimuli need a download."""
    if offer.data != "official":
        (folder / REPLIES).write_text(_OPEN_EXAMPLE, encoding="utf-8")
        return
    run = folder.with_name("run")
    humanlike.run(
        FixedReply("She did."),
        offer.data,
        experiments=offer.cells,
        protocol=offer.protocol,
        limit=2,
        samples=1,
        out=run,
        responses=run / "responses",
        stop_early=False,
        progress=False,
    )
    (run / REPLIES).rename(folder / REPLIES)
