"""Whatever a model writes the readers answer, and what holds for every value holds for theirs."""

from fractions import Fraction
from string import ascii_uppercase

from hypothesis import given, settings
from hypothesis import strategies as st

from steelyard.robustness import grade_math, read_choice
from steelyard.robustness.answers import maths, upstream

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)

PROSE = [
    *("The best answer is", "Answer:", "option", "is correct", "not", "or", "Wait,", "If"),
    *("A", "b", "C", "J", "(D)", "II", "3", "**", "`", "$", "<b>", "<think>", "</think>", "答案"),
    *("\n", ".", ":", "(", ")", "[", '"', "\\boxed{", "\\text{", "}", "\0", "\ud800", "İ", "²"),
]
LATEX = [
    *("\\frac", "\\sqrt", "\\pi", "\\pm", "\\infty", "\\cup", "\\le", "\\binom", "\\log", "\\sin"),
    *("\\text{", "\\left(", "\\right)", "\\begin{pmatrix}", "\\end{pmatrix}", "\\\\", "&", "\\%"),
    *("0", "1", "2.5", "12", "x", "i", "e", "²", "٣", "^\\circ", *"{}()[]^_+-*/=<,.!|:"),
]
prose = st.lists(st.sampled_from(PROSE) | st.text(max_size=3), max_size=25).map(" ".join)
latex = st.lists(st.sampled_from(LATEX), min_size=1, max_size=10).map(" ".join)
fractions = st.fractions(-999, 999, max_denominator=60)


def written(value: Fraction, factor: int = 1):
    sign, top, bottom = "-" * (value < 0), abs(value.numerator) * factor, value.denominator * factor
    forms = ["\\frac{%d}{%d}", "\\dfrac{%d}{%d}", "%d/%d", "\\left(\\frac{%d}{%d}\\right)"]
    return st.sampled_from([sign + form % (top, bottom) for form in forms])


@quick
@given(prose, st.integers(2, 10))
def test_a_choice_is_one_of_the_options_or_none(response, n_options):
    assert read_choice(response, n_options) in (None, *ascii_uppercase[:n_options])
    assert isinstance(upstream.read_choice(response), str)


@quick
@given(
    prose,
    st.sampled_from(ascii_uppercase[:10]),
    st.sampled_from(["%s", "%s.", "(%s)", "**%s**", "$\\boxed{%s}$"]),
)
def test_a_closing_statement_decides_whatever_came_before(before, letter, form):
    response = f"{before.replace('<think>', '')}.\n\nThe best answer is {form % letter}"
    assert read_choice(response, 10) == letter


@quick
@given(latex, latex)
def test_any_two_answers_get_a_verdict_in_either_order(a, b):
    assert maths.same_math(a, b) is maths.same_math(b, a)
    assert isinstance(upstream.same_math(upstream.read_math(f"\\boxed{{{a}}}"), b), bool)


@quick
@given(st.data(), fractions, fractions, st.integers(1, 9))
def test_fractions_are_the_same_just_when_their_values_are(data, a, b, factor):
    response = f"The final answer is $\\boxed{{{data.draw(written(a, factor))}}}$."
    assert grade_math(response, data.draw(written(a)))
    assert grade_math(response, data.draw(written(b))) == (a == b)


@quick
@given(st.data(), st.lists(st.integers(-99, 99), min_size=3, max_size=5, unique=True))
def test_order_matters_in_a_tuple_and_not_in_a_list(data, values):
    shuffled = data.draw(st.permutations(values))
    a, b = (", ".join(map(str, own)) for own in (values, shuffled))
    assert maths.same_math(a, b)
    assert maths.same_math(f"({a})", f"({b})") == (values == shuffled)
