"""RAVEL's rows: a prompt names a city and asks for its country, continent or language."""

from functools import cache
from typing import Any

from steelyard.core.downloads import WebFile
from steelyard.tasks.sources import STARTER, Draws, HubSplit, RowSource

STARTER_ROWS = {"train": 2400, "validation": 600, "test": 600}
ATTRIBUTES = ("Country", "Continent", "Language")
TEMPLATES = STARTER["ravel"]["templates"]

# Each country's cities are dealt to the splits in this order.
_DEAL = ("train", "test", "train", "validation", "train")


@cache
def cities(split: str) -> list[dict[str, str]]:
    """Return a split's starter cities, each with its country, continent and language."""
    found = []
    for line in STARTER["ravel"]["cities"].splitlines():
        country, continent, language, names = line.split("|")
        facts = dict(zip(ATTRIBUTES, (country, continent, language), strict=True))
        dealt = Draws(f"ravel/{country}").several(names.split(","), len(names))
        found += [{"entity": n, **facts} for i, n in enumerate(dealt) if _DEAL[i % 5] == split]
    return found


def generate(
    split: str, n: int | None = None, *, secret: int | None = None
) -> list[dict[str, Any]]:
    """Generate a split's first `n` starter rows. Attributes take turns, so any N are balanced."""
    draws = Draws(f"ravel/{split}", secret)

    def version(city: dict[str, str], attribute: str) -> dict[str, Any]:
        template = draws.one(TEMPLATES[split][attribute])
        prompt = template % city["entity"]
        return {"template": template, "prompt": prompt, "attribute": attribute, **city}

    rows = []
    for index in range(n or STARTER_ROWS[split]):
        city = draws.one(cities(split))
        abroad = [other for other in cities(split) if other["Country"] != city["Country"]]
        rows.append(
            version(city, ATTRIBUTES[index % len(ATTRIBUTES)])
            | {
                "attribute_counterfactual": version(draws.one(abroad), draws.one(ATTRIBUTES)),
                "wikipedia_counterfactual": version(draws.one(abroad), "wikipedia"),
            }
        )
    return rows


CITIES = WebFile(
    "causal/ravel/ravel_city_entity.json",
    "https://raw.githubusercontent.com/aaronmueller/MIB/cc2a160ef6da5508bd670e8c0ba696168a57fca3/"
    "MIB-causal-variable-track/tasks/RAVEL/ravel_city_entity.json",
    "9e9ebed3107e58cbfef3b47db41737717f9cb9099116637459e9336c2c15f8ff",
)

_REPO, _COMMIT = "mib-bench/ravel", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
_STEMS = {"train": "train", "validation": "val", "test": "test"}

ROWS = RowSource(
    columns={"prompt": (), "entity": (), "attribute": ()},
    official={
        split: HubSplit(_REPO, _COMMIT, split, filename=f"data/{stem}-00000-of-00001.parquet")
        for split, stem in _STEMS.items()
    },
    official_rows={"train": 100_347, "validation": 15_950, "test": 1000},
    starter=generate,
    credit="MIB (Mueller et al., 2025), from RAVEL (Huang et al., 2024)",
)
