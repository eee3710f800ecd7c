"""Names matched among all that are in play: a part that one leaves out may have only one value."""

from collections import defaultdict
from collections.abc import Iterable

from steelyard.agreement.names.spelling import ModelName, parse


def match_names(names: Iterable[str]) -> dict[str, str]:
    """A key for each name, equal where the names mean one model.

    A name that gives no year or no owner joins the one that does, unless there are several.
    """
    parsed = {name: parse(name) for name in dict.fromkeys(names)}
    groups: dict[tuple[str, str], set[ModelName]] = defaultdict(set)
    for model in parsed.values():
        groups[model.stem, model.day].add(model)
    return {
        name: _completed(model, groups[model.stem, model.day]).key for name, model in parsed.items()
    }


def _completed(model: ModelName, group: set[ModelName]) -> ModelName:
    if len(group) == 1 or (model.owner and (model.year or not model.day)):
        return model
    years = {other.year for other in group if other.year}
    owners = {other.owner for other in group if other.owner}
    if not model.year and len(years) == 1:
        model = model._replace(year=years.pop())
    if not model.owner and len(owners) == 1 and not any(other.lookalike for other in group):
        model = model._replace(owner=owners.pop())
    return model
