"""Put verdicts into words, which the terminal, the report and the site all use."""

from steelyard.agreement.charts import interval
from steelyard.agreement.options import MAX_MORE_MODELS
from steelyard.agreement.results import PeerRecord, RankedBenchmark, RankingDetails, line_of
from steelyard.core.errors import count
from steelyard.core.result import Result

CORRELATIONS = {"kendall": "Kendall's tau", "pearson": "Pearson's r", "spearman": "Spearman's rho"}
_SAID = {
    "agrees": "{} agrees with the other benchmarks",
    "disagrees": "{} disagrees with the other benchmarks",
    "unclear": "It is unclear whether {} agrees with the other benchmarks",
    None: "{} has no verdict",
}


def correlation_name(result: Result) -> str:
    """Name the coefficient that a Result was measured with."""
    return CORRELATIONS[result.provenance.settings["correlation"]]


def catalog_choice(result: Result) -> str:
    """Say which catalog was chosen and why, or nothing if there was no choice."""
    overlaps = dict(result.details.get("overlaps", {}))
    if len(overlaps) < 2:
        return ""
    name = result.provenance.settings["catalog"]
    shared = overlaps.pop(name)
    others = ", ".join(f"{n:,} in {other}" for other, n in overlaps.items())
    return (
        f"The catalog {name} was chosen because its aggregate holds {shared:,} of your models, "
        f"against {others}."
    )


def headline(row: RankedBenchmark) -> str:
    """Give a benchmark's verdict as a sentence, without its evidence."""
    is_doubtful = row["verdict"] in ("agrees", "disagrees") and not row["firm"]
    return _SAID[row["verdict"]].format(row["name"]) + ", but not beyond doubt" * is_doubtful


def verdict_sentence(result: Result, row: RankedBenchmark) -> str:
    """Give a benchmark's verdict with its evidence, and say what would settle an unclear one."""
    settings, models = result.provenance.settings, row.get("models", row["shared"])
    on = f"{row['shared']:,} models"
    if models < row["shared"]:
        on = f"the {settings['strategy']} {models} of {on}"
    elif 0 < settings["k"] < models:
        on = f"average over sets of {settings['k']} of {on}"
    text = f"{headline(row)}: {correlation_name(result)} is {interval(row)} on {on}"
    is_mean = 0 < settings["k"] < models and settings["strategy"] != "random"
    on_all = is_mean or (models < row["shared"] and result.provenance.protocol == "upstream")
    text += f" (p = {p_value(row['p'])}{' on all of them' * on_all})."
    if peers := result.details["peers"]:
        text += f" Agreeing takes more than {_line(result, peers):z.2f}"
        least, most = row.get("at_least"), row.get("at_most")
        if least is not None and most is not None and _is_by_interval(result):
            is_above = row["value"] > _line(result, peers)
            bound = f"least {least:z.2f}" if is_above else f"most {most:z.2f}"
            text += f", and with 95% confidence it is at {bound}"
        text += "."
    if "rank" in row:
        text += f" It ranks {row['rank']} of {len(result.details['benchmarks'])}"
        best, worst = row["best_rank"], row["worst_rank"]
        text += f" (the data allow {best} to {worst})." if best < worst else "."
    if more := row.get("more_models"):
        text += f" About {count(more, 'more model')} would settle it, if the correlation held."
    elif row["verdict"] == "unclear" and not (settings["k"] and models == settings["k"]):
        text += f" If the correlation held, {MAX_MORE_MODELS} more models would not settle it."
    return text


def _line(result: Result, peers: PeerRecord) -> float:
    return line_of(peers, by_interval=_is_by_interval(result))


def _is_by_interval(result: Result) -> bool:
    """Tell whether verdicts allow for the number of models. Those of 0.1.0 and upstream do not."""
    return result.provenance.protocol != "upstream" and "rank" in result.details["benchmarks"][0]


def standings_caption(result: Result) -> str:
    """Explain the table of correlations, with the correlation at which the verdict changes."""
    rows, peers = result.details["benchmarks"], result.details["peers"]
    by_interval = _is_by_interval(result)
    text = "In brackets: 95% intervals over the models. p tests for any relation at all."
    if by_interval:
        text += " Ranks follow the interval's lower end, so that a few lucky models cannot lead."
    if peers is None:
        return text
    voting = peers.get("benchmarks", len(rows))
    voters = f"{voting} benchmarks" if voting == len(rows) else f"catalog's {voting} benchmarks"
    if sources := peers.get("sources"):
        voters += f", with one vote for each of their {sources} sources,"
    spread = (
        f"The {voters} have a mean of {peers['mean']:z.2f} and a standard deviation of "
        f"{peers['sd']:.2f}, so z = -1 is a correlation of {peers['cut']:z.2f}."
    )
    rule = "A benchmark agrees above that."
    if by_interval:
        rule = (
            f"A benchmark agrees if a one-sided test at 5% puts it above "
            f"{_line(result, peers):z.2f}, and disagrees if one puts it below. After unclear "
            "stand the further models that would settle it."
        )
    return f"{spread} {rule} A question mark means that the interval reaches the line. {text}"


def models_used(details: RankingDetails) -> str:
    """Count the user's models that entered a correlation."""
    groups = details.get("your_models", {})
    if not (total := sum(map(len, groups.values()))):
        return ""
    used = len(groups["used"])
    return f"{used:,} of your {count(total, 'model')} {'was' if used == 1 else 'were'} used."


def p_value(p: float) -> str:
    """Write a p-value to three decimals, or as a power of ten."""
    if p < 1e-99:
        return "<1e-99"
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


def verdict(row: RankedBenchmark) -> str:
    """Write a benchmark's verdict, with a question mark or the models that would settle it."""
    if row["verdict"] == "unclear":
        return f"unclear (+{more})" if (more := row.get("more_models")) else "unclear"
    return "-" if row["verdict"] is None else row["verdict"] + "?" * (not row["firm"])
