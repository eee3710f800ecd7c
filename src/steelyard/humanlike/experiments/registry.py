"""The ten experiments of Cai, Duan, Haslett, Wang and Pickering (2024), as HLB numbers them."""

from steelyard.core.errors import choose
from steelyard.humanlike.coding import stimuli as options
from steelyard.humanlike.experiments import wording
from steelyard.humanlike.experiments.experiment import Effect, Experiment

_SURVEY = "Duan et al., neuron-level study of GPT-2-XL, with HLB's survey"

_ALL = (
    Experiment(
        key="E1",
        column="Sound-1",
        name="sound-shape association",
        task="Say whether an invented word names a round or a spiky shape.",
        kind="closed",
        codes=("Round", "Spiky"),
        effect=Effect('"round"', "Round", "Round", "Sharp", (0.83, 0.37), _SURVEY),
        wording=wording.SHAPE,
        answers=options.shapes,
        spellings={"spiky": "Sharp"},
    ),
    Experiment(
        key="E2",
        column="Sound-2",
        name="sound-gender association",
        task="Finish a sentence about an invented name.",
        kind="pronoun",
        codes=("Female", "Male"),
        effect=Effect("female pronoun", "Female", "Vowel", "Consonant", (0.54, 0.07), _SURVEY),
        wording=wording.COMPLETION,
        answers=options.name_pronouns,
        spellings={"open syllable": "Vowel", "closed syllable": "Consonant"},
    ),
    Experiment(
        key="E3",
        column="Word-1",
        name="word length and predictivity",
        task="End a sentence with the short or the long form of a word.",
        kind="closed",
        codes=("Short", "Long"),
        effect=Effect(
            "short form",
            "Short",
            "Predictive",
            "Neutral",
            (0.67, 0.56),
            "Mahowald et al. (2013), from a secondary summary",
        ),
        wording=wording.WORD_FORM,
        answers=options.word_forms,
        spellings={"supportive": "Predictive", "supp": "Predictive", "neut": "Neutral"},
    ),
    Experiment(
        key="E4",
        column="Word-2",
        name="word-meaning priming",
        task="Read a sentence, then give an associate of an ambiguous word.",
        kind="free",
        codes=("1", "0"),
        effect=Effect("primed sense", "1", "Word meaning", "Synonym"),
        wording=wording.ASSOCIATE,
        spellings={"word": "Word meaning", "semantic": "Synonym"},
    ),
    Experiment(
        key="E5",
        column="Syntax-1",
        name="structural priming",
        task="Finish a fragment that forces one dative structure, then one that allows both.",
        kind="free",
        codes=("PO", "DO"),
        effect=Effect(
            "prepositional object",
            "PO",
            "PO_Inducing",
            "DO_Inducing",
            (0.52, 0.35),
            "Mahowald et al. (2016), meta-analysis: written English, different verbs, no lag",
        ),
        wording=wording.TWO_COMPLETIONS,
        spellings={"po": "PO_Inducing", "do": "DO_Inducing"},
    ),
    Experiment(
        key="E6",
        column="Syntax-2",
        name="attachment ambiguity",
        task='Read "A verbed B with X" and say who had X.',
        kind="closed",
        codes=("VP", "NP"),
        effect=Effect("the object had it", "NP", "Plural", "Single"),
        wording=wording.HOLDER,
        answers=options.holders,
        spellings={"singular": "Single", "multiple": "Plural"},
    ),
    Experiment(
        key="E7",
        column="Meaning-1",
        name="implausible sentences",
        task="Answer a yes/no question on an implausible dative sentence.",
        kind="closed",
        codes=("1", "0"),
        effect=Effect("non-literal reading", None, "DO", "PO"),
        wording=wording.COMPREHENSION,
        answers=options.yes_no,
    ),
    Experiment(
        key="E8",
        column="Meaning-2",
        name="semantic illusions",
        task="Answer a quiz question that holds a wrong word, or object to it.",
        kind="free",
        codes=("1", "0"),
        effect=Effect(
            "error noticed",
            "1",
            "Weak",
            "Strong",
            (0.472, 0.301),
            "computed from Beucler et al.'s data: unhurried block, multiple choice",
        ),
        wording=wording.QUIZ,
    ),
    Experiment(
        key="E9",
        column="Discourse-1",
        name="implicit causality",
        task='Finish "A verbed B because", where A and B differ in gender.',
        kind="pronoun",
        codes=("Subject", "Object"),
        effect=Effect("refers to the subject", "Subject", "SE", "ES", (0.93, 0.14), _SURVEY),
        wording=wording.COMPLETION,
        answers=options.role_pronouns,
    ),
    Experiment(
        key="E10",
        column="Discourse-2",
        name="drawing inferences",
        task="Say whether an outcome happened that a short passage leaves unstated.",
        kind="closed",
        codes=("1", "0"),
        effect=Effect('"yes"', "1", "Bridging", "Elaborative"),
        wording=wording.INFERENCE,
        answers=options.yes_no_unknown,
    ),
)

EXPERIMENTS: dict[str, Experiment] = {experiment.key: experiment for experiment in _ALL}


def find(name: str) -> Experiment:
    """An experiment by its key, its leaderboard column or its number."""
    aliases = {experiment.column: key for key, experiment in EXPERIMENTS.items()}
    aliases |= {key.removeprefix("E"): key for key in EXPERIMENTS}
    return EXPERIMENTS[choose("experiment", name, EXPERIMENTS, aliases)]
