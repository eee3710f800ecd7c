"""Stand-ins for MMLU-Pro: short questions of fact and calculation in eight subjects."""

from collections.abc import Callable
from functools import partial

from steelyard.robustness.starter.items import Choice, between, numeric
from steelyard.tasks.draws import Draws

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


def _fact(table: str, question: str, draws: Draws, *, backward: bool = False) -> Choice:
    pairs = [pair.split(":")[:: -1 if backward else 1] for pair in table.split(", ")]
    key, value = draws.one(pairs)
    return Choice(question.format(key), value, [other for _, other in pairs])


def _sum(draws: Draws) -> Choice:
    a, b = between(draws, 1, 9), between(draws, 1, 9)
    return numeric(draws, f"What is {a} + {b}?", a + b)


def _product(draws: Draws) -> Choice:
    a, b = between(draws, 3, 19), between(draws, 3, 12)
    return numeric(draws, f"What is {a} times {b}?", a * b)


def _slope(draws: Draws) -> Choice:
    a, b, x = between(draws, 2, 7), between(draws, 2, 9), between(draws, 1, 6)
    return numeric(draws, f"What is the slope of y = {a}x^2 + {b}x at x = {x}?", 2 * a * x + b)


def _force(draws: Draws) -> Choice:
    mass, rate = between(draws, 2, 20), between(draws, 2, 9)
    text = f"What net force gives a mass of {mass} kg an acceleration of {rate} m/s^2?"
    return numeric(draws, text, mass * rate, " N")


def _current(draws: Draws) -> Choice:
    ohms, amperes = between(draws, 2, 30), between(draws, 2, 12)
    text = f"A {ohms} ohm resistor has {ohms * amperes} V across it. What current flows?"
    return numeric(draws, text, amperes, " A")


def _neutrons(draws: Draws) -> Choice:
    protons = between(draws, 6, 30)
    neutrons = protons + between(draws, 0, 3)
    text = f"How many neutrons has an atom of atomic number {protons} and mass number "
    return numeric(draws, f"{text}{protons + neutrons}?", neutrons)


def _strand(draws: Draws) -> Choice:
    strand, *others = ("".join(draws.one("ACGT") for _ in range(5)) for _ in range(14))
    text = f"Which bases pair, position by position, with the DNA sequence {strand}?"
    return Choice(text, strand.translate(str.maketrans("ACGT", "TGCA")), others)


def _colony(draws: Draws) -> Choice:
    cells, hours = between(draws, 3, 15), between(draws, 2, 5)
    text = f"A colony of {cells} cells doubles every hour. How many are there after {hours} hours?"
    return numeric(draws, text, cells * 2**hours)


def _binary(draws: Draws) -> Choice:
    number = between(draws, 3, 63)
    return numeric(draws, f"What is the binary number {number:b} in decimal?", number)


def _python(draws: Draws) -> Choice:
    start, stop, step = between(draws, 0, 5), between(draws, 12, 40), between(draws, 2, 5)
    text = f"In Python, what is len(range({start}, {stop}, {step}))?"
    return numeric(draws, text, len(range(start, stop, step)))


def _interest(draws: Draws) -> Choice:
    hundreds, rate, years = between(draws, 2, 30), between(draws, 2, 9), between(draws, 2, 6)
    text = (
        f"How much simple interest do {hundreds}00 euros earn in {years} years at {rate}% a year?"
    )
    return numeric(draws, text, hundreds * rate * years, " euros")


def _break_even(draws: Draws) -> Choice:
    cost, margin, units = between(draws, 2, 20), between(draws, 2, 9), 10 * between(draws, 2, 30)
    text = (
        f"A firm has fixed costs of {margin * units} euros. Each unit costs {cost} euros to make "
        f"and sells for {cost + margin}. At how many units does it break even?"
    )
    return numeric(draws, text, units)


SUBJECTS: dict[str, list[Callable[[Draws], Choice]]] = {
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
