"""Which way a table lies, and which column names its rows."""

from collections.abc import Collection

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.long import benchmark_column, read_long
from steelyard.agreement.tables.roles import NoScores, prepared
from steelyard.agreement.tables.table import listing
from steelyard.agreement.tables.values import Written
from steelyard.agreement.tables.wide import read_transposed, read_wide
from steelyard.core.errors import SteelyardError, choose, quote

LAYOUTS = ("wide", "long", "transposed")
_CLEAR = 0.5  # of `model_likeness`


def read_frame(
    frame: Frame, source: str, layout: str | None, model_column: str | None, wanted: Collection[str]
) -> tuple[list[str], list[Written]]:
    """The models, and each benchmark's cells."""
    if model_column:
        label, transposed = frame.names.index(choose("column", model_column, frame.names)), False
    else:
        label, transposed = _label(frame, settled=layout is not None)
    if layout == "transposed" or (transposed and not layout):
        frame.say("the benchmarks are in rows and the models in columns")
        return read_transposed(frame, label, source, wanted)
    frame, name = prepared(frame, label), frame.names[label]
    if name.casefold() != "model":
        frame.say(
            f"the models are in {f'the column {quote(name)}' if name else f'column {label + 1}'}"
        )
    benchmark = None if layout == "wide" else benchmark_column(frame, label)
    if benchmark is not None:
        frame.say(
            f"each row is one score, of the benchmark in the column {quote(frame.names[benchmark])}"
        )
        return read_long(frame, label, benchmark, source)
    if layout == "long":
        raise SteelyardError(
            f"{frame.sheet.where} has no column of benchmarks. Call it 'benchmark'."
        )
    return read_wide(frame, label, source, wanted)


def no_model_column(where: str, names: list[str]) -> SteelyardError:
    return NoScores(
        f"{where} has no model column; found {listing(names)}. Call the column of models' names "
        "'model', or name it with `steelyard agreement clean --model-column`."
    )


def _label(frame: Frame, *, settled: bool) -> tuple[int, bool]:
    """The column that names the rows, and whether those are benchmarks."""
    kinds = [frame.kind(place) for place in range(len(frame.names))]
    texts = [name if kind == "text" else "" for name, kind in zip(frame.names, kinds, strict=True)]
    heads = [
        name
        for name, kind in zip(frame.names, kinds, strict=True)
        if kind == "numbers"
        and not headings.is_nameless(name)
        and not headings.describes_models(name)
        and not headings.is_statistic(name)
    ]
    across = headings.model_likeness(heads)

    def down(place: int) -> float:
        return headings.model_likeness(list(frame.columns[place][:200]))

    models = headings.first_of(texts, headings.MODEL)
    if models is None:
        models = headings.first_of(frame.names, headings.MODEL)
    if models is not None:
        # Papers put `Model` in the corner of a table whose columns are the models, too.
        transposed = len(heads) > 1 and across > _CLEAR and down(models) < 0
        if len(heads) > 1 and across - down(models) > _CLEAR and not (transposed or settled):
            frame.say("the rows were taken for models; if they are not, use --layout transposed")
        return models, transposed
    questions = headings.first_of(frame.names, headings.QUESTION)
    if questions is not None and headings.model_likeness(frame.names) > _CLEAR:
        return questions, True
    benchmarks = headings.first_of(texts, headings.BENCHMARK)
    maybe = headings.first_of(texts, headings.MODEL_OR_NOT)
    if maybe is not None and across <= _CLEAR:
        return maybe, False
    candidates = [place for place, kind in enumerate(kinds) if kind == "text"]
    likeliest = max(candidates, key=down, default=None)
    if likeliest is not None and down(likeliest) > _CLEAR and down(likeliest) > across:
        return likeliest, False
    is_scores = headings.first_of(heads, headings.SCORE) is not None
    if benchmarks is not None and len(heads) > 1 and not is_scores and across > -_CLEAR:
        return benchmarks, True
    if maybe is not None:
        return maybe, down(maybe) < across - _CLEAR
    if candidates:
        first = candidates[0]
        lean = down(first) - across
        if lean < -_CLEAR and len(heads) > 1 and not is_scores:
            return first, True
        is_free = benchmarks != first and not headings.describes_models(frame.names[first])
        if (
            settled
            or headings.is_nameless(frame.names[first])
            or (is_free and lean > _CLEAR and down(first) > 0)
        ):
            return first, False
    raise no_model_column(frame.sheet.where, frame.names)
