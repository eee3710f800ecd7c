"""Stand-ins for AGIEval: reading, deduction and word problems."""

from collections.abc import Callable
from itertools import pairwise

from steelyard.robustness.starter.items import Choice, between, numeric
from steelyard.tasks.draws import Draws

_NAMES = ("Amara", "Boris", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ines", "Jamal")
_JOBS = ("baker", "nurse", "pilot", "tailor", "farmer", "judge", "plumber", "teacher")
_TOWNS = ("Ashby", "Brill", "Colne", "Deal", "Epping", "Frome", "Goole", "Hythe")
_KINDS = ("blicks", "dorfs", "fendles", "gomps", "krells", "mubs", "plinks", "snarps", "twiles")
_PLACES = ("first", "second", "third", "fourth", "fifth")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def _passage(draws: Draws) -> tuple[str, list[str], list[str], list[str]]:
    """Five people, each with a job and a town. The questions ask about the first."""
    names, jobs, towns = (draws.several(pool, 5) for pool in (_NAMES, _JOBS, _TOWNS))
    facts = [f"{name} works as a {job}." for name, job in zip(names, jobs, strict=True)]
    facts += [f"{name} lives in {town}." for name, town in zip(names, towns, strict=True)]
    return " ".join(draws.several(facts, len(facts))), names, jobs, towns


def _look_up(draws: Draws) -> Choice:
    passage, names, jobs, _ = _passage(draws)
    return Choice(f"{passage}\nWho works as a {jobs[0]}?", names[0], names)


def _connect(draws: Draws) -> Choice:
    passage, _, jobs, towns = _passage(draws)
    return Choice(f"{passage}\nWhere does the {jobs[0]} live?", towns[0], towns)


def _race(draws: Draws) -> Choice:
    order, place = draws.several(_NAMES, 5), between(draws, 0, 4)
    clues = [
        draws.one((f"{a} finished ahead of {b}.", f"{b} finished behind {a}."))
        for a, b in pairwise(order)
    ]
    text = f"Five people ran a race. {' '.join(draws.several(clues, 4))} Who came {_PLACES[place]}?"
    return Choice(text, order[place], order)


def _weekday(draws: Draws) -> Choice:
    today, wait = between(draws, 0, 6), between(draws, 2, 30)
    text = f"Today is {_DAYS[today]}. What day will it be in {wait} days?"
    return Choice(text, _DAYS[(today + wait) % 7], _DAYS)


def _chain(draws: Draws) -> Choice:
    a, b, c = draws.several(_KINDS, 3)
    wrong = [f"All {x} are {y}." for x, y in ((c, a), (b, a), (c, b))]
    wrong += [f"No {a} are {c}.", f"Some {a} are not {c}."]
    text = f"All {a} are {b}. All {b} are {c}. Which statement must be true?"
    return Choice(text, f"All {a} are {c}.", wrong)


def _exclusion(draws: Draws) -> Choice:
    a, b, c = draws.several(_KINDS, 3)
    wrong = [f"All {a} are {c}.", f"No {a} are {c}.", f"Some {c} are {b}.", f"All {b} are {a}."]
    text = f"Some {a} are {b}. No {b} are {c}. Which statement must be true?"
    return Choice(text, f"Some {a} are not {c}.", wrong)


def _shopping(draws: Draws) -> Choice:
    name, had, bought = draws.one(_NAMES), between(draws, 2, 9), between(draws, 2, 9)
    text = f"{name} has {had} apples and buys {bought} more. How many apples has {name} now?"
    return numeric(draws, text, had + bought)


def _trains(draws: Draws) -> Choice:
    a, b, hours = 5 * between(draws, 8, 20), 5 * between(draws, 8, 20), between(draws, 2, 7)
    text = (
        f"Two trains start {(a + b) * hours} km apart and head towards each other at {a} km/h "
        f"and {b} km/h. After how many hours do they meet?"
    )
    return numeric(draws, text, hours)


def _discount(draws: Draws) -> Choice:
    price, cut = 20 * between(draws, 2, 25), 5 * between(draws, 1, 10)
    reduced = price * (100 - cut) // 100
    text = f"After {cut}% off, a coat costs {reduced} euros. What did it cost before?"
    return numeric(draws, text, price, " euros")


def _equation(draws: Draws) -> Choice:
    a, b, x = between(draws, 2, 9), between(draws, 1, 30), between(draws, 1, 15)
    return numeric(draws, f"If {a}x + {b} = {a * x + b}, what is x?", x)


def _mean(draws: Draws) -> Choice:
    mean = between(draws, 12, 40)
    known = [mean + between(draws, -3, 3) for _ in range(3)]
    text = f"The mean of {', '.join(map(str, known))} and n is {mean}. What is n?"
    return numeric(draws, text, 4 * mean - sum(known))


def _arithmetic_series(draws: Draws) -> Choice:
    start, step = between(draws, 1, 20), between(draws, 1, 9)
    shown = ", ".join(str(start + step * k) for k in range(4))
    return numeric(draws, f"What comes next in the sequence {shown}?", start + 4 * step)


def _geometric_series(draws: Draws) -> Choice:
    start, ratio = between(draws, 1, 12), between(draws, 2, 4)
    shown = ", ".join(str(start * ratio**k) for k in range(4))
    return numeric(draws, f"What comes next in the geometric sequence {shown}?", start * ratio**4)


SUBJECTS: dict[str, list[Callable[[Draws], Choice]]] = {
    "algebra": [_equation, _mean],
    "deduction": [_chain, _exclusion],
    "ordering": [_race, _weekday],
    "reading": [_look_up, _connect],
    "sequences": [_arithmetic_series, _geometric_series],
    "word_problems": [_shopping, _trains, _discount],
}
