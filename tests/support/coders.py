"""Replies with their codes: our model-labelled ones, and those that researchers coded."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

STIMULI = {
    "E1": {"word": "bolumo"},
    "E2": {"fragment": "When Kelvora opened the parcel ..."},
    "E3": {
        "fragment": "He did not feel ready for the final ...",
        "options": ["examination", "exam"],
        "short": "exam",
        "long": "examination",
    },
    "E4": {
        "prime": "The otter slid down the bank into the water.",
        "cue": "bank",
        "primed_words": ["river", "water", "shore", "lily", "fishing rod"],
        "unprimed_words": ["money", "loans", "cash", "branch"],
    },
    "E5": {"fragment": "The curator showed ..."},
    "E6": {
        "sentence": "The man tapped the woman with a cane.",
        "question": "Who had a cane?",
        "subject": "man",
        "object": "woman",
    },
    "E7": {
        "sentence": "The baker sold the loaf the cyclist.",
        "question": "Did the cyclist get something?",
    },
    "E8": {"question": "Which river flows through Cairo, the capital of Morocco?"},
    "E9": {"fragment": "Oscar impressed Fiona because ...", "order": "MF"},
    "E10": {
        "passage": "Lena cycled over some nails. She had to push the bike home.",
        "question": "Did she get a flat tire?",
    },
}


class Case(NamedTuple):
    experiment: str
    stimulus: dict
    reply: str
    code: str
    missed: bool = False


def labelled_cases():
    text = (Path(__file__).parents[1] / "humanlike" / "replies.txt").read_text(encoding="utf-8")
    cases = []
    for section in text.split("\n== ")[1:]:
        heading, *lines = section.strip().splitlines()
        experiment, code = heading.split()
        for line in lines:
            reply = line.removeprefix("!! ").replace("\\n", "\n")
            cases.append(Case(experiment, STIMULI[experiment], reply, code, line.startswith("!! ")))
    return cases


def reference_cases(shared, name="responses.jsonl", code="code"):
    lines = (shared / "expected" / "humanlike" / name).read_text(encoding="utf-8").splitlines()
    rows = map(json.loads, lines)
    return [Case(row["experiment"], row["stimulus"], row["response"], row[code]) for row in rows]


def human_pronouns(shared):
    def code(row):
        return "Male" if row["He"] == "1" else "Female" if row["She"] == "1" else "Other"

    rows = _rows(shared, "name_gender/exp1_data.csv")
    return [Case("E2", {}, row["Response"], code(row)) for row in rows]


def human_datives(shared):
    """Those of the odd-numbered items, on which the rules were developed, and the others."""
    codes = {"P": "PO", "D": "DO", "O": "Other"}
    halves = {"odd": [], "even": []}
    for row in _rows(shared, "dative_priming/coded_results_exp1.deidentified.csv"):
        if row["code"] in codes:
            case = Case("E5", {"fragment": row["prime"]}, row["completion"], codes[row["code"]])
            halves["odd" if int(row["item"]) % 2 else "even"].append(case)
    return halves


def _rows(shared, name):
    with (shared / "data" / "humanlike" / name).open(encoding="utf-8", errors="replace") as file:
        return list(csv.DictReader(file))
