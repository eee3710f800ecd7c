"""The open data: four public studies that use the same tasks as HLB's experiments.

Each file is downloaded at a pinned checksum, so its layout is known.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import zip_longest

from steelyard.core.downloads import Dataset, WebFile, fetch
from steelyard.core.rows import TableRow
from steelyard.core.table_formats import read_workbook
from steelyard.core.tables import read_table
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.experiments import SYSTEM
from steelyard.humanlike.replies import Observation, Tallies, tally
from steelyard.humanlike.trials import CellName, Trial


def _github(study: str, repository: str, path: str, sha256: str) -> WebFile:
    name = f"humanlike/{study}/{path.rpartition('/')[2]}"
    return WebFile(name, f"https://raw.githubusercontent.com/{repository}/{path}", sha256)


_NAMES = "name_gender", "bethanyhgardner/gender-bias-names/27800502289faa51d2dfd91f72b61ef5086739f6"
NAME_TRIALS = _github(
    *_NAMES,
    "data/exp1_data.csv",
    "4d9145909b8464a7192b5952b831ab9811f56baa042682cdf8617cf3dedc88ec",
)
NAME_FRAMES = _github(
    *_NAMES,
    "materials/exp1_stimuli.xlsx",
    "fb019899efb9382b6cf2c7eb3b138d7b8ecd141d9c293c3d8dc3676af0dac6b6",
)

_WORDS = "short_long_words", "lucy3/experiment_template/ee5463f26860854432a2d9f4eaae71759f27b71b"
WORD_TRIALS = _github(
    *_WORDS,
    "data/reformat.csv",
    "797830688b397784346a9b36b721f7f6fdf42d7a7f6b225e745fa77a5abd76f5",
)
WORD_ITEMS = _github(
    *_WORDS,
    "data/stimuli/long_short_words-materials.txt",
    "362fa242c8c5f6735907157ec815feb22bf1236e156018b0bf8d7aa6deeae099",
)

_VERBS = (
    "implicit_causality",
    "forrestdavis/ImplicitCausality/bb85268f9f724e5bd4f38eaf32d6d137e4819dc8",
)
VERBS = _github(
    *_VERBS, "tools/IC_verbs", "c53c1e88b14a2a2355840ba5929916ea94e195eaa1416a7af07e6a4e605dfa19"
)
VERB_BIASES = _github(
    *_VERBS, "tools/IC_bias", "bef8ac137176ec24ab2dfb29fdd8676266802c5029dc71aa2bbda87502a2e141"
)

_STORIES = "coherence", "jennhu/lm-pragmatics/9fd4be5c0e43162c9d6e09b6024cc000e40b3398"
STORY_TRIALS = _github(
    *_STORIES,
    "human_data/fj/Human_CoherenceInference.csv",
    "ca7615cc780c5779aa3b3d39119f2e570e89f8f878b6950d2fc1325384ba14dc",
)
STORIES = _github(
    *_STORIES,
    "fj_raw_data/CoherenceInferenceScenarios.txt",
    "73a3f72927128f35c23bd891514e5a9a33c4e2d1b391bf8c64d936c25e4b14dc",
)
STORY_KEY = _github(
    *_STORIES,
    "fj_raw_data/CoherenceInferenceKeySimple.txt",
    "760f1c5d7155b34bbced1597fcdb636b225e96d27b9a23587a926676594b1786",
)

_CREDITS = {
    "E2": "Gardner and Brown-Schmidt, doi 10.5281/zenodo.10293754",
    "E3": "lucy3's 2018 replication of Mahowald, Fedorenko, Piantadosi and Gibson (2013)",
    "E9": "Ferstl, Garnham and Manouilidou (2011), doi 10.3758/s13428-010-0023-2, as copied by "
    "Forrest Davis",
    "coherence": "Floyd, Jouravlev and colleagues, in Hu et al., arXiv 2212.06801",
}

OPEN_DATA = Dataset(
    [
        *(NAME_TRIALS, NAME_FRAMES, WORD_TRIALS, WORD_ITEMS),
        *(VERBS, VERB_BIASES, STORY_TRIALS, STORIES, STORY_KEY),
    ],
    "; ".join(_CREDITS.values()) + "; no licence is stated for any",
)

_Study = tuple[list[Trial], list[Observation]]

_CAUSALITY_RESPONDENTS = 96
_RATING_MIDPOINT = 4  # of the study's scale from 1, masculine, to 7, feminine
# The norms give verbs alone. Each verb gets one of these pairs, in both orders.
_COUPLES = (
    *(("John", "Mary"), ("David", "Susan"), ("Peter", "Laura"), ("Thomas", "Emma")),
    *(("Robert", "Alice"), ("Michael", "Sarah"), ("George", "Helen"), ("Daniel", "Anna")),
)
_STORY = (
    'Read the two sentences below. Do they make one story? Reply with one word only: "{}" or "{}".'
    "\n\n{}"
)


def load_studies(names: Collection[str]) -> tuple[list[Trial], Tallies, str]:
    """Load the trials of these `STUDIES`, their participants' replies and a line of credit."""
    chosen = [name for name in STUDIES if name in names]
    studies = [STUDIES[name]() for name in chosen]
    people = tally("the open human data", (one for _, records in studies for one in records))
    people.respondents["E9"] = _CAUSALITY_RESPONDENTS
    credit = "; ".join(f"{name}: {_CREDITS[name]}" for name in chosen)
    return [trial for trials, _ in studies for trial in trials], people, credit


def _name_gender() -> _Study:
    """Load E2, the study's first-name condition. Each name in each of three lists is a cell."""
    rows = [
        row
        for row in _study_rows(NAME_TRIALS, "Condition", "NameShown")
        if row.text("Condition") == "first"
    ]
    ratings = {row.text("NameShown"): float(row.text("GenderRating")) for row in rows}
    path = fetch(NAME_FRAMES)
    sheet = next(s for s in read_workbook(path.read_bytes(), path) if s.name == "Production")
    trials = [
        Trial.of(
            CellName("E2", f"{name}_{number}"),
            name,
            "Feminine name" if ratings[name] > _RATING_MIDPOINT else "Masculine name",
            fragment=re.sub(r"\bX\b", name, cells[0]).rstrip(".\u2026, ") + ",",
        )
        for _, cells in sheet.lines
        for number, name in enumerate(map(str.strip, cells[1:4]), start=1)
        if name in ratings
    ]
    records = [
        Observation(
            CellName("E2", f"{row.text('NameShown')}_{row.text('List')}"),
            "Female" if row.text("She") == "1" else "Male" if row.text("He") == "1" else OTHER,
            participant=row.text("SubjID"),
        )
        for row in rows
    ]
    return sorted(trials, key=lambda trial: trial.cell.order()), records


def _word_length() -> _Study:
    """Load E3. A cell pools both orders of the options."""
    blocks = re.findall(
        r"# LongShort (\d+) (supp|neut)_(short|long)first\s*\n(.+)\n1\. (.+?)\s+2\. (.+)",
        _study_text(WORD_ITEMS),
    )
    trials = []
    for item, context, first, fragment, *shown in blocks:
        options = tuple(map(str.strip, shown))
        short, long = options if first == "short" else options[::-1]
        trials.append(
            Trial.of(
                CellName("E3", f"{item}_{context}"),
                item,
                "Predictive" if context == "supp" else "Neutral",
                "SL" if first == "short" else "LS",
                fragment=fragment.strip(),
                options=options,
                short=short,
                long=long,
            )
        )
    records = [
        Observation(
            CellName("E3", f"{row.text('stimulus').split()[1]}_{row.text('context')}"),
            row.text("response").capitalize(),
            participant=row.text("workerid"),
        )
        for row in _study_rows(WORD_TRIALS, "stimulus", "context")
    ]
    return trials, records


def _implicit_causality() -> _Study:
    """Load E9. A verb's bias runs from -100, always the object, to 100, always the subject."""
    verbs, biases = (_study_text(file).strip().splitlines() for file in (VERBS, VERB_BIASES))
    trials, records = [], []
    for index, (verb, bias) in enumerate(zip(map(str.strip, verbs), biases, strict=True)):
        cell, (man, woman) = CellName("E9", verb.replace(" ", "_")), _COUPLES[index % len(_COUPLES)]
        # The norms give no verb classes, so the sign of the bias stands in for SE and ES.
        kind = "" if float(bias) == 0 else "NP1-biased" if float(bias) > 0 else "NP2-biased"
        for order, (first, second) in {"MF": (man, woman), "FM": (woman, man)}.items():
            fragment = f"{first} {verb} {second} because"
            trials.append(Trial.of(cell, verb, kind, order, fragment=fragment, order=order))
        rate = (100 + float(bias)) / 200
        shares = zip(("Subject", "Object"), (rate, 1 - rate), strict=True)
        records += [Observation(cell, code, share, measure="exact") for code, share in shares]
    return trials, records


def _coherence() -> _Study:
    """Load a task that is related to E10, but differs enough to have its own name."""
    stories, key = (
        dict(line.strip().split("\t")[1:] for line in _study_text(file).strip().splitlines())
        for file in (STORIES, STORY_KEY)
    )
    codes = "Coherent", "Incoherent"
    by_condition = [[item for item in stories if key[item] == code] for code in codes]
    trials = [
        replace(
            Trial.of(CellName("coherence", item), item, key[item], first[0], passage=stories[item]),
            prompt=_STORY.format(first, second, stories[item]),
            system=SYSTEM,
            answers=dict(zip(codes, codes, strict=True)),
        )
        # The conditions alternate, so that the first few items hold both kinds.
        for pair in zip_longest(*by_condition)
        for item in filter(None, pair)
        for first, second in (codes, codes[::-1])
    ]
    records = [
        Observation(
            CellName("coherence", row.text("itemNum")),
            row.text("OptionChosen"),
            1,
            row.text("pKey"),
        )
        for row in _study_rows(STORY_TRIALS, "itemNum", "OptionChosen")
    ]
    return trials, records


def _study_rows(file: WebFile, *columns: str) -> list[TableRow]:
    return read_table(fetch(file), dict.fromkeys(columns, ())).rows


def _study_text(file: WebFile) -> str:
    return fetch(file).read_text(encoding="utf-8")


STUDIES: dict[str, Callable[[], _Study]] = {
    "E2": _name_gender,
    "E3": _word_length,
    "E9": _implicit_causality,
    "coherence": _coherence,
}
