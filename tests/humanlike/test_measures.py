"""Both measures on local models, against plain transformers."""

import copy
import json
from pathlib import Path

import pytest
import torch

import steelyard
from steelyard import humanlike
from steelyard.models.generation import LocalModel, Request, Response
from tests.support.humanlike import read_csv, result_of, save_talker, table
from tests.support.quiz import Scripted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def talker(folder):
    return steelyard.load_model(folder, device="cpu")


@torch.no_grad()
def next_token(model, text, temperature=1.0):
    logits = model.module(torch.tensor([model.encode(text)])).logits[0, -1]
    return (logits.double() / temperature).softmax(-1)


def chance(model, text, word, temperature=1.0):
    (token,) = model.encode(word)
    return float(next_token(model, text, temperature)[token])


def cells(result, experiment):
    return [cell["model"] for cell in result.details["experiments"][experiment]["cells"]]


def test_an_option_does_not_claim_a_longer_one(talker, tmp_path):
    row = 1, "Yes or No", "agree|agree strongly"
    stimuli = table(tmp_path / "s.csv", "ID,Prompt,Options", row)
    result = humanlike.run(talker, stimuli, measure="exact", temperature=0.7)
    prompt = LocalModel(talker).render(Request("Yes or No"))
    agree = chance(talker, prompt, "agree", 0.7)
    strongly = agree * chance(talker, f"{prompt} agree", "strongly", 0.7)
    wanted = [agree - strongly, strongly, 1 - agree]
    assert cells(result, "custom") == [pytest.approx(wanted, abs=1e-5)]


def test_samples_converge_on_the_exact_probabilities(talker):
    settings = {"experiments": "E1", "limit": 1, "max_tokens": 1}
    exact = cells(humanlike.run(talker, "starter", measure="exact", **settings), "E1")
    drawn = cells(humanlike.run(talker, "starter", samples=2000, **settings), "E1")
    for shares, counts in zip(exact, drawn, strict=True):
        assert [count / 2000 for count in counts] == pytest.approx(shares, abs=0.025)
        assert min(shares) > 0.01


@pytest.mark.parametrize("chat", [True, False])
def test_a_pronoun_is_read_after_the_fragment(talker, tmp_path, chat):
    fragment = "Yes agree No because"
    stimuli = table(tmp_path / "s.csv", "ID,fragment,order", ("1_E9", fragment, "FM"))
    backend, design = LocalModel(talker, chat_template=chat), humanlike.EXPERIMENTS["E9"]
    message = design.message({"fragment": fragment, "order": "FM"})
    text = f"{backend.render(Request(message, design.system))} {fragment}" if chat else fragment
    she, her, he, his = (chance(talker, text, word) for word in ("she", "her", "he", "his"))
    result = humanlike.run(backend, stimuli, measure="exact")
    assert cells(result, "E9")[0][:2] == pytest.approx([she + her, he + his], abs=1e-5)
    assert result.details["experiments"]["E9"]["measure"] == "next-word"


def test_a_short_form_counts_only_as_a_whole_word(gpt2, tmp_path):
    prompt = "Q: What do you call a big cat?\nAnswer: catamount\nQ: Say that word again."
    stimuli = table(tmp_path / "s.csv", "ID,Prompt,Options", (1, prompt, "cat|catamount"))
    (shares,) = cells(humanlike.run(gpt2, stimuli, measure="exact"), "custom")
    first_token = chance(gpt2, f"{prompt}\nAnswer:", " cat")
    assert shares[0] < first_token / 2 < shares[1]


def test_stopping_early_changes_no_code(talker, tmp_path):
    settings = {"experiments": "E2,E7", "limit": 1, "samples": 20, "max_tokens": 12}
    humanlike.run(talker, "starter", out=tmp_path / "early", **settings)
    humanlike.run(talker, "starter", out=tmp_path / "whole", whole_replies=True, **settings)
    early, whole = (read_csv(tmp_path / name / "replies.csv") for name in ("early", "whole"))
    assert [row["Coding"] for row in early] == [row["Coding"] for row in whole]
    assert sum(len(row["Response"]) for row in early) < sum(len(row["Response"]) for row in whole)


def test_an_exact_run_is_labelled_resumes_and_scores_again(cli, folder, tmp_path):
    options = "--model", folder, "--data", "starter", "--limit", 2, "--experiments", "E1,E2,E8"
    options += "--measure", "exact", "--samples", 2, "--max-tokens", 4, "--json"
    first = result_of(cli("humanlike", "run", *options, "--out", tmp_path / "run.json"))
    measures = [one["measure"] for one in first["details"]["experiments"].values()]
    assert measures == ["exact", "next-word", "sampled"]
    repeat = first["provenance"]["command"].split()[1:]
    assert json.loads((tmp_path / "run.json").read_text()) == first
    (kept,) = tmp_path.glob("steelyard-runs/humanlike-exact-talker*-starter-*")
    outcome = cli(*repeat, "--out", kept, "--json")
    assert "Loading" not in outcome[2]
    assert result_of(outcome) == first
    again = result_of(cli("humanlike", "score", kept, "--recode", "--json"))
    assert again["scores"] == first["scores"]


def terse(said):
    """A back end that reports every reply as stopped early, once it has `said` this."""
    return Scripted(lambda _: Response(said, "decided"))


def test_the_keys_of_stored_replies_are_those_of_the_first_release():
    model = terse("The shape is round. ")
    for _ in range(2):
        humanlike.run(model, "starter", experiments="E1", limit=1, samples=1)
    assert [request.key for request in model.asked] == [
        "2cab5a1624c176f118fa52db267b951a",
        "716dea34c55f2f425da6fdaec19d5f47",
    ]


def test_a_stored_reply_that_this_coder_would_not_have_ended_is_drawn_again():
    options = {"experiments": "E1", "limit": 1, "samples": 1}
    humanlike.run(terse("The shape is round. "), "starter", out="run", **options)
    (file,) = Path("run").rglob("*.jsonl")
    file.write_text(file.read_text().replace("The shape is round. ", "Round", 1))
    model = terse("The shape is spiky. ")
    result = humanlike.run(model, "starter", out="run", **options)
    assert cells(result, "E1") == [[0, 1, 0], [1, 0, 0]]
    assert len(model.asked) == 1


def test_exact_probabilities_are_those_under_the_reasoning_options(talker):
    tokenizer = copy.deepcopy(talker.tokenizer)
    tokenizer.chat_template += "{% if enable_thinking is false %}Yes {% endif %}"
    options = {"experiments": "E1", "limit": 1, "measure": "exact", "progress": False}
    usual, off = (
        humanlike.run(LocalModel(talker.module, tokenizer=tokenizer, **told), "starter", **options)
        for told in ({}, {"thinking": "off"})
    )
    assert cells(usual, "E1") != cells(off, "E1")
    assert off.provenance.settings["thinking"] == "off"
    assert len(list(Path("steelyard-runs").iterdir())) == 2
