"""Whether a model's output gives the label: as MIB decides it, and strictly."""

import re
import unicodedata
from collections.abc import Callable

Checker = Callable[[str, str], bool]
"""Called with the output and the label."""

_OTHER_NAMES = {
    "united states": ("us", "usa", "u s", "america"),
    "united kingdom": ("uk", "u k", "britain", "great britain", "england", "scotland", "wales"),
    "czech republic": ("czechia",),
    "south korea": ("korea",),
    "persian": ("farsi",),
    "farsi": ("persian",),
    "oceania": ("australia",),
    "north america": ("america",),
    "mandarin": ("chinese",),
    "chinese": ("mandarin",),
}


def substring(output: str, label: str) -> bool:
    return label in output


def starts_with(output: str, label: str) -> bool:
    """The output begins with the label as a whole word: " Because" is not " B"."""
    return re.match(rf"{re.escape(label.strip())}(?!\w)", output.lstrip()) is not None


def first_number(output: str, label: str) -> bool:
    """MIB's for sums: the first run of digits, against the label with or without one zero."""
    found = re.search(r"\d+", output)
    return found is not None and found[0] in (label, label.removeprefix("0"))


def loose_attribute(output: str, label: str) -> bool:
    """MIB's for RAVEL. It takes Nigeria for Niger, and England for the United States."""
    bare = re.sub(r"[^\w\s]", "", output.lower()).strip()
    written, wanted = (text.strip().lower().replace("the ", "") for text in (output, label))
    allowances = {
        "united states|united kingdom|czech republic": (
            written.startswith((wanted, "england")) or written == "us"
        ),
        "south korea": bare.startswith(("korea", "south korea")),
        "persian|farsi": bare.startswith(("persian", "farsi")),
        "oceania": bare.startswith("australia"),
        "north america": bare.startswith("america") or bare == "na",
        "mandarin|chinese": "mandarin" in bare or "chinese" in bare,
    }
    return any(part.strip() in bare for part in label.lower().split(",")) or any(
        allowed and re.search(labels, wanted) for labels, allowed in allowances.items()
    )


def strict_attribute(output: str, label: str) -> bool:
    """The output begins with one of the label's values, or another name for it, in whole words."""
    values = [value for value in map(_words, label.split(",")) if value]
    names = [name for value in values for name in (value, *_OTHER_NAMES.get(value, ()))]
    said = _words(output) + " "
    return not names or any(said.startswith(f"{name} ") for name in names)


BUILT_IN = (substring, starts_with, first_number, loose_attribute, strict_attribute)


def _words(text: str) -> str:
    """Without case, accents, punctuation or a leading article. Guinea-Bissau is one word."""
    letters = "".join(
        c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c)
    )
    return " ".join(re.findall(r"\w+(?:-\w*)*", letters)).removeprefix("the ")
