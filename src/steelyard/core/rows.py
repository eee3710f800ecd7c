"""The rows of a user's table, and checks on the columns and rows that would go unread.

A column that no reader knows may hold a passage or an answer key, and ignoring it would change a
score without a word. `unread_columns` finds such columns and `refuse_unread` stops at them.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from statistics import median
from typing import Any, NamedTuple

from steelyard.core.errors import SteelyardError, count, quote

MAX_CELLS = 12_000_000

Line = tuple[int, tuple[str, ...]]
"""A row's number in its file, from 1, and its cells."""


@dataclass(frozen=True)
class Sheet:
    """Lines of text cells, without the blank ones, before any header has been looked for."""

    where: str
    """The file, and the sheet of a workbook, for messages."""
    lines: list[Line]
    unit: str = "line"
    """What the lines' numbers count: `line`, `row` or `record`."""
    name: str = ""

    def place(self, number: int) -> str:
        """Say where a line is, for a message."""
        return f"{self.where}, {self.unit} {number}"


def filled(lines: Iterable[Line], where: str) -> list[Line]:
    """Drop the blank lines, and refuse a table with too many cells."""
    kept, cells = [], 0
    for line in lines:
        cells += len(line[1])
        if cells > MAX_CELLS:
            raise SteelyardError(f"{where} has more than the limit of {MAX_CELLS:,} cells.")
        if any(map(str.strip, line[1])):
            kept.append(line)
    return kept


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalise a column's name, so that case, spacing and punctuation do not count."""
    return ".".join(re.sub(r"[\W_]+", "", part) for part in name.casefold().split("."))


def is_blank(value: object) -> bool:
    """Tell whether a cell is None or only white space."""
    return value is None or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True)
class TableRow:
    """One row of a user's table. Its errors name the file and the line."""

    where: str
    """The file and the line, for messages."""
    cells: Mapping[str, Any]
    """The cells by `column_key`. Delimited text gives strings; JSON and Parquet keep types."""
    names: Sequence[str] = field(default=(), kw_only=True, compare=False)
    """The columns as the file spells them, in the order of `cells`."""

    def get(self, name: str) -> Any:
        """Give a cell, or None if it is absent or blank.

        `a.b` is the column of that name, or field `b` of the record in column `a`. In delimited
        text the record may be written as JSON or as pandas writes a dict.
        """
        value = self.cells.get(column_key(name))
        if value is None and "." in name:
            column, inner = name.split(".", 1)
            value = self._record(column).get(inner)
        return None if is_blank(value) else value

    def require(self, name: str) -> Any:
        """Give a cell that must not be blank."""
        value = self.get(name)
        if value is None:
            raise self.error(f"{name!r} is missing or empty")
        return value

    def text(self, name: str) -> str:
        """Give a cell that must hold text."""
        value = self.require(name)
        if not isinstance(value, str):
            raise self.error(f"{name!r} should be text, not {quote(value)}")
        return value

    def spelled(self, name: str) -> str:
        """Give a column's name as the file spells it."""
        return dict(zip(self.cells, self.names, strict=False)).get(column_key(name), name)

    def error(self, problem: str) -> SteelyardError:
        """Make an error about this row."""
        return SteelyardError(f"{self.where}: {problem}.")

    def _record(self, column: str) -> "TableRow":
        value = self.get(column) or {}
        record = _parse_record(value) if isinstance(value, str) else value
        if not isinstance(record, dict):
            raise self.error(f"{column!r} should be a JSON object, not {quote(value)}")
        return TableRow(self.where, {column_key(str(key)): cell for key, cell in record.items()})


def _parse_record(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def vocabulary(words: str) -> frozenset[str]:
    """Split a text into a set of words."""
    return frozenset(words.split())


# A column only describes its rows if its name has one of these words anywhere...
_REMARKS = vocabulary(
    "note notes comment comments remark remarks feedback explanation explanations rationale "
    "reasoning cot solution solutions hint hints meta metadata original translation revision "
    "revised reviewer validator time timestamp date duration latency rt ms seconds token tokens "
    "word words length url link websites unnamed why reason reasons justification analysis "
    "discussion derivation working workings proof thinking thought thoughts expl objective "
    "erklärung erläuterung begründung lösung lösungsweg kommentar anmerkung bemerkung notiz "
    "hinweis quelle explication commentaire remarque explicación explicacion solución comentario "
    "comentarios nota notas fuente explicação spiegazione toelichting uitleg объяснение решение "
    "комментарий примечание 解析 解释 详解 备注 解説 備考 해설 비고"
)
# ...or ends in one of these: a `passage_source` is a remark, and a `source_passage` is not.
_REMARK_ENDINGS = vocabulary(
    "source sources reference references citation author licence license title description "
    "support tag tags keywords topics skills step steps type kind difficulty id uuid idx index "
    "version year age gender sex seed trial order position block session list run sample "
    "repetition temperature topic subtopic chapter lesson skill"
)
_TEXTS = vocabulary(
    "passage passages context contexts ctx article story paragraph excerpt reading document text "
    "body background scenario vignette case dialogue conversation premise hypothesis sentence "
    "stimulus stimuli question query problem stem prompt input instruction instructions system "
    "message prefix suffix preamble intro table snippet image images img figure picture diagram "
    "audio video code program documents docs paragraphs sentences articles facts evidence"
)
_OUTCOMES = vocabulary(
    "answer answers response responses reply replies output outputs completion completions "
    "continuation generation generations pred prediction predictions"
)
_EXCLUSIONS = vocabulary("exclude excluded exclusion include included discard drop keep skip")
_LABEL = re.compile(r"[\w/-]{0,24}(?: [\w/-]{1,24})?", re.ASCII)
_LANGUAGE = re.compile(r"(?i)[\W_](?:ar|de|en|es|fr|hi|it|ja|ko|nl|pl|pt|ru|tr|zh)\W?$")
_PROSE_BYTES = 40


@dataclass(frozen=True)
class Unread:
    """A column that the table's reader does not use."""

    name: str
    place: int
    """The column's position in the table, from 0."""
    values: Sequence[Any]

    @cached_property
    def texts(self) -> list[str]:
        return ["" if value is None else str(value).strip() for value in self.values]

    @cached_property
    def words(self) -> list[str]:
        """The words of the column's name: `mcAnswer_1` has mc, answer and 1."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)
        return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())

    @property
    def noun(self) -> str:
        """The name's last word that is not a number or a single letter."""
        return next((word for word in self.words[::-1] if word[1:].isalpha()), "")

    @property
    def is_remark(self) -> bool:
        """Whether the name says that the column only describes its rows."""
        if self.noun in ("prob", "probs", "probability"):  # as in `token_prob`
            return "note" in self.words
        # A `case_description` is the case itself.
        is_text = self.noun == "description" and not _TEXTS.isdisjoint(self.words)
        return not _REMARKS.isdisjoint(self.words) or (self.noun in _REMARK_ENDINGS and not is_text)

    @property
    def varies(self) -> bool:
        return len(set(self.texts)) > 1


class Role(NamedTuple):
    """What an unread column might hold, what to do about it, and the test for it."""

    what: str
    advice: str
    fits: Callable[[Unread], object]


def place_of(rows: Sequence[TableRow], name: str) -> int:
    """Give a column's position, or 0 if there is no such column."""
    keys = list(dict.fromkeys(key for row in rows for key in row.cells))
    return keys.index(column_key(name)) if column_key(name) in keys else 0


def unread_columns(
    rows: Sequence[TableRow], read: Iterable[str], watched: Collection[str] = ()
) -> list[Unread]:
    """Find the columns that hold something, are not among `read`, and are not remarks.

    A column whose key is `watched` is no remark, whatever its name. `question_de` beside `question`
    is a translation, and is left out.
    """
    known = set(map(column_key, read))
    spelled: dict[str, str] = {}
    for row in rows:
        if not row.cells.keys() <= spelled.keys():
            spelled |= zip(row.cells, row.names or row.cells, strict=True)
        if len(spelled) * len(rows) > MAX_CELLS:
            raise row.error(f"the table has more than the limit of {MAX_CELLS:,} cells")
    columns = (
        Unread(name, place, [row.cells.get(key) for row in rows])
        for place, (key, name) in enumerate(spelled.items())
        if key not in known and not (_LANGUAGE.search(name) and key[:-2] in spelled.keys() & known)
    )
    return [
        column
        for column in columns
        if (not column.is_remark or column_key(column.name) in watched) and any(column.texts)
    ]


def refuse_unread(rows: Sequence[TableRow], columns: Sequence[Unread], *roles: Role) -> None:
    """Raise if a column fits one of the roles, or marks rows that should be left out."""
    exclusion = Role(
        "marks of rows to leave out",
        "Delete those rows",
        lambda column: column.noun in _EXCLUSIONS and column.varies,
    )
    for role in (*roles, exclusion):
        if found := [column for column in columns if role.fits(column)]:
            first = next(row for row, text in zip(rows, found[0].texts, strict=True) if text)
            names = ", ".join(quote(column.name) for column in found[:12])
            raise first.error(
                f"{names} would not be read, but may hold {role.what}. {role.advice}. "
                "If a column is only for your records, put 'note' in its name"
            )


def is_label(text: str) -> bool:
    """Tell whether a cell is a tag of a word or two, or empty, and so no text for a model."""
    return bool(_LABEL.fullmatch(text))


def unsent_text(sent: Sequence[str], advice: str) -> Role:
    """Make the role of text that is missing from the prompt `sent` for its row.

    In a column whose name gives no hint, only prose counts.
    """

    def fits(column: Unread) -> bool:
        if any(f"{{{column.name}}}" in prompt for prompt in sent):
            return True
        absent = [
            text
            for text, prompt in zip(column.texts, sent, strict=True)
            if not is_label(text) and _plain(text) not in _plain(prompt)
        ]
        if not absent or column.noun in _TEXTS:
            return bool(absent)
        sizes = [len(text.encode(errors="replace")) * (not _is_code(text)) for text in absent]
        # The same text in every row is a title, unless it is a sentence.
        is_prose = column.varies or absent[0].endswith((".", "?", "!", "\u3002"))
        return is_prose and median(sizes) >= _PROSE_BYTES and column.noun not in _OUTCOMES

    return Role("text that the model should be given", advice, fits)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _is_code(text: str) -> bool:
    """Tell whether a text is an address, a hash, a record or the like."""
    return text.isascii() and (" " not in text or text[0] in "[{")


_TOTAL = re.compile(
    r"(?:(?:grand|sub|overall)[ -]?)?totals?|totale|totaal|gesamt(?:ergebnis|summe)?|insgesamt"
    r"|summe|total g[eé]n[eé]ral|total geral|итого|всего|[合总總小][计計]"
)
_STATISTIC = vocabulary("sum all overall count mean average avg median mittelwert moyenne promedio")


def names_total(label: object, *, last: bool = False) -> bool:
    """Tell whether a label names a total. Words like `mean` count only in the `last` rows."""
    text = str(label).strip(" *:.").casefold()
    text = re.sub(r" ?\(.{0,30}\)$|^\S*\d\S* (?=total$)", "", text) if len(text) < 60 else ""
    return bool(_TOTAL.fullmatch(text)) or (last and text in _STATISTIC)


def without_totals(
    rows: Sequence[TableRow],
    keys: Sequence[str],
    notes: list[str],
    unless: Callable[[TableRow], object],
) -> list[TableRow]:
    """Drop the rows in which a spreadsheet sums up the others, and add a note that says so.

    Such a row has its label in one of the columns `keys`, or leaves those empty and begins with the
    label. A row for which `unless` holds is always kept.
    """
    kept: list[TableRow] = []
    totals: list[TableRow] = []
    for row in reversed(rows):
        labels = [cell for key in keys if (cell := row.get(key)) is not None]
        labels = labels or [cell for cell in row.cells.values() if not is_blank(cell)][:1]
        is_total = any(names_total(label, last=not kept) for label in labels) and not unless(row)
        (totals if is_total else kept).append(row)
    if not kept:
        raise rows[0].error("there are only totals, and no rows that they sum up")
    notes += left_out(totals[::-1], "with totals")
    return kept[::-1]


def left_out(rows: Sequence[TableRow], reason: str) -> list[str]:
    """Write the note that these rows were left out. The list is empty if there are none."""
    return [f"Left out {count(len(rows), 'row')} {reason}, from {row.where}." for row in rows[:1]]
