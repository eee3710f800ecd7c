"""The English word classes that the dative coder needs in place of a parser."""

from steelyard.humanlike.coding.text import vocabulary

DATIVE_VERBS = vocabulary("""
    gave handed showed sent sold lent loaned offered mailed posted passed threw tossed brought took
    told taught read wrote paid fed served promised awarded granted rented leased issued assigned
    emailed faxed shipped forwarded slipped flung kicked chucked owed left sang bequeathed
    delivered gives hands shows sends sells lends offers give hand show send sell lend offer
""")
DETERMINERS = vocabulary("""
    a an the his her their my our your its some this these those another several many any each
    every no both all half enough more lots plenty
""")
NUMBERS = vocabulary("one two three four five six seven eight nine ten twelve twenty fifty hundred")
NEVER_HEADS = vocabulary("such quite first last next other only remaining top final best just")
PERSON_PRONOUNS = vocabulary("""
    me you him us them everyone everybody someone somebody anyone anybody nobody himself herself
    themselves myself
""")
THING_PRONOUNS = vocabulary("it something anything everything nothing")
SUBJECT_PRONOUNS = vocabulary("i he she we they i'm i'd he'd she'd they'd it's he's she's")
PREPOSITIONS = vocabulary("""
    of for from with in on at by about into onto through during without under near behind inside
    outside via across towards toward as like between among beside against upon within per
""")
PARTICLES = vocabulary("up off out over back away down around round along")
RELATIVES = vocabulary("that which who whom whose")
CONJUNCTIONS = vocabulary("""
    but because so when while after before if since although though until unless then how what
    where why whether once
""")
ADVERBS = vocabulary("""
    today yesterday tomorrow tonight again too twice home here there upstairs downstairs abroad
    overseas online onward onwards forward early late later earlier soon now first instead anyway
    well fast hard straight right overnight together very
""")
TIMES = vocabulary("""
    day days night morning afternoon evening week weekend month year time times summer winter
    moment monday tuesday wednesday thursday friday saturday sunday
""")
TIME_POINTERS = vocabulary("this last next every each all following same other one many several")
PAST_VERBS = vocabulary("""
    was were is are had has have did would could will should went ran came said made got saw began
    sat stood kept thought found felt put let bought won lost drove flew ate drank gave sent sold
    lent threw brought took told taught wrote paid left
""")
BASE_VERBS = vocabulary("""
    be do go get make take give have keep help use pay buy sell see show say tell ask try eat drink
    read write play work run stay come bring send find fix prove raise save start stop thank wear
    win sign look learn teach share check clean cover celebrate apologize impress explain support
    finish carry hold open close cut drive build cook calm cheer complete confirm review avoid
    protect remind replace repair return leave live meet move put sleep sit speak talk think watch
    wash wait dry fill fund improve join let lend order print relax remember sing study taste test
    wipe
""")
PEOPLE = vocabulary("""
    man men woman women boy girl child children kid baby toddler teenager person people lady ladies
    gentleman guy mother father mom mum dad parent son daughter brother sister wife wives husband
    aunt uncle niece nephew cousin grandma grandpa grandmother grandfather grandson granddaughter
    grandchild grandchildren family families friend girlfriend boyfriend partner lover couple bride
    groom neighbor neighbour stranger guest visitor customer client buyer shopper diner patron
    passenger traveler traveller patient student pupil learner class teacher professor principal
    boss manager director employee employer worker colleague coworker co-worker assistant
    apprentice secretary staff team teammate crew player coach fan audience crowd public group
    reader viewer winner opponent enemy rival doctor nurse surgeon lawyer judge jury officer police
    cop guard detective inspector soldier captain sailor pilot driver waiter waitress chef cook
    cashier clerk owner landlord tenant agent editor publisher author writer reporter actor actress
    singer farmer engineer architect mechanic builder king queen prince princess president mayor
    priest witch thief victim suspect prisoner beggar investor donor collector member user recruit
    intern company world dog cat puppy horse scholar critic ambassador senator governor minister
    sponsor applicant candidate participant resident citizen teen youngster heir widow orphan
    roommate classmate hostess host banker baker butcher barber plumber gardener hunter sheriff
    butler maid nanny passerby spectator listener supervisor supplier vendor contractor
    collaborator hero warrior
""")
NOT_PEOPLE = vocabulary("list checklist playlist wrist fist twist mist")
MASS_THEMES = vocabulary("""
    money cash advice food candy flowers help directions instructions permission medicine water
    information feedback tickets gifts presents lessons
""")
"""Things that are given without an article, so that they can follow a recipient directly."""
ADJECTIVES = vocabulary("""
    new old young rare fresh free good bad great big small large little hot cold cheap rich poor
    sick extra fine warm clean sweet secret ancient modern foreign nearby eager other
""")
VERB_ENDINGS = ("ize", "ise", "ify", "tain", "trate", "vince", "suade")

BREAKS = CONJUNCTIONS | {";", ":", "(", " - "}
LINKS = frozenset({"and", "or", ","})
OPENERS = DETERMINERS | NUMBERS | THING_PRONOUNS
"""Words that begin a noun phrase."""
FUNCTION_WORDS = (
    BREAKS | LINKS | PREPOSITIONS | PARTICLES | RELATIVES | SUBJECT_PRONOUNS | {"to", ""}
)


def is_adjective(word: str) -> bool:
    return word in ADJECTIVES or word.endswith(("ous", "ful", "less", "ive", "able", "ible", "ed"))


def is_modifier(word: str) -> bool:
    """An adjective, or a word with an ending that nouns and adjectives have and verbs seldom do."""
    endings = ("ing", "al", "y", "ent", "ant", "ic", "ish", "ar", "um", "ion", "ool", "ium")
    return is_adjective(word) or word.endswith(endings)


def is_person(word: str) -> bool:
    if word in PEOPLE or word in PERSON_PRONOUNS or word.removesuffix("s") in PEOPLE:
        return True
    singular = word.removesuffix("s")
    return singular.endswith(("ist", "ian", "man", "men", "keeper")) and singular not in NOT_PEOPLE
