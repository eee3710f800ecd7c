"""The advice in messages that names a flag or a command, and what the site says in its place.

Messages travel as text, in errors and in Results, so the site exchanges these exact words.
"""

_FOR_VISITORS: dict[str, str] = {}


def _cure(in_a_terminal: str, on_the_site: str = "") -> str:
    _FOR_VISITORS[in_a_terminal] = on_the_site
    return in_a_terminal


MODEL_COLUMN = _cure(" Or name it with --model-column.")
COLUMN = _cure("name it with --column.", "choose it as a benchmark.")
LAYOUT = _cure("use --layout transposed", "choose the transposed layout")
DECIMAL = _cure(
    "Say which with --decimal point or --decimal comma", "Say which mark is the decimal one"
)
SHEET = _cure("Choose one with --sheet", "Choose one")
DIRECTION = _cure(", or give it to --lower-is-better or --higher-is-better")
MEMBERS = _cure("Lower --min-members, or choose other --members.", "Choose other members.")
ALIASES = _cure(" Confirm a name with --aliases.")
ALIAS_FILE = _cure(" If one is, under another name, give an alias file.")
MORE_MODELS = _cure(" `steelyard agreement recommend` says which models to add.")
RECENT = _cure(
    "Newer models may be in --catalog recent.", "Newer models may be in a later catalog."
)
NO_CATALOG = _cure(" To test your columns against each other, give --catalog none.")


def for_visitors(message: object) -> str:
    """Word a message for a visitor of the site, who has no flags or commands."""
    text = str(message)
    for in_a_terminal, on_the_site in _FOR_VISITORS.items():
        text = text.replace(in_a_terminal, on_the_site)
    return text
