"""Generated questions of our own, with which SCORE runs without a download."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise
from math import comb, gcd
from typing import Any, NamedTuple, TypeVar

from steelyard.core.errors import choose
from steelyard.tasks.sources import Draws


class ChoiceItem(NamedTuple):
    """A generated question, before its options are drawn."""

    text: str
    answer: str
    candidates: Sequence[str]
    """What the wrong options are drawn from; the answer may be among them."""


def _between(draws: Draws, low: int, high: int) -> int:
    """Draw a whole number from `low` to `high`, both included."""
    return draws.one(range(low, high + 1))


def _numeric(draws: Draws, text: str, answer: int, unit: str = "") -> ChoiceItem:
    """Make a question with ten evenly spaced numbers as options, and the answer at any rank."""
    step = max(1, answer // 12)
    lowest = answer - step * _between(draws, 0, min(9, answer // step))
    return ChoiceItem(text, f"{answer}{unit}", [f"{lowest + step * k}{unit}" for k in range(10)])


# In place of MMLU-Pro: facts and short calculations

_CAPITALS = (
    "France:Paris, Japan:Tokyo, Italy:Rome, Spain:Madrid, Egypt:Cairo, Kenya:Nairobi, Peru:Lima, "
    "Canada:Ottawa, Norway:Oslo, Greece:Athens, Portugal:Lisbon, Thailand:Bangkok, Cuba:Havana, "
    "Austria:Vienna, Poland:Warsaw, Ireland:Dublin, Ghana:Accra, Australia:Canberra, "
    "Hungary:Budapest, Finland:Helsinki, Nepal:Kathmandu, Senegal:Dakar, Vietnam:Hanoi"
)
_ELEMENTS = (
    "hydrogen:H, helium:He, carbon:C, nitrogen:N, oxygen:O, sodium:Na, magnesium:Mg, silicon:Si, "
    "chlorine:Cl, potassium:K, calcium:Ca, iron:Fe, copper:Cu, zinc:Zn, silver:Ag, tin:Sn, "
    "gold:Au, mercury:Hg, lead:Pb, tungsten:W"
)
_UNITS = (
    "force:newton, energy:joule, power:watt, pressure:pascal, frequency:hertz, mass:kilogram, "
    "electric charge:coulomb, electrical resistance:ohm, capacitance:farad, inductance:henry, "
    "electric current:ampere, magnetic flux:weber"
)
_OPPOSITES = (
    "hot:cold, early:late, heavy:light, wet:dry, empty:full, loud:quiet, rich:poor, wide:narrow, "
    "strong:weak, clean:dirty, deep:shallow, brave:cowardly, ancient:modern, guilty:innocent, "
    "smooth:rough, sharp:blunt, tame:wild, visible:hidden, temporary:permanent, asleep:awake"
)
_PAST_TENSES = (
    "go:went, eat:ate, buy:bought, teach:taught, swim:swam, write:wrote, fly:flew, take:took, "
    "bring:brought, think:thought, catch:caught, sing:sang, drive:drove, speak:spoke, seek:sought, "
    "freeze:froze, throw:threw, stand:stood, keep:kept, choose:chose"
)
_ORGANS = (
    "pumps blood round the body:heart, takes oxygen from the air:lung, makes urine:kidney, "
    "makes bile:liver, makes insulin:pancreas, stores urine:bladder, detects light:eye, "
    "stores bile:gallbladder, holds the cochlea:ear, makes thyroxine:thyroid"
)


def _fact(table: str, question: str, draws: Draws, *, backward: bool = False) -> ChoiceItem:
    pairs = [pair.split(":")[:: -1 if backward else 1] for pair in table.split(", ")]
    key, value = draws.one(pairs)
    return ChoiceItem(question.format(key), value, [other for _, other in pairs])


def _sum(draws: Draws) -> ChoiceItem:
    a, b = _between(draws, 1, 9), _between(draws, 1, 9)
    return _numeric(draws, f"What is {a} + {b}?", a + b)


def _product(draws: Draws) -> ChoiceItem:
    a, b = _between(draws, 3, 19), _between(draws, 3, 12)
    return _numeric(draws, f"What is {a} times {b}?", a * b)


def _slope(draws: Draws) -> ChoiceItem:
    a, b, x = _between(draws, 2, 7), _between(draws, 2, 9), _between(draws, 1, 6)
    return _numeric(draws, f"What is the slope of y = {a}x^2 + {b}x at x = {x}?", 2 * a * x + b)


def _force(draws: Draws) -> ChoiceItem:
    mass, rate = _between(draws, 2, 20), _between(draws, 2, 9)
    text = f"What net force gives a mass of {mass} kg an acceleration of {rate} m/s^2?"
    return _numeric(draws, text, mass * rate, " N")


def _current(draws: Draws) -> ChoiceItem:
    ohms, amperes = _between(draws, 2, 30), _between(draws, 2, 12)
    text = f"A {ohms} ohm resistor has {ohms * amperes} V across it. What current flows?"
    return _numeric(draws, text, amperes, " A")


def _neutrons(draws: Draws) -> ChoiceItem:
    protons = _between(draws, 6, 30)
    neutrons = protons + _between(draws, 0, 3)
    text = f"How many neutrons has an atom of atomic number {protons} and mass number "
    return _numeric(draws, f"{text}{protons + neutrons}?", neutrons)


def _strand(draws: Draws) -> ChoiceItem:
    strand, *others = ("".join(draws.one("ACGT") for _ in range(5)) for _ in range(14))
    text = f"Which bases pair, position by position, with the DNA sequence {strand}?"
    return ChoiceItem(text, strand.translate(str.maketrans("ACGT", "TGCA")), others)


def _colony(draws: Draws) -> ChoiceItem:
    cells, hours = _between(draws, 3, 15), _between(draws, 2, 5)
    text = f"A colony of {cells} cells doubles every hour. How many are there after {hours} hours?"
    return _numeric(draws, text, cells * 2**hours)


def _binary(draws: Draws) -> ChoiceItem:
    number = _between(draws, 3, 63)
    return _numeric(draws, f"What is the binary number {number:b} in decimal?", number)


def _python(draws: Draws) -> ChoiceItem:
    start, stop, step = _between(draws, 0, 5), _between(draws, 12, 40), _between(draws, 2, 5)
    text = f"In Python, what is len(range({start}, {stop}, {step}))?"
    return _numeric(draws, text, len(range(start, stop, step)))


def _interest(draws: Draws) -> ChoiceItem:
    hundreds, rate, years = _between(draws, 2, 30), _between(draws, 2, 9), _between(draws, 2, 6)
    text = (
        f"How much simple interest do {hundreds}00 euros earn in {years} years at {rate}% a year?"
    )
    return _numeric(draws, text, hundreds * rate * years, " euros")


def _break_even(draws: Draws) -> ChoiceItem:
    cost, margin, units = _between(draws, 2, 20), _between(draws, 2, 9), 10 * _between(draws, 2, 30)
    text = (
        f"A firm has fixed costs of {margin * units} euros. Each unit costs {cost} euros to make "
        f"and sells for {cost + margin}. At how many units does it break even?"
    )
    return _numeric(draws, text, units)


MMLU_PRO: dict[str, list[Callable[[Draws], ChoiceItem]]] = {
    "biology": [partial(_fact, _ORGANS, "Which organ {}?"), _strand, _colony],
    "business": [_interest, _break_even],
    "chemistry": [
        partial(_fact, _ELEMENTS, "What is the chemical symbol of {}?"),
        _neutrons,
    ],
    "computer science": [_binary, _python],
    "geography": [
        partial(_fact, _CAPITALS, "What is the capital of {}?"),
        partial(_fact, _CAPITALS, "Of which country is {} the capital?", backward=True),
    ],
    "language": [
        partial(_fact, _OPPOSITES, 'Which word is the opposite of "{}"?'),
        partial(_fact, _PAST_TENSES, 'What is the past tense of "{}"?'),
    ],
    "math": [_sum, _product, _slope],
    "physics": [partial(_fact, _UNITS, "What is the SI unit of {}?"), _force, _current],
}


# In place of AGIEval: reading, deduction and word problems

_NAMES = ("Amara", "Boris", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ines", "Jamal")
_JOBS = ("baker", "nurse", "pilot", "tailor", "farmer", "judge", "plumber", "teacher")
_TOWNS = ("Ashby", "Brill", "Colne", "Deal", "Epping", "Frome", "Goole", "Hythe")
_KINDS = ("blicks", "dorfs", "fendles", "gomps", "krells", "mubs", "plinks", "snarps", "twiles")
_PLACES = ("first", "second", "third", "fourth", "fifth")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def _passage(draws: Draws) -> tuple[str, list[str], list[str], list[str]]:
    """Describe five people, each with a job and a town. The questions ask about the first."""
    names, jobs, towns = (draws.several(pool, 5) for pool in (_NAMES, _JOBS, _TOWNS))
    facts = [f"{name} works as a {job}." for name, job in zip(names, jobs, strict=True)]
    facts += [f"{name} lives in {town}." for name, town in zip(names, towns, strict=True)]
    return " ".join(draws.several(facts, len(facts))), names, jobs, towns


def _look_up(draws: Draws) -> ChoiceItem:
    passage, names, jobs, _ = _passage(draws)
    return ChoiceItem(f"{passage}\nWho works as a {jobs[0]}?", names[0], names)


def _connect(draws: Draws) -> ChoiceItem:
    passage, _, jobs, towns = _passage(draws)
    return ChoiceItem(f"{passage}\nWhere does the {jobs[0]} live?", towns[0], towns)


def _race(draws: Draws) -> ChoiceItem:
    order, place = draws.several(_NAMES, 5), _between(draws, 0, 4)
    clues = [
        draws.one((f"{a} finished ahead of {b}.", f"{b} finished behind {a}."))
        for a, b in pairwise(order)
    ]
    text = f"Five people ran a race. {' '.join(draws.several(clues, 4))} Who came {_PLACES[place]}?"
    return ChoiceItem(text, order[place], order)


def _weekday(draws: Draws) -> ChoiceItem:
    today, wait = _between(draws, 0, 6), _between(draws, 2, 30)
    text = f"Today is {_DAYS[today]}. What day will it be in {wait} days?"
    return ChoiceItem(text, _DAYS[(today + wait) % 7], _DAYS)


def _chain(draws: Draws) -> ChoiceItem:
    a, b, c = draws.several(_KINDS, 3)
    wrong = [f"All {x} are {y}." for x, y in ((c, a), (b, a), (c, b))]
    wrong += [f"No {a} are {c}.", f"Some {a} are not {c}."]
    text = f"All {a} are {b}. All {b} are {c}. Which statement must be true?"
    return ChoiceItem(text, f"All {a} are {c}.", wrong)


def _exclusion(draws: Draws) -> ChoiceItem:
    a, b, c = draws.several(_KINDS, 3)
    wrong = [f"All {a} are {c}.", f"No {a} are {c}.", f"Some {c} are {b}.", f"All {b} are {a}."]
    text = f"Some {a} are {b}. No {b} are {c}. Which statement must be true?"
    return ChoiceItem(text, f"Some {a} are not {c}.", wrong)


def _shopping(draws: Draws) -> ChoiceItem:
    name, had, bought = draws.one(_NAMES), _between(draws, 2, 9), _between(draws, 2, 9)
    text = f"{name} has {had} apples and buys {bought} more. How many apples has {name} now?"
    return _numeric(draws, text, had + bought)


def _trains(draws: Draws) -> ChoiceItem:
    a, b, hours = 5 * _between(draws, 8, 20), 5 * _between(draws, 8, 20), _between(draws, 2, 7)
    text = (
        f"Two trains start {(a + b) * hours} km apart and head towards each other at {a} km/h "
        f"and {b} km/h. After how many hours do they meet?"
    )
    return _numeric(draws, text, hours)


def _discount(draws: Draws) -> ChoiceItem:
    price, cut = 20 * _between(draws, 2, 25), 5 * _between(draws, 1, 10)
    reduced = price * (100 - cut) // 100
    text = f"After {cut}% off, a coat costs {reduced} euros. What did it cost before?"
    return _numeric(draws, text, price, " euros")


def _equation(draws: Draws) -> ChoiceItem:
    a, b, x = _between(draws, 2, 9), _between(draws, 1, 30), _between(draws, 1, 15)
    return _numeric(draws, f"If {a}x + {b} = {a * x + b}, what is x?", x)


def _mean(draws: Draws) -> ChoiceItem:
    mean = _between(draws, 12, 40)
    known = [mean + _between(draws, -3, 3) for _ in range(3)]
    text = f"The mean of {', '.join(map(str, known))} and n is {mean}. What is n?"
    return _numeric(draws, text, 4 * mean - sum(known))


def _arithmetic_series(draws: Draws) -> ChoiceItem:
    start, step = _between(draws, 1, 20), _between(draws, 1, 9)
    shown = ", ".join(str(start + step * k) for k in range(4))
    return _numeric(draws, f"What comes next in the sequence {shown}?", start + 4 * step)


def _geometric_series(draws: Draws) -> ChoiceItem:
    start, ratio = _between(draws, 1, 12), _between(draws, 2, 4)
    shown = ", ".join(str(start * ratio**k) for k in range(4))
    return _numeric(draws, f"What comes next in the geometric sequence {shown}?", start * ratio**4)


AGIEVAL: dict[str, list[Callable[[Draws], ChoiceItem]]] = {
    "algebra": [_equation, _mean],
    "deduction": [_chain, _exclusion],
    "ordering": [_race, _weekday],
    "reading": [_look_up, _connect],
    "sequences": [_arithmetic_series, _geometric_series],
    "word_problems": [_shopping, _trains, _discount],
}


# In place of MATH, in its seven subjects


class MathItem(NamedTuple):
    """A generated problem, with its answer in one of the forms that MATH uses."""

    text: str
    answer: str
    level: str


def _problem(level: int, text: str, answer: int | Fraction | str) -> MathItem:
    if isinstance(answer, Fraction) and answer.denominator > 1:
        sign = "-" if answer < 0 else ""
        answer = f"{sign}\\frac{{{abs(answer.numerator)}}}{{{answer.denominator}}}"
    return MathItem(text, str(answer), f"Level {level}")


def _addition(draws: Draws) -> MathItem:
    a, b = _between(draws, 1, 12), _between(draws, 1, 9)
    return _problem(1, f"What is ${a} + {b}$?", a + b)


def _multiplication(draws: Draws) -> MathItem:
    a, b = _between(draws, 2, 12), _between(draws, 2, 9)
    return _problem(1, f"What is ${a} \\times {b}$?", a * b)


def _fractions(draws: Draws) -> MathItem:
    a, b = draws.several(range(2, 13), 2)
    text = f"Write $\\frac{{1}}{{{a}}} + \\frac{{1}}{{{b}}}$ as one fraction in lowest terms."
    return _problem(2, text, Fraction(a + b, a * b))


def _linear(draws: Draws) -> MathItem:
    a, b, x = _between(draws, 2, 9), _between(draws, 1, 20), _between(draws, -6, 12)
    return _problem(1, f"Solve ${a}x + {b} = {a * x + b}$ for $x$.", x)


def _roots(draws: Draws) -> MathItem:
    a, b = sorted(draws.several(range(1, 12), 2))
    text = f"List both solutions of $x^2 - {a + b}x + {a * b} = 0$, with a comma between them."
    return _problem(3, text, f"{a}, {b}")


def _expansion(draws: Draws) -> MathItem:
    a, b = _between(draws, 1, 9), _between(draws, 1, 9)
    return _problem(2, f"Multiply out $(x + {a})(x + {b})$.", f"x^2 + {a + b}x + {a * b}")


def _committee(draws: Draws) -> MathItem:
    people, seats = _between(draws, 5, 14), _between(draws, 2, 4)
    text = f"In how many ways can {seats} of {people} people be picked, if order does not matter?"
    return _problem(2, text, comb(people, seats))


def _marbles(draws: Draws) -> MathItem:
    red, blue = _between(draws, 2, 9), _between(draws, 2, 9)
    text = (
        f"Two marbles are drawn, without replacement, from a bag of {red} red and {blue} blue "
        "ones. What is the probability that both are red?"
    )
    return _problem(4, text, Fraction(comb(red, 2), comb(red + blue, 2)))


def _rectangle(draws: Draws) -> MathItem:
    a, b = draws.several(range(2, 13), 2)
    return _problem(1, f"What is the area of a rectangle with sides {a} and {b}?", a * b)


def _circle(draws: Draws) -> MathItem:
    radius = _between(draws, 2, 20)
    text = f"A circle has diameter {2 * radius}. What is its area, in terms of $\\pi$?"
    return _problem(2, text, f"{radius**2}\\pi")


def _diagonal(draws: Draws) -> MathItem:
    edge = _between(draws, 2, 20)
    text = f"A cube has volume {edge**3}. Exactly how far apart are two opposite corners of it?"
    return _problem(4, text, f"{edge}\\sqrt{{3}}")


def _divisor(draws: Draws) -> MathItem:
    shared = _between(draws, 2, 12)
    a, b = (shared * factor for factor in draws.several(range(2, 12), 2))
    return _problem(2, f"What is the greatest common divisor of {a} and {b}?", gcd(a, b))


def _remainder(draws: Draws) -> MathItem:
    base, power, modulus = _between(draws, 2, 9), _between(draws, 20, 99), draws.one((11, 13, 17))
    text = f"What remainder does ${base}^{{{power}}}$ leave on division by {modulus}?"
    return _problem(5, text, pow(base, power, modulus))


def _octal(draws: Draws) -> MathItem:
    number = _between(draws, 9, 300)
    return _problem(3, f"Write the decimal number {number} in base 8.", f"{number:o}_8")


def _inequality(draws: Draws) -> MathItem:
    a, b = sorted(draws.several(range(1, 12), 2))
    sign, ends = draws.one((("<", "()"), ("\\le", "[]")))
    text = f"For which real $x$ is $x^2 - {a + b}x + {a * b} {sign} 0$? Give an interval."
    return _problem(4, text, f"{a}, {b}".join(ends))


def _cubes_of_roots(draws: Draws) -> MathItem:
    total, product = _between(draws, 3, 9), _between(draws, 1, 9)
    text = f"The roots of $x^2 - {total}x + {product}$ are $r$ and $s$. What is $r^3 + s^3$?"
    return _problem(5, text, total**3 - 3 * total * product)


def _series(draws: Draws) -> MathItem:
    first, ratio = _between(draws, 1, 9), _between(draws, 2, 7)
    text = f"Evaluate $\\sum_{{k=0}}^{{\\infty}} \\frac{{{first}}}{{{ratio}^k}}$."
    return _problem(3, text, Fraction(first * ratio, ratio - 1))


def _midpoint(draws: Draws) -> MathItem:
    x, y, dx, dy = (_between(draws, low, 6) for low in (-6, -6, 1, 1))
    text = f"Which point lies halfway between $({x - dx}, {y - dy})$ and $({x + dx}, {y + dy})$?"
    return _problem(2, text, f"({x}, {y})")


def _determinant(draws: Draws) -> MathItem:
    a, b, c, d = (_between(draws, -5, 9) for _ in range(4))
    matrix = f"\\begin{{pmatrix}} {a} & {b} \\\\ {c} & {d} \\end{{pmatrix}}"
    return _problem(3, f"What is the determinant of ${matrix}$?", a * d - b * c)


def _double_angle(draws: Draws) -> MathItem:
    sine = Fraction(*sorted(draws.several(range(1, 10), 2)))
    text = f"Given that $\\sin t = {sine}$, what is $\\cos 2t$?"
    return _problem(4, text, 1 - 2 * sine**2)


MATH: dict[str, list[Callable[[Draws], MathItem]]] = {
    "algebra": [_linear, _expansion, _roots],
    "counting_and_probability": [_committee, _marbles],
    "geometry": [_rectangle, _circle, _diagonal],
    "intermediate_algebra": [_series, _inequality, _cubes_of_roots],
    "number_theory": [_divisor, _octal, _remainder],
    "prealgebra": [_addition, _multiplication, _fractions],
    "precalculus": [_midpoint, _determinant, _double_angle],
}


DATASETS = ("mmlu_pro", "agieval", "math")

Item = TypeVar("Item", ChoiceItem, MathItem)

_PER_SUBJECT = 40
# As in the official data, most of MMLU-Pro's questions have ten options.
_MMLU_PRO_COUNTS = (3, 4, 5, 6, 7, 8, 9, *[10] * 13)


def questions(dataset: str, secret: int | None = None) -> list[dict[str, Any]]:
    """Generate the starter rows of a dataset. Each answer is computed along with its question.

    A secret gives other rows, none of which asks what a public one does.
    """
    dataset = choose("dataset", dataset, DATASETS)
    shown = [] if secret is None else questions(dataset)
    public = {row.get("question") or row["problem"] for row in shown}
    if dataset == "math":
        return [
            {"problem": item.text, "answer": item.answer, "subject": subject, "level": item.level}
            for subject, item, _ in _drawn(MATH, secret)
            if item.text not in public
        ]
    subjects, counts = {
        "mmlu_pro": (MMLU_PRO, _MMLU_PRO_COUNTS),
        "agieval": (AGIEVAL, (4, 5)),
    }[dataset]
    return [
        _with_options(item, draws.one(counts), draws) | {"subject": subject}
        for subject, item, draws in _drawn(subjects, secret)
        if item.text not in public
    ]


def _drawn(
    subjects: Mapping[str, Sequence[Callable[[Draws], Item]]], secret: int | None
) -> Iterator[tuple[str, Item, Draws]]:
    """Draw distinct questions of each subject, from its generators in turn."""
    for subject, generators in subjects.items():
        draws, seen, turn = Draws(subject, secret), set[str](), 0
        while len(seen) < _PER_SUBJECT:
            item = generators[turn % len(generators)](draws)
            turn += 1
            if item.text not in seen:
                seen.add(item.text)
                yield subject, item, draws


def _with_options(item: ChoiceItem, count: int, draws: Draws) -> dict[str, Any]:
    wrong = [option for option in dict.fromkeys(item.candidates) if option != item.answer]
    options = draws.several([item.answer, *draws.several(wrong, count - 1)], count)
    return {"question": item.text, "options": options, "answer_index": options.index(item.answer)}
