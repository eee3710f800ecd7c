"""RAVEL: change one attribute of a city and leave its others as they are."""

import json
import re
from collections.abc import Callable
from functools import cache, partial

from steelyard.causal.causal_model import CausalModel, Mechanisms, Setting
from steelyard.causal.tasks import checkers
from steelyard.causal.tasks.positions import ending_at, last_token
from steelyard.causal.tasks.task import CausalTask, Reader, Recipe
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row
from steelyard.tasks import cells, ravel
from steelyard.tasks.ravel import ATTRIBUTES
from steelyard.tasks.sources import Rows

RUNNING_TEXT = "wikipedia"
"""The attribute of a prompt that only mentions its city."""


def _answer(queried_attribute: str, Country: str, Continent: str, Language: str) -> str:
    values = {"Country": Country, "Continent": Continent, "Language": Language, RUNNING_TEXT: ""}
    return values[queried_attribute]


def _fact(attribute: str) -> Callable[..., str | None]:
    return lambda facts: facts.get(attribute)


_FACTS: Mechanisms = {attribute: _fact(attribute) for attribute in ATTRIBUTES}
_ANSWERING: Mechanisms = {"answer": _answer, "raw_output": lambda answer: answer and f" {answer}"}
CAUSAL_MODEL = CausalModel(_FACTS | _ANSWERING)


def task(protocol: ProtocolName, model: str | None) -> CausalTask:
    upstream = protocol == "upstream"
    batch_size = 48 if model == "llama3" else 128
    return CausalTask(
        name="ravel",
        causal_model=CAUSAL_MODEL,
        variables=ATTRIBUTES,
        positions={
            "last_token": last_token,
            "entity_last_token": ending_at(_first_mention if upstream else _slot),
        },
        checker=checkers.loose_attribute if upstream else checkers.strict_attribute,
        new_tokens=2,
        sets=("attribute", RUNNING_TEXT),
        # An eighth of the width is Gemma's 288 and Llama's 512.
        recipe=lambda variable: Recipe(None, batch_size, 0.01, 1 / 8, 0.0, mib_epochs=1),
        reader=_reader,
        source=ravel.ROWS,
        shuffled=True,
        max_rows=10_000,
        asked="queried_attribute",
    )


def _reader(found: Rows) -> Reader:
    @cache
    def table() -> dict[str, dict[str, str]]:
        instead = f"give each city's facts in the columns {', '.join(ATTRIBUTES)}"
        return json.loads(fetch(ravel.CITIES, instead).read_bytes())

    # MIB ignores the official rows' own columns, which have gaps.
    own = [a for a in ATTRIBUTES if any(row.get(a) for row in found.rows)]
    return partial(_read, table, [] if found.data == "official" else own)


def _read(
    table: Callable[[], dict[str, dict[str, str]]], own: list[str], row: Row, prefix: str
) -> Setting:
    entity = row.text(f"{prefix}entity").strip()

    def fact(attribute: str) -> str:
        if own and row.get(prefix + attribute):
            return row.text(prefix + attribute).strip()
        if entity not in table():
            raise row.error(
                f"{quote(entity)} is not in MIB's city table, so it needs '{prefix}{attribute}'"
            )
        return table()[entity][attribute]

    facts = {attribute: fact(attribute) for attribute in own or ATTRIBUTES}
    try:
        asked = choose("attribute", row.text(f"{prefix}attribute"), [*facts, RUNNING_TEXT])
    except SteelyardError as error:
        raise SteelyardError(f"{row.where}: {error}") from None
    return {
        "raw_input": cells.prompt(row, f"{prefix}prompt", verbatim=False),
        "template": row.get(f"{prefix}template"),
        "entity": entity,
        "queried_attribute": asked,
        "facts": facts,
    }


def _mentions(setting: Setting) -> list[int]:
    word = rf"(?<!\w){re.escape(setting['entity'])}(?!\w)"
    ends = [match.end() for match in re.finditer(word, setting["raw_input"])]
    if not ends:
        raise SteelyardError(f"the prompt does not name {quote(setting['entity'])}")
    return ends


def _first_mention(setting: Setting) -> int:
    return _mentions(setting)[0]


def _slot(setting: Setting) -> int:
    """Where the template puts the city. Failing that, its last mention: examples come first."""
    before, slot, _ = str(setting["template"]).partition("%s")
    named = before + setting["entity"]
    return len(named) if slot and setting["raw_input"].startswith(named) else _mentions(setting)[-1]
