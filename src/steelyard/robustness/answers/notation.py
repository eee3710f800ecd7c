"""Reducing the many ways to typeset a mathematical answer to one spelling."""

import re
import unicodedata

from steelyard.robustness.answers.text import closing_braces

UNIT_MARK = "\u2063"
"""Stands before text that follows a value: `5\\text{m}` is a length, and `5m` a product."""

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2014\u2010\u2011", "-"),
        **dict.fromkeys("\u00d7\u00b7\u22c5\u2219\u2217", "*"),
        **dict.fromkeys("\u00f7\u2044\u2215", "/"),
        **dict.fromkeys("\u00b0\u00ba", "^\\circ "),
        **dict.fromkeys("\u20ac\u00a3\u00a5\u200b", ""),
        "\u066b": ".",
        "\u066c": ",",
        "\u00b1": "\\pm ",
        "\u2213": "\\mp ",
        "\u221a": "\\sqrt ",
        "\u221b": "\\sqrt[3]",
        "\u221e": "\\infty ",
        "\u222a": "\\cup ",
        "\u2208": "\\in ",
        "\u2205": "\\emptyset ",
        "\u2264": "\\le ",
        "\u2265": "\\ge ",
        "\u2260": "\\ne ",
        "\u2248": "\\approx ",
        "\u211d": "\\mathbb{R}",
        "\u27e8": "(",
        "\u27e9": ")",
    }
)
_SUPERSCRIPT = re.compile("[\u207a\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207f]+")
_SUBSCRIPT = re.compile("[\u2080-\u2089]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
# A letter among many is part of a Greek word.
_GREEK = re.compile("[\u0386-\u03ce]{4,}|(?P<symbol>[\u03b1-\u03c9])")

_STYLE = re.compile(
    r"\\(?:boxed|fbox|mathbf|mathit|mathsf|mathtt|boldsymbol|bm|operatorname|underline|mathcal|"
    r"(?P<text>text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm))\s*\{"
)


def with_decimal_point(number: re.Match[str]) -> str:
    """Rewrite a matched number such as `1.234,5` as `1234.5`."""
    return re.sub(r"\{,\}|,", ".", number[0].replace(".", ""))


_SYSTEM = re.compile(r"\\begin\{(?:cases|aligned|gathered)\}(.*)\\end\{\w+\}")
_UNIT_TEXT = re.compile(r"[ ~]*(?!(?:or|and|i|e|st|nd|rd|th|per ?cent|deg\w*|base|mod)\b)[A-Za-z]")
_FUNCTION = r"(?:arc)?(?:sin|cos|tan|sec|csc|cot)h?|sqrt|log|ln|exp|pi"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # A line break is set aside first, or `\\,` would lose its second backslash to `\,`.
        (r"\\\\(?:\[\d+\w\w\])?|\\cr\b", "\n"),
        # Only a decimal comma comes after thousands in points, or in braces without three digits.
        (
            r"(?<![\d.])\d{1,3}(?:\.\d{3})+(?:,|\{,\})\d+(?![\d.])|\d{1,3}(?:\.\d{3}){2,}",
            with_decimal_point,
        ),
        (r"(?<![\d.])0\{,\}|(?<=\d)\{,\}(?!\d{3}(?!\d))", with_decimal_point),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\[,;] ?)(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\(?:display|text)style|\\!", ""),
        (r"\\[,;: ]|\\q?quad\b|~", " "),
        (r"\\?\$|\\[()\[\]]|\\(?:pounds|euro|textdollar)\b|`", ""),
        (r" +", " "),
        (r"(?i)^ ?(?:the )?(?:final )?answer ?(?:is ?:?|:)", ""),
        (r"(?<=\d) (?=\d{3}(?![\d/]))", ""),
        (r"(\.\d*?)(\d{1,6}?)\2+ ?(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2}"),
        (r"\\equiv", "="),
        (r"\\mathbb ?\{R\} ?(?:\\setminus|\\backslash|-) ?\\\{([^,]+)\\\}", "x\u2260\\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\?%|\bper ?cent\b", "%"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree|\\circ\b|\bdeg(?:rees?)?\b", "\u00b0"),
        (r"(?<=\d) ?(?:\^\{? ?(?:st|nd|rd|th) ?\}?|(?:st|nd|rd|th)\b)", ""),
        (r"\\(?:[lr]?vert|mid)\b", "|"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\le(?:q|qslant)?(?![A-Za-z])|<=", "\u2264"),
        (r"\\ge(?:q|qslant)?(?![A-Za-z])|>=", "\u2265"),
        (r"\\neq?(?![A-Za-z])|\\not ?=", "\u2260"),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\+/?-", r"\\pm "),
        (r"\*\*", "^"),
        (r"(?<!\\)\b(?i:infinity|inf)\b", r"\\infty "),
        (rf"(?<![A-Za-z\\])({_FUNCTION})(?![A-Za-z])", r"\\\1 "),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
        (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
        (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
        (r" +", " "),
    )
]
_NUMBER_WORDS = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty",
)
_SYNONYMS = {
    r"\\emptyset|\\varnothing|no (?:real )?solutions?|(?:the )?empty set": "\\{\\}",
    r"\\mathbb ?\{?R\}?|all real(?:s| numbers)": "(-\\infty,\\infty)",
} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}


def tidy(answer: str) -> str:
    """Strip fonts, spacing, currency and delimiters. The rows of a matrix then end in `\\n`."""
    text = " ".join(answer.split())
    if not text.isascii():
        text = _spelled_out(text)
    if lines := _SYSTEM.fullmatch(text):
        text = lines[1].replace("\\\\", ",").replace("&", "")
    text = _unstyled(re.sub(r"\\(?:text)?color\{\w+\}", "", text.strip("* ")))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".,; ")


def standard_name(text: str) -> str:
    """Write "three" as `3`, and give the empty set and the real line one spelling each."""
    for pattern, name in _SYNONYMS.items():
        if re.fullmatch(pattern, text, re.IGNORECASE):
            return name
    return text


def _spelled_out(text: str) -> str:
    """Write Unicode superscripts, fractions, Greek letters and signs as LaTeX."""

    def plain(found: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", found[0])

    def command(found: re.Match[str]) -> str:
        name = unicodedata.name(found[0][0]).split()[-1].lower()
        return f"\\{name} " if found["symbol"] else found[0]

    text = _SUPERSCRIPT.sub(lambda found: f"^{{{plain(found)}}}", text)
    text = _SUBSCRIPT.sub(lambda found: f"_{{{plain(found)}}}", text)
    text = _VULGAR_FRACTION.sub(
        lambda found: "\\frac{" + plain(found).replace("\u2044", "}{") + "}", text
    )
    text = _GREEK.sub(command, text)
    return unicodedata.normalize("NFKC", text.translate(_SIGNS))


def _unstyled(text: str) -> str:
    """Remove font commands and boxes, and put `UNIT_MARK` before text that follows a value."""
    characters, closing, last_text = list(text), closing_braces(text), -1
    for found in _STYLE.finditer(text):
        if (end := closing.get(found.end() - 1)) is None:
            continue
        before = re.sub(r"(?:[ ~$]|\\[,;: ])+$", "", text[: found.start()])
        opening = " " if found["text"] or before[-1:].isalpha() else ""
        follows_value = re.search(r"[^\W_]$|[})\]!]$", before) and len(before) > last_text + 1
        # The O of `\text{H}_2\text{O}` is no unit.
        is_an_element = re.search(r"_\{?\d+\}?$", before) and text[found.end()].isupper()
        if (
            found["text"]
            and follows_value
            and not is_an_element
            and _UNIT_TEXT.match(text, found.end())
        ):
            opening = UNIT_MARK
        if found["text"] and re.search("[A-Za-z]", text[found.end() : end]):
            last_text = end
        characters[found.start() : found.end()] = [opening, *[""] * (len(found[0]) - 1)]
        characters[end] = " " if found["text"] else ""
    return "".join(characters)
