"""Prompts, responses and scores beside lm-eval's."""

import json
import re
import shutil

import pytest

from steelyard import robustness
from steelyard.models.generation import LocalModel, Request, Response, generate
from steelyard.robustness.data import load_data
from steelyard.robustness.variants import load_templates, variants_of
from tests.support import quiz

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {"prompt": "prompt", "option_order": "choice_order", "non_greedy": "non_greedy"}


@pytest.fixture(scope="module")
def score(shared):
    return shared / "expected" / "score"


@pytest.fixture(scope="module")
def rescored(score):
    return robustness.rescore(score / "scripted" / "output", progress=False)


@pytest.fixture(scope="module")
def smollm2():
    return LocalModel(SMOLLM2, device="cpu")


def samples(folder, pattern="*"):
    """Each line's prompt, non-greedy seed and response."""
    for file in sorted(folder.rglob(f"samples_{pattern}.jsonl")):
        seed = re.search(r"seed_(\d)", str(file.relative_to(folder)))
        for line in map(json.loads, file.read_bytes().splitlines()):
            prompt = line["arguments"]["gen_args_0"]["arg_0"]
            yield prompt, int(seed[1]) if seed else 0, line["resps"][0][0]


def prompts(shared, folder, tasks):
    return [
        variant.prompt(question)
        for questions in load_data(folder).sets
        for templates in [load_templates(questions.dataset, shared / "data/score/templates")]
        for variant in variants_of(questions, templates, tasks)
        for question in questions.questions
    ]


@pytest.mark.parametrize("dataset", ["agieval", "mmlu_pro", "math"])
@pytest.mark.parametrize(
    ("protocol", "name"), [("upstream", "compat"), ("corrected", "corrected")], ids=lambda x: x
)
def test_every_figure_of_the_scripted_model(score, rescored, dataset, protocol, name):
    wanted = json.loads((score / "scripted" / "summary.json").read_text())[name][dataset]
    found, row = rescored.details["datasets"][dataset][protocol], wanted.pop("leaderboard")
    assert set(found["tasks"]) == {TASKS[task] for task in wanted}
    for task, figures in wanted.items():
        part = found["tasks"][TASKS[task]]
        accuracies = {label: variant["value"] for label, variant in part["variants"].items()}
        assert accuracies == pytest.approx(figures["accuracy"], abs=1e-4)
        assert part["consistency"]["value"] == pytest.approx(figures["cr"], abs=1e-9)
        if protocol == "corrected":
            assert part["unreadable"] == pytest.approx(figures["unread"], abs=1e-9)
    headlines = [found[name]["value"] for name in ("accuracy", "min", "max", "consistency")]
    assert headlines == pytest.approx([row[n] for n in ("mean", "min", "max", "cr")], abs=1e-4)


def test_the_protocol_chooses_the_scores(cli, score, rescored):
    folder = score / "scripted" / "output"
    code, out, _ = cli("robustness", "rescore", folder, "--protocol", "upstream", "--json")
    result = json.loads(out)
    assert (code, len(result["scores"])) == (0, 12)
    assert result["provenance"]["model"] == "example/scripted"
    for key, found in result["scores"].items():
        dataset, name = key.split("/")
        assert found == rescored.details["datasets"][dataset]["upstream"][name]
        assert (
            rescored.scores[key].model_dump()
            == result["details"]["datasets"][dataset]["corrected"][name]
        )


def test_prompts_are_upstreams_byte_for_byte(shared, score):
    ours = prompts(shared, score / "scripted" / "input", TASKS.values())
    assert sorted(ours) == sorted(prompt for prompt, *_ in samples(score / "scripted" / "output"))


def test_a_run_scores_the_same_responses_as_rescoring_does(shared, score, workplace, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    # The scripted model gave equal prompts of different tasks different responses.
    output = score / "scripted" / "output" / "non_greedy"
    said = {(prompt, seed): text for prompt, seed, text in samples(output)}
    model = quiz.Scripted(None)
    model.generate = lambda asked: enumerate(Response(said[r.prompt, r.seed]) for r in asked)
    ours = quiz.run(model, score / "scripted" / "input", tasks="non-greedy")
    theirs = quiz.quietly(robustness.rescore, output)
    assert (ours.scores, ours.provenance.data_hash) == (theirs.scores, theirs.provenance.data_hash)
    assert ours.provenance.settings["templates"] == "official"


def test_prompts_under_smollm2s_chat_template(shared, score, smollm2):
    ours = prompts(shared, score / "smollm2" / "input", ["prompt", "choice_order"])
    theirs = [prompt for prompt, *_ in samples(score / "smollm2" / "output")]
    assert sorted(smollm2.render(Request(prompt)) for prompt in ours) == sorted(theirs)


def test_smollm2_says_what_it_says_under_lm_eval(shared, score, smollm2, workplace):
    data, output = score / "smollm2" / "input", score / "smollm2" / "output"
    templates = shared / "data" / "score" / "templates"
    options = {"templates": templates, "datasets": "agieval", "tasks": "choice-order"}
    quiz.run(smollm2, data, out="run", max_new_tokens=48, **options)
    asked = [Request(p, max_tokens=48) for p in prompts(shared, data / "agieval", ["choice_order"])]
    stored = generate(asked, smollm2, "run/responses", progress=False)
    assert len(list(workplace.glob("run/responses/*/*"))) == 1
    assert [r.text for r in stored] == [text for *_, text in samples(output, "option_order*")]


def test_unreadable_answers_agree_only_upstream(score):
    result = quiz.quietly(robustness.rescore, score / "smollm2" / "output")
    both = result.details["datasets"]["mmlu_pro"]
    upstream, corrected = (both[p]["tasks"]["choice_order"] for p in ("upstream", "corrected"))
    assert (upstream["consistency"]["value"], corrected["consistency"]["value"]) == (1, 0)
    assert "at most 48 new tokens, not 1024" in result.details["departures"]
    assert result.provenance.dtype == "float32"


def test_the_answers_to_math_are_upstreams(shared, score):
    (problems,) = load_data(shared / "data" / "score", datasets="math").sets
    rows = map(json.loads, (score / "math_gold.jsonl").read_text().splitlines())
    wanted = {f"{row['subject']}/{row['row']}": row["upstream_gold"] for row in rows}
    assert {problem.id: problem.upstream_gold for problem in problems.questions} == wanted


def test_lm_evals_samples_are_enough_without_its_results(score, rescored, tmp_path):
    ignore = shutil.ignore_patterns("*.json", "*_math_*", "*_agieval_*")
    shutil.copytree(score / "scripted" / "output", tmp_path / "output", ignore=ignore)
    result = robustness.rescore(tmp_path, progress=False)
    assert result.scores == {k: s for k, s in rescored.scores.items() if k.startswith("mmlu_pro")}
    assert result.provenance.model == "example/scripted"
