"""The model-written lists of English words by which a free-text reply is read, in lower case."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(word.replace("_", " ") for word in text.split())


def _numbered(text: str, start: int, step: int = 1) -> dict[str, int]:
    return {word: start + step * index for index, word in enumerate(text.split())}


def _rewrites(*pairs: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


# What is rewritten before a reply is read

BOX = "\u2610"
"""Stands in a text where a box or an answer tag began."""
MARKUP = _rewrites(
    # A model that goes on to set itself further questions has finished.
    (r"(?s)(?<=\S)[ \t]{0,9}\n[\n *#]{0,9}(?:Q|Question|User|Human)(?: ?\d{1,3})?\**:.*", ""),
    (r"\\?(?:boxed|fbox) ?\{|(?i:<answer>)", f" {BOX} "),
    (r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|mbox)\b|\\[()\[\], ]|</?[a-z]{1,8} ?/?>", " "),
    (r"(?<=\])\(http[^()\s]{1,300}\)|\[\d{1,3}\]", ""),
    (r"(?m)^ {0,8}(?:\d{1,2}[.)]|[-*\u2022]|A:|[A-D]\)) +(?=\S)", ""),
    # What is struck or crossed out, a code block's language and a table's heading.
    (r"(?m)~~[^~\n]{1,200}~~|^\u274c.*|^```[a-z]{1,12}$|^\|.*\n\|[-:| ]+$", ""),
)
IDIOMS = _rewrites(
    (r"(?i)\bI(?:'ll| will|'d| would)? (?:go with|choose|pick)\b|\bmy guess\b", "answer:"),
    (r"(?i)\b(?:none|no) other than\b|\b(?:without a|no) doubt\b|\bnot only\b", ""),
    (r"(?i)\b100 ?% (?=sure|certain)|\b(?:may|might) be (?:surprising|confusing)\b", ""),
    (r"(?i)\bif you(?:'re| are) (?:not |un)sure\b|\blong(?:er)? answer\b", ""),
    (r"(?i)\bas an? (?:[\w-]{1,20} ){0,2}(?:AI|model|assistant)\b[\w ]{0,30},", ""),
    (r"(?i)\banything but\b|\bno longer\b|\bused to be\b|(?<=is )hardly\b", "not"),
    (r"(?i)^\W{0,4}(?:(?:absolutely|certainly|definitely|of course) not|not at all)(?! \w)", "no"),
    (r"(?i)\band/or\b|\bif not\b|(?<=[,;(] )(?:else|otherwise)\b(?! known| called)", "or"),
    (r"(?i)\bas well as\b|\bbut also\b", "and"),
    (r"(?i)\(\?\)|\bit depends[.:,]", ", perhaps,"),
    (r"(?i:\bpossible that\b|\bis (?:one|a) possibility\b)|\b[Pp]otentially(?= [A-Z])", "perhaps"),
    (r"(?i)\bis (?:also possible|also a possibility|possible too)\b", "perhaps"),
    (r"(?i)\b(?:50[/-]50|fifty-fifty|a toss-up)(?: with| between)\b", "perhaps"),
    # Odds, or a remark on each member, do not hide a list: "Oslo (60%), Bergen (40%)".
    (r"[:-] ?\d\d? ?%[,;]?\s(?=[\w ]{1,40}[:-] ?\d\d? ?%)", " or "),
    (r"\([^()]{1,30}\)(?=[,;] (?:[A-Z][\w-]{0,20} ){1,3}\()", ""),
    (r"(?i)\bnot true\b", "false"),
    (r"(?i)\b(?:one|an?|another) (?:possible|plausible|alternative) answer\b", "perhaps it"),
    (r"(?i)\bon (?:second thoughts?|reflection)\b|\bscratch that\b|\bjust kidding\b", "actually"),
    (r"(?i)\b(?:many|some|most|people|you|often|one)(?: \w+){0,2} (?:think|believe|say|guess|"
     r"expect|thought)\b", "assume"),
)  # fmt: skip

# How a sentence is built

ARTICLES = _words("a an the")
PRONOUNS = _words("it he she they this that there")
OTHER_ANSWERS = _words("a an another this your 's")
"""After these, "answer is" only speaks of an answer, as in "A common answer is Bergen"."""
COPULAS = _words("is are was were be been remains : =")
NAMING = _words("called named by as termed titled")
"""Words that, like a copula, come just before an answer."""
PLACING = _words("in on at")
OBLIQUE = _words("of for from with to into about through across between among over under along")
"""Words that tie a name to something else, as in "a suburb of Oslo"."""
APART = _words(
    "near than unlike like except besides beside outside before after until behind beyond without "
    "against least most bordering neighbouring neighboring"
)
"""Words after which a name is mentioned and not given."""
DENIALS = _words("not never neither nor wrong incorrect false mistaken myth unlikely doubt")
HEARSAY = _words(
    "formerly previously once originally former mistakenly misconception assume assumed "
    "confuse confused tempting previous"
)
ASIDES = _words("because although though while whereas if unless despite whether since")
RELATIVES = _words("which who whose where when followed including")
CONTRASTS = _words("but however yet")
TURNS = CONTRASTS | _words("nevertheless nonetheless today now")
CONCLUSIONS = _words("so therefore thus hence ultimately conclusion finally overall")
CORRECTIONS = _words("actually wait sorry oops correction no rather instead mean meant")
OPINIONS = _words("think believe say guess recall remember mean meant know")
PARTICLES = _words("of the da de del della di du van von der den la le al el bin ibn y upon")
"""Words in lower case that a name may have inside it."""

SMALL = (
    ARTICLES | COPULAS | NAMING | PLACING | OBLIQUE | APART | DENIALS | HEARSAY | ASIDES | RELATIVES
) | (
    TURNS
    | CONCLUSIONS
    | CORRECTIONS
    | _words(
        """
        and or either both i you he she it we they me him her us them my your his its our their
        this that these those there here what how why whom am being do does did has have had will
        would shall should can could may might must let some many much more all any each every
        other another such very just only also even still then often well too up out
        yes ok okay oh ah hmm um hi hello please thanks thank sure course great good nice easy
        simple correct right final best short quick main known famous true clear obvious certain
        answer answers question response reply result solution explanation option choice guess quiz
        trivia fact name word term work home hope helps help think thought believe believed know say
        says said tell see choose pick go going recall remember consider considered regarded
        referred located situated found lies lie sits stands serves become became get gets got make
        makes made take takes took use used uses speak speaks spoken write writes wrote written
        absorbs produce produces contain contains form forms need needs holds seems appears comes
        maybe perhaps likely exactly approximately roughly around indeed always total time people
        definitely certainly probably possibly clearly obviously simply really currently officially
        widely commonly generally usually primarily mainly mostly typically absolutely historically
        undoubtedly honestly according based assistant step first own via using
        absorb generate generates create creates text sentence statement expresses conveys
        """
    )
)
"""Words that are not an answer, unless they are written as a name or are the key."""

DOUBT = re.compile(
    r"\b(?:maybe|perhaps|possibly|unsure|uncertain|alternatively|no idea|hard to say|"
    r"(?<!you )(?:could|might|may) (?:\w+ )?(?:be|have been)|"
    r"not (?:\w+ ){0,2}(?:sure|certain|confident|know|remember|recall|say|tell))\b"
)
LESSER = _words(
    "less fewer smaller lighter shorter lower slower younger newer later colder cooler closer "
    "nearer weaker softer cheaper narrower shallower south west"
)
"""The lower ends of scales. "Saturn is smaller than Jupiter" says that Jupiter is larger."""
YES, NO = _words("yes true yeah yep correct"), _words("no false nope incorrect")

# What may be added to a name, or left out of it

CLASSIFIERS = _words(
    "mount mountain mountains river ocean desert planet sir dame dr inc ltd corp corporation"
)
DESCRIPTIONS = _words(
    "city town state country continent island kingdom language colour color element metal gas "
    "animal letter number year human pure natural common president king queen emperor pope "
    "mr mrs madame professor review sentiment tone"
)
"""Words that say what kind of thing an answer is. A reply may add them."""
DISTINCTIONS = _words(
    "new old north south east west northern southern eastern western central upper lower great "
    "greater little equatorial papua saint san real"
)
"""Words that make another name of the one that follows."""
PERSONS = _words(
    "who whom whose author writer poet painter artist composer scientist physicist inventor "
    "president philosopher explorer actor actress singer director person man woman leader "
    "wer qui quien quem chi"
)
"""Words of a question that ask for a person."""
SPELLINGS = {"st": "saint", "mt": "mount", "bce": "bc", "ce": "ad", "vs": "or", "versus": "or"}
SPELLINGS |= {"&": "and", "%": "percent", "\u2192": ":", "|": ","}

# Numbers and dates

NUMBERS = _numbered(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen",
    0,
) | _numbered("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
ORDINALS = _numbered(
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth",
    1,
)
NUMERALS = _numbered(
    "i ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx xxi xxii xxiii", 1
)
MONTHS = _numbered(
    "january february march april may june july august september october november december", 1
)
MONTHS |= {name[:3]: number for name, number in MONTHS.items()} | {"sept": 9}
WEEKDAYS = _words("monday tuesday wednesday thursday friday saturday sunday")

# Places, which tell "Rome, Italy" from the list "Rome, Milan"

CONTINENTS = _words("africa antarctica asia europe north_america oceania south_america")
COUNTRIES = _words(
    """
    afghanistan albania algeria america andorra angola argentina armenia australia austria
    azerbaijan bahamas bahrain bangladesh barbados belarus belgium belize benin bhutan bolivia
    botswana brazil britain brunei bulgaria burkina_faso burundi cambodia cameroon canada chad chile
    china colombia congo costa_rica croatia cuba cyprus czech_republic czechia denmark djibouti
    dominican_republic ecuador egypt el_salvador england equatorial_guinea eritrea estonia eswatini
    ethiopia fiji finland france gabon gambia georgia germany ghana great_britain greece guatemala
    guinea guyana haiti honduras hungary iceland india indonesia iran iraq ireland israel italy
    ivory_coast jamaica japan jordan kazakhstan kenya korea kosovo kuwait kyrgyzstan laos latvia
    lebanon lesotho liberia libya liechtenstein lithuania luxembourg madagascar malawi malaysia
    maldives mali malta mauritania mauritius mexico moldova monaco mongolia montenegro morocco
    mozambique myanmar namibia nepal netherlands new_zealand nicaragua niger nigeria north_korea
    north_macedonia northern_ireland norway oman pakistan palestine panama papua_new_guinea paraguay
    peru philippines poland portugal qatar romania russia rwanda samoa saudi_arabia scotland senegal
    serbia sierra_leone singapore slovakia slovenia somalia south_africa south_korea south_sudan
    spain sri_lanka sudan suriname sweden switzerland syria taiwan tajikistan tanzania thailand togo
    tonga tunisia turkey turkiye turkmenistan uae uganda uk ukraine united_arab_emirates
    united_kingdom united_states united_states_of_america uruguay us usa uzbekistan venezuela
    vietnam wales yemen zambia zimbabwe antigua bosnia cape_verde central_african_republic comoros
    dominica east_timor greenland grenada guinea_bissau holland kiribati marshall_islands micronesia
    nauru palau puerto_rico saint_lucia san_marino seychelles solomon_islands timor_leste trinidad
    tuvalu vanuatu vatican vatican_city
    """
)
STATES = _words(
    """
    alabama alaska arizona arkansas california colorado connecticut dc delaware florida georgia
    hawaii idaho illinois indiana iowa kansas kentucky louisiana maine maryland massachusetts
    michigan minnesota mississippi missouri montana nebraska nevada new_hampshire new_jersey
    new_mexico new_york north_carolina north_dakota ohio oklahoma oregon pennsylvania rhode_island
    south_carolina south_dakota tennessee texas utah vermont virginia washington west_virginia
    wisconsin wyoming alberta british_columbia manitoba nova_scotia ontario quebec new_south_wales
    queensland australian_capital_territory act nsw az ca fl ga il ma nj ny pa tx wa
    """
)
REGIONS = (STATES, COUNTRIES, CONTINENTS)
"""From the smallest kind to the largest."""
