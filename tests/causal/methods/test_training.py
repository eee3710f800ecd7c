"""How long training goes on, which rows it may see, and which tokens it teaches."""

import json
import random
import re
from dataclasses import replace

import pytest
import tokenizers
import transformers

import steelyard
from steelyard import SteelyardError, causal
from steelyard.causal.data import ExperimentData
from steelyard.causal.engine import PatchPair
from steelyard.causal.methods import training
from steelyard.causal.objectives import Example, Labeller
from steelyard.causal.study import StudySetup
from steelyard.core.executor import using
from steelyard.models.loading import ModelSpec
from steelyard.tasks import ioi
from tests.support import planted

ONES = causal.CausalModel(
    {
        "ones": lambda a, b: (a + b) % 10,
        "raw_output": lambda a, b, ones: (a + b) // 10 * 10 + ones,
    }
)
SUMS = causal.CausalTask(name="sums", causal_model=ONES, variables=["ones"])


@pytest.fixture(scope="module")
def adder():
    return planted.adder().model


def sums(n, seed):
    """Rows whose source has another ones digit."""
    rng, rows = random.Random(seed), []
    while len(rows) < n:
        a, b, c, d = (rng.randrange(10, 50) for _ in range(4))
        source = {"prompt": f"{c} + {d} =", "a": c, "b": d}
        if (a + b - c - d) % 10:
            rows.append({"prompt": f"{a} + {b} =", "a": a, "b": b, "other_counterfactual": source})
    return rows


def trained(model, task=SUMS, test=None, n_rows=48, protocol="corrected", **options):
    rows = test or sums(48, 1)
    experiment = causal.Experiment(task, data=rows, train_data=sums(n_rows, 2), protocol=protocol)
    return causal.train(model, experiment, **{"layers": [0], "progress": False} | options).result


def test_a_small_task_is_trained_until_its_held_out_loss_stops_falling(adder):
    """MIB's three epochs are nine steps here."""
    assert trained(adder, n_rows=24, n_features=4, epochs=3).scores["selected"].value == 0
    result = trained(adder, n_rows=24, n_features=4)
    assert result.scores["selected"].value > 0.2
    record = result.details["training"]
    held_out = dict(record["held_out_losses"][0])
    assert record["steps"] == max(40, min(held_out, key=held_out.get))
    *_, earlier, _, _, _, last = held_out.values()
    assert last > earlier - 0.02 * max(1, earlier)


def test_neither_the_test_rows_nor_other_sites_bear_on_training(adder):
    (alone,) = trained(adder, n_features=64).details["training"]["losses"]
    result = trained(adder, n_features=64, test=sums(5, 3), layers=[0, 1])
    beside, other = result.details["training"]["losses"]
    assert beside == pytest.approx(alone, abs=1e-3)
    assert len(other) != len(beside)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": 2}, 12),
        ({"task": replace(SUMS, recipe=lambda variable: causal.Recipe(epochs=1))}, 6),
        ({"protocol": "upstream"}, 18),
    ],
)
def test_a_given_number_of_epochs_is_kept(adder, options, steps):
    assert trained(adder, **options).details["training"]["steps"] == steps


def test_the_slow_first_epoch_has_its_own_time_left(adder, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "200")
    steps = trained(adder, epochs=3, batch_size=48, progress=True).details["training"]["steps"]
    stretches = set(re.findall(r"Training das, steps (\d+) to (\d+)", capsys.readouterr().err))
    assert stretches == {("1", str(steps // 3)), (str(steps // 3 + 1), str(steps))}


def test_only_mibs_own_cells_are_trained_as_in_mib(tmp_path, monkeypatch):
    (tmp_path / "mib-bench/ioi").mkdir(parents=True)
    (tmp_path / "mib-bench/ioi/train.json").write_text(json.dumps(ioi.generate("train", 3)))
    (tmp_path / "mib-bench/ioi/test.json").write_text(json.dumps(ioi.generate("test", 3)))
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))

    def as_mib(model, **options):
        return ExperimentData(
            causal.Experiment("ioi", "output_token", **options), model
        ).trains_as_mib

    assert as_mib("openai-community/gpt2")
    assert not as_mib("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert not as_mib("openai-community/gpt2", limit=2)
    assert not as_mib("openai-community/gpt2", data="starter")


def test_training_that_does_not_settle_gives_no_score(adder, monkeypatch):
    monkeypatch.setattr(training, "MAX_STEPS", 20)
    with pytest.raises(SteelyardError, match="still falling after 20 steps"):
        trained(adder)


def test_rows_that_are_both_trained_on_and_scored_are_cross_validated(adder):
    """Six rows are learnt by heart, and are too few to show where ten digits lie."""
    experiment = causal.Experiment(SUMS, data=sums(6, 1))
    options = {"layers": [0], "n_features": 6, "epochs": 40, "progress": False}
    result = causal.train(adder, experiment, **options).result
    assert result.scores["best"].value == 1
    assert result.scores["selected"].value < 0.4
    (row, _) = causal.view(result).summary[0].rows
    assert row[2].startswith(f"{result.scores['selected'].value:.3f}")
    assert causal.view(result).details[0].traces[0]["z"] == [[result.scores["selected"].value]]


def test_an_executor_trains_and_cross_validates_alike(adder, tmp_path):
    adder.module.save_pretrained(tmp_path)
    adder.tokenizer.save_pretrained(tmp_path)
    experiment = causal.Experiment("arithmetic", None, planted.sum_rows(4, 0), new_tokens=1)
    options = {"layers": [1], "positions": ["op2_last"], "progress": False}
    with using(None) as executor:
        spread, plain = (
            causal.train(ModelSpec(str(tmp_path)), experiment, executor=e, **options).result
            for e in (executor, None)
        )
    assert spread.details["unseen"]
    assert (spread.scores, spread.details) == (plain.scores, plain.details)


def test_scored_pairs_among_the_training_rows_are_not_trained_on(adder):
    def losses(train):
        experiment = causal.Experiment(SUMS, data=sums(4, 1), train_data=train)
        result = causal.train(adder, experiment, layers=[0], epochs=1, progress=False).result
        return result.details["training"]["losses"]

    assert losses(sums(4, 1) + sums(12, 2)) == losses(sums(12, 2))


def with_labels(raw_output, checker):
    model = causal.CausalModel(ONES.mechanisms | {"raw_output": raw_output})
    return replace(SUMS, causal_model=model, checker=checker)


@pytest.mark.parametrize(
    "task",
    [
        with_labels(
            lambda a, b, ones: f"tens {(a + b) // 10}, ones {ones}",
            lambda output, label: label == "tens {}, ones {}".format(*divmod(int(output), 10)),
        ),
        with_labels(
            lambda ones: "odd" if ones % 2 else "even",
            lambda output, label: ("even", "odd")[int(output) % 2] == label,
        ),
    ],
    ids=["spelled out", "a class"],
)
def test_training_teaches_what_a_custom_checker_accepts(adder, task):
    assert trained(adder, task, epochs=8).scores["selected"].value > 0.9


def test_a_label_that_no_output_could_give_is_named(adder):
    task = with_labels(lambda ones: f"digit {ones}", lambda output, label: output == "nothing")
    experiment = causal.Experiment(task, data=sums(4, 1), train_data=sums(4, 2), filter=False)
    with pytest.raises(SteelyardError, match=r"row 1 \(other\).*label 'digit \d'.*checker"):
        causal.train(adder, experiment, layers=[0], progress=False)


def cities(template, attribute="Country"):
    def city(name, country, language):
        facts = {"entity": name, "Country": country, "Language": language}
        return {"template": template, "prompt": template % name, "attribute": attribute, **facts}

    source = city("Lyon", "France", "French,Occitan")
    return [city("Berlin", "Germany", "German") | {"attribute_counterfactual": source}]


def taught(model, rows, variable="Country", **options):
    inputs = ExperimentData(
        causal.Experiment("ravel", variable, rows, sets=["attribute"], **options), model.name
    )
    with StudySetup(model, inputs, [causal.Site(0, "last_token")], progress=False).open() as study:
        return [model.tokenizer.decode(study.objective.target(e)) for e in study.labelled]


def test_ravel_teaches_the_tokens_that_follow_the_prompt(gpt2):
    rows = [
        *cities('[{"city": "Rome", "country": "Italy"}, {"city": "%s", "country": "'),
        *cities("Rome (Italy), Madrid (Spain), %s ("),
        *cities("Rome is in Italy. %s is in"),
        *cities("Rome\nItaly\n\nMadrid\nSpain\n\n%s\n"),
    ]
    # In the last, GPT-2 begins its right answer with another line break.
    assert taught(gpt2, rows, filter=False) == ["France", "France", " France", "\nFrance"]
    assert taught(gpt2, rows, filter=False, protocol="upstream") == [" France"] * 4
    asking = cities("People in Rome speak Italian. People in %s speak", "Language")
    assert taught(gpt2, asking, "Language") == [" French"]


def unheard(model, prompts):
    """The targets where the model says nothing, so that only the prompts' endings can tell."""
    task = causal.load_task("ravel")
    rows = [row for prompt in prompts for row in cities(prompt)]
    silent = PatchPair((), ())
    examples = [
        Example(pair, silent, {"raw_output": " France"})
        for pair in causal.load_pairs(task, rows).pairs
    ]
    return [e.target.tokens for e in Labeller(model, task, {(): ()}).labelled(examples)]


@pytest.mark.parametrize(
    ("ending", "label"),
    [
        *((ending, "France") for ending in (': "', ':"', " '", " (", " [", " “", " ", ":\t")),
        *((ending, " France") for ending in (" in", ":", ",", ' "in"', " (in)")),
    ],
)
def test_where_the_model_is_wrong_the_prompts_ending_decides(gpt2, ending, label):
    assert unheard(gpt2, [f"%s is{ending}"]) == [tuple(gpt2.encode(label))]


def test_the_text_that_follows_an_answer_without_a_space_is_not_taught(gpt2):
    task = replace(
        causal.load_task("custom"), checker=lambda output, label: label in output, new_tokens=9
    )
    row = {"clean": "甲", "counterfactual": "乙", "correct": "北京", "incorrect": "南京"}
    outputs = {(1,): tuple(gpt2.encode("北京是")), (2,): tuple(gpt2.encode("南京是"))}
    example = Example(
        causal.load_pairs(task, [row]).pairs[0], PatchPair((1,), (2,)), {"raw_output": "南京"}
    )
    (found,) = Labeller(gpt2, task, outputs).labelled([example])
    assert gpt2.tokenizer.decode(found.target.tokens) == "南京"


def test_mibs_templates_get_a_space_unless_they_open_a_quotation(gpt2, shared):
    file = shared / "data/causal/ravel/gemma-2-2b_city_prompt_to_entity_position.json"
    asks = re.compile(r'(": "|is in|speak|continent of|country:|continent:)$')
    templates = [t for t in json.loads(file.read_text()) if asks.search(t) and t.count("%") == 1]
    wanted = [gpt2.encode("France" if t.endswith('"') else " France") for t in templates]
    assert sum(t.endswith('"') for t in templates) > 50
    assert list(map(list, unheard(gpt2, templates))) == wanted


def test_a_tokenizer_that_puts_a_space_before_any_text_gets_none(adder):
    """As SentencePiece does, for which "France" alone is the token of " France"."""
    pieces = ["<unk>", "▁", "\n", "France", "▁France"]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    unigram.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=unigram, unk_token="<unk>")
    model = steelyard.load_model(adder.module, tokenizer=tokenizer)
    assert model.encode("France") == [4]
    assert unheard(model, ['%s is in "', "%s is in"]) == [(3,), (4,)]
