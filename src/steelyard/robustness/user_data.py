"""Reading a user's questions and their answer key.

A table may name its columns and write its answers in many ways. Where one could mean two things,
or a column that is not read could change the questions, the reader stops and names the row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from steelyard.core.errors import quote
from steelyard.core.hashing import digest
from steelyard.core.rows import (
    Role,
    TableRow,
    Unread,
    column_key,
    is_blank,
    is_label,
    left_out,
    place_of,
    refuse_unread,
    unread_columns,
    unsent_text,
    vocabulary,
    without_totals,
)
from steelyard.robustness.answer_keys import (
    ALIAS_COLUMNS,
    could_name,
    fold,
    read_aliases,
    right_options,
    right_values,
)
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.graders import dataset_for
from steelyard.robustness.questions import (
    Question,
    as_list,
    as_text,
    checked_options,
    first_column,
    option_columns,
    read_level,
    read_options,
    whole_number,
)

QUESTION_COLUMNS = ("question_text", "question", "problem", "query", "prompt", "stem", "input")
# Beside a column that says it is the right one, `answer` is someone's attempt or the working.
ANSWER_COLUMNS = (
    *("answer_index", "answer_number", "answer_letter", "answer_text"),
    *("correct_answer", "correct_answer_num", "correct_option", "right_answer", "true_answer"),
    *("final_answer", "gold_answer", "expected_answer", "ground_truth", "answer_key", "gold"),
    *("answer", "correct", "label", "target", "key", "solution"),
)
KEY_COLUMNS = (*ANSWER_COLUMNS, "answers")
"""Beside another answer column, `answers` could be the options, and so is not read."""
_ID_COLUMNS = ("id", "question_id")
_SUBJECT_COLUMNS = ("subject", "category", "topic", "type")
_NO_SUBJECT = "general knowledge"
_PASSAGE_COLUMNS = ("passage", "flores_passage", "context")
_SYSTEM_COLUMNS = ("system_prompt", "system_message")
_WORKING_COLUMNS = ("working", "reasoning", "rationale")
_DISTRACTORS = [
    f"{prefix} {number}"
    for prefix in ("incorrect answer", "wrong answer", "distractor")
    for number in range(1, len(LETTERS))
]
_OPTIONS = vocabulary(
    "option options opt choice choices alternative alternatives distractor distractors foil foils"
)
_COUNTING = vocabulary("n num number nb shuffle")
_ORDINALS = vocabulary("first second third fourth fifth")
_WRONG = re.compile(r"(?:wrong|incorrect|false)(?:answers?)?[a-z]?\d*")
_ALSO_RIGHT = vocabulary("alias aliases synonyms accepted acceptable alt alternate also tolerance")


def drop_totals(rows: Sequence[TableRow], notes: list[str]) -> list[TableRow]:
    """Leave out the rows in which a spreadsheet sums up the others, and add a note."""
    asked = first_column(rows, QUESTION_COLUMNS) or "question"
    # After a passage, "Total?" is a question.
    return without_totals(
        rows, (asked, *_ID_COLUMNS), notes, lambda row: first_column([row], _PASSAGE_COLUMNS)
    )


def drop_repeats(rows: Sequence[TableRow], notes: list[str]) -> list[TableRow]:
    """Leave out repeated rows, which would count double and narrow the interval."""
    first: dict[str, TableRow] = {}
    repeats = [row for row in rows if first.setdefault(repr(row.cells), row) is not row]
    notes += left_out(repeats, "found earlier in the file too")
    return list(first.values())


def read_questions(
    rows: Sequence[TableRow], notes: list[str], separator: str = "", grader: object = None
) -> tuple[str, list[Question]]:
    """Read rows as questions, and name their dataset. Rows that share an id may be one question."""
    asked = first_column(rows, QUESTION_COLUMNS) or "question"
    answered = first_column(rows, KEY_COLUMNS) or "answer"
    named = first_column(rows, _SUBJECT_COLUMNS) or "subject"
    passages = first_column(rows, _PASSAGE_COLUMNS) or "passage"
    option_names = option_columns(rows)
    wrong = _DISTRACTORS if not option_names and first_column(rows[:1], _DISTRACTORS) else []
    reworded, instructed = paraphrase_columns(rows), system_column(rows, notes)
    alias_names = [] if option_names or wrong else _matching(rows, ALIAS_COLUMNS)
    rows = _filled_down(rows, answered)
    wordings = [_wordings(row, asked, reworded, passages) for row in rows]
    texts = [text for text, *_ in wordings]
    answers = [as_text(row.require(answered)) for row in rows]
    read = [asked, answered, passages, instructed, "level", *option_names, *wrong, *reworded]
    read += [*alias_names, *ANSWER_COLUMNS, *_SUBJECT_COLUMNS]
    unread = unread_columns(rows, read)

    options: list[tuple[str, ...]] = [()] * len(rows)
    if option_names:
        options = [read_options(row, option_names) for row in rows]
    elif wrong:
        options = list(map(_shuffled, rows, answers))
    if options[0]:
        roles = [more_options(options, option_names or wrong)]
    else:
        _refuse_positions(rows, read, answers)
        roles = _roles_beside_values(unread, texts, answers, place_of(rows, answered))
    refuse_unread(rows, unread, *roles, more_text(texts, options))

    aliases: list[tuple[str, ...]] = [()] * len(rows)
    if option_names:
        golds = [LETTERS[index] for index in right_options(rows, answered, options)]
    elif wrong:
        golds = [LETTERS[o.index(a)] for o, a in zip(options, answers, strict=True)]
    else:
        if grader is None:
            _refuse_labels(rows[0], answered, answers)
        golds = right_values(rows, answered, separator)
        aliases = read_aliases(rows, answered, alias_names)
        # With spaces around it, a bar could also be a shell's pipe.
        if parted := [a for at, a in enumerate(answers) if a.startswith(f"{golds[at]} | ")]:
            notes.append(
                f"The bar in an answer such as {quote(parted[0])} is taken to part aliases, any of "
                'which is right. To keep a bar, write the answer as ["ls | wc"].'
            )

    spellings: dict[str, str] = {}
    questions = []
    for at, row in enumerate(rows):
        subject = as_text(row.get(named))
        subject = spellings.setdefault(subject.casefold(), subject) or _NO_SUBJECT
        questions.append(
            Question(
                id=_id_of(row),
                subject=subject,
                text=texts[at],
                gold=golds[at],
                upstream_gold=golds[at],
                options=options[at],
                category=subject,
                level=read_level(row),
                aliases=aliases[at],
                paraphrases=tuple(wordings[at][1:]),
                system=as_text(row.get(instructed)) or None,
                working=_working(row, answers[at]),
            )
        )
    _refuse_contradictions(rows, questions)
    dataset = "custom" if options[0] else dataset_for(golds, grader)
    return dataset, _joined_by_id(rows, questions, notes)


def system_column(rows: Sequence[TableRow], notes: list[str]) -> str:
    """Name the column of system messages. One named `system` may only tag its rows."""
    if name := first_column(rows, _SYSTEM_COLUMNS):
        return name
    # Where only some are tags, as among "Renal" and "Central nervous system", it is left unread.
    are_tags = [is_label(text) for row in rows if (text := as_text(row.get("system")))]
    if not any(are_tags):
        return "system"
    if all(are_tags):
        notes.append(
            "The column 'system' has only a word or two in each row, so it is taken for a tag. To "
            "send it to the model, name it system_prompt."
        )
    return _SYSTEM_COLUMNS[0]


def _working(row: TableRow, answer: str) -> str:
    """Give the steps to a row's answer, from a column of their own or from a worked solution."""
    if name := first_column([row], _WORKING_COLUMNS):
        return as_text(row.get(name))
    return answer if "\\boxed" in answer else answer.rpartition("####")[0].strip()


def _matching(rows: Sequence[TableRow], pattern: re.Pattern[str]) -> list[str]:
    return list(filter(pattern.fullmatch, dict.fromkeys(key for row in rows for key in row.cells)))


def _id_of(row: TableRow) -> str:
    return as_text(row.get(first_column([row], _ID_COLUMNS) or "id"))


def more_text(texts: Sequence[str], options: Sequence[Sequence[str]]) -> Role:
    """Make the test for an unread column with text that the model should have been given."""
    sent = [" ".join([text, *choices]) for text, choices in zip(texts, options, strict=True)]
    return unsent_text(
        sent,
        "Name the column passage, system_prompt or paraphrase, or put its text in the question",
    )


def more_options(options: Sequence[Sequence[str]], read: Sequence[str]) -> Role:
    """Make the test for an unread column with options that the columns `read` do not have."""
    stems = {_stem(column_key(name)) for name in read[1:]}

    def fits(column: Unread) -> bool:
        key = column_key(column.name)
        is_named = column.noun in _OPTIONS and _COUNTING.isdisjoint(column.words)
        if not (is_named or _WRONG.fullmatch(key) or _stem(key) in stems):
            return False
        return any(
            as_text(item) not in ("", *known)
            for value, known in zip(column.values, options, strict=True)
            for item in as_list(value) or [value]
        )

    return Role(
        "options",
        "Name the options A, B, C and so on, or the wrong ones distractor1, distractor2, or list "
        "them all in one column named options",
        fits,
    )


def _roles_beside_values(
    unread: Sequence[Unread], texts: Sequence[str], answers: Sequence[str], before: int
) -> list[Role]:
    """Make the tests for unread columns where no options were found. Any sign of them counts."""
    # The operands of a generated sum are in its question.
    fresh = [c for c in unread if not all(map(str.__contains__, texts, c.texts))]
    stems = Counter(_stem(c.name) for c in fresh if _is_numbered(c))
    ahead = [column for column in fresh if column.place < before]
    across = ([as_text(c.values[at]) for c in ahead] for at in range(len(answers)))
    named_ahead = ahead if all(map(could_name, answers, across)) else []
    by_name = more_options([()] * len(answers), ())

    def holds_options(column: Unread) -> bool:
        lists = (list(map(as_text, as_list(value) or ())) for value in column.values)
        return bool(
            by_name.fits(column)
            or (_is_numbered(column) and stems[_stem(column.name)] > 1)
            or column in named_ahead
            or all(map(could_name, answers, lists))
        )

    def holds_answers(column: Unread) -> bool:
        is_second = re.fullmatch(r"answers|answer\d+", column_key(column.name))
        return bool(is_second or _ALSO_RIGHT & set(column.words)) and column.texts != answers

    return [
        by_name._replace(fits=holds_options),
        Role("other answers to accept", "List them in a column named aliases", holds_answers),
    ]


def _refuse_positions(
    rows: Sequence[TableRow], read: Sequence[str], answers: Sequence[str]
) -> None:
    """Stop where every answer is a position in a series of columns, whatever they are called."""
    if None in map(whole_number, answers):
        return
    series = defaultdict(list)
    for column in unread_columns(rows, read, watched=rows[0].cells):
        if _ORDINALS.intersection(column.words):
            series[""].append(column)
        elif _is_numbered(column) and column.is_remark:
            series[_stem(column.name)].append(column)
    for columns in series.values():
        if all(map(could_name, answers, zip(*(c.texts for c in columns), strict=True))):
            refuse_unread(rows, columns, more_options((), ())._replace(fits=bool))


def _is_numbered(column: Unread) -> bool:
    """Tell whether a column's name ends in a number or a single letter."""
    return bool(column.words) and (column.words[-1].isdigit() or len(column.words[-1]) == 1)


def _stem(name: str) -> str:
    """Take the number or the letter off the end of a column's name."""
    return re.sub(r"(?:\d+|\w)\W*$", "", name.casefold())


def _refuse_labels(row: TableRow, column: str, answers: Sequence[str]) -> None:
    letters = all(answer.upper() in tuple(LETTERS[:10]) for answer in answers)
    if letters or column in ("answer_index", "correct_option"):
        raise row.error(
            f"{row.spelled(column)!r} holds {'letters' if letters else 'positions'}, but no column "
            "holds options. Name them A, B, C and so on, or list them in one column named options"
        )


def _refuse_contradictions(rows: Sequence[TableRow], questions: Sequence[Question]) -> None:
    first: dict[object, tuple[TableRow, str]] = {}
    for row, question in zip(rows, questions, strict=True):
        asked = question.text, question.options, question.subject, question.system
        earlier, gold = first.setdefault(asked, (row, question.gold))
        if gold != question.gold:
            raise row.error(
                f"the same question has another answer at {earlier.where}. Delete one of the "
                "rows, or put what tells them apart in the question"
            )


def _shuffled(row: TableRow, answer: str) -> tuple[str, ...]:
    """Put the right answer among the wrong ones, in an order that their texts alone decide."""
    texts = [answer, *filter(None, (as_text(row.get(name)) for name in _DISTRACTORS))]
    order = sorted(texts, key=lambda text: digest([text, sorted(texts)]))
    return checked_options(row, "distractors", order)


# Paraphrases, as further columns or as rows that share an id

MAX_PARAPHRASES = 100

_PARAPHRASE = re.compile(
    r"(?:question)?(?:paraphrase[sd]?|rephras(?:ed?|ings?)|reword(?:ed|ings?))(?:questions?)?"
    r"(?:\d*|[a-z])"
)
_CHANCE = 0.25  # the share of unrelated questions that could have the same answer


def paraphrase_columns(rows: Sequence[TableRow]) -> list[str]:
    """Find the columns of other wordings. One that only numbers or tags its rows is none."""
    return [
        name
        for name in _matching(rows, _PARAPHRASE)
        if not all(is_label(as_text(row.get(name))) for row in rows)
    ]


def _wordings(row: TableRow, asked: str, reworded: Sequence[str], passages: str) -> list[str]:
    """List a row's question and then its paraphrases, each after the passage."""
    cells = [row.require(asked)]
    for name in reworded:
        # A question may have bars and line breaks itself, so they part a cell only under a plural.
        marks = r"\A\[|[|\n]" if name.endswith("s") else r"\A\[\s*[\]\"']"
        listed = as_list(cell) if re.search(marks, as_text(cell := row.get(name))) else None
        cells += [cell] if listed is None else listed
    passage = as_text(row.get(passages))
    texts = dict.fromkeys(filter(None, map(as_text, cells)))
    return ["\n\n".join(filter(None, (passage, text))) for text in texts]


def _filled_down(rows: Sequence[TableRow], answered: str) -> list[TableRow]:
    """Let a row without an answer take its blank cells from the last row with its id."""
    last: dict[str, TableRow] = {}
    filled = []
    for row in rows:
        if (name := _id_of(row)) in last and row.get(answered) is None:
            given = {key: cell for key, cell in row.cells.items() if not is_blank(cell)}
            row = replace(row, cells={**last[name].cells, **given}, names=last[name].names)
        if name:
            last[name] = row
        filled.append(row)
    return filled


def _joined_by_id(
    rows: Sequence[TableRow], questions: Sequence[Question], notes: list[str]
) -> list[Question]:
    """Make one question of the rows that share an id, if these agree in all but their wording."""
    firsts = _first_with_id(questions, by_subject=False)
    if not all(_is_reworded(q, questions[at]) for q, at in zip(questions, firsts, strict=True)):
        firsts = _first_with_id(questions, by_subject=True)  # ids may start again in each subject
    later = [at for at, first in enumerate(firsts) if at != first]
    if odd := [at for at in later if not _is_reworded(questions[at], questions[firsts[at]])]:
        unlike = (
            f"has the id of {rows[firsts[odd[0]]].where}, but another answer, other options or "
            "another system message"
        )
        if len(later) - len(odd) > _CHANCE * len(later):
            raise rows[odd[0]].error(
                f"this row {unlike}. Rows that share an id are paraphrases of one question. If "
                "they are not, give each its own id, or put 'note' in the name of that column"
            )
        notes.append(f"{rows[odd[0]].where} {unlike}, so no row is taken for a paraphrase.")
        firsts = list(range(len(questions)))
    groups: dict[int, list[Question]] = defaultdict(list)
    for question, first in zip(questions, firsts, strict=True):
        groups[first].append(question)
    return [_joined(rows[first], group) for first, group in groups.items()]


def _first_with_id(questions: Sequence[Question], *, by_subject: bool) -> list[int]:
    """For each question, give the index of the first that has its id."""
    seen: dict[tuple[str, str], int] = {}
    return [
        seen.setdefault((q.id, q.subject * by_subject), at) if q.id else at
        for at, q in enumerate(questions)
    ]


def _is_reworded(one: Question, other: Question) -> bool:
    ours, theirs = ((fold(q.answer), sorted(map(fold, q.options)), q.system) for q in (one, other))
    return ours == theirs


def _joined(row: TableRow, group: Sequence[Question]) -> Question:
    _, *paraphrases = dict.fromkeys(text for question in group for text in question.wordings)
    if len(paraphrases) > MAX_PARAPHRASES:
        raise row.error(f"this question has more than the limit of {MAX_PARAPHRASES} paraphrases")
    aliases = dict.fromkeys(alias for question in group for alias in question.aliases)
    return replace(group[0], paraphrases=tuple(paraphrases), aliases=tuple(aliases))
